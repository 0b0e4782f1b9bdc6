import re
import subprocess
import sys
import tomllib
from pathlib import Path

from mhrl.harnesses.registry import get_harness
from mhrl.settings import Settings
from mhrl.study.file import Study, TaskSets
from mhrl.study.setup import Setup
from mhrl.tasks.load import TaskSet, load_tasks

ROOT = Path(__file__).parents[1]


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_smallest_study_is_valid_and_every_key_has_its_default_in_the_manual():
    study = Study.model_validate(tomllib.loads(block("study.md", "toml")))
    rows = [
        line.split("|")
        for line in (ROOT / "docs/study.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    documented = {}
    for _, keys, defaults, *_ in rows:
        names, values = re.findall("`(.*?)`", keys), re.findall("`(.*?)`", defaults)
        documented |= dict(zip(names, values * len(names) or [None] * len(names), strict=False))
    for name, value in study:
        for key, default in (
            ((f"{name}.{k}", v) for k, v in value) if isinstance(value, Settings) else [(name, value)]
        ):
            if key not in ("arms", "harness", "endpoints") and documented[key]:
                assert tomllib.loads(f"value = {documented[key]}")["value"] == default, key


def test_the_reference_evaluation_and_the_ledger_example_run(tmp_path):
    command = [sys.executable, "-m", *block("study.md", "sh").split()]
    assert (
        "100.00" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    )
    printed = subprocess.check_output([sys.executable, "-c", block("run-folder.md", "python")], cwd=tmp_path)
    assert printed.startswith(b"diff --git")
    assert b"submit" in printed


def test_the_manuals_tables_of_harnesses_and_endpoints_are_valid(tmp_path):
    for part in ("sweagent", "config", "tools", ".venv/lib/python3.11/site-packages/swerex"):
        (tmp_path / "SWE-agent" / part).mkdir(parents=True)
    for page in ("harnesses.md", "engines.md"):
        for text in re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
            setup = Setup.model_validate(tomllib.loads(text))
            assert all(get_harness(name, setup.harness, tmp_path).name == name for name in setup.harness)


def test_the_manuals_arms_and_launcher_are_valid():
    tables = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    study = Study.model_validate(tomllib.loads(block("study.md", "toml")) | tomllib.loads("".join(tables)))
    assert (study.train.rate, study.arms["recollected"].rounds, study.machine.launcher[0]) == (
        3e-7,
        2,
        "srun",
    )


def test_the_manuals_task_sets_and_row_are_valid(tmp_path):
    assert len(TaskSets.model_validate(tomllib.loads(block("tasks.md", "toml"))["tasks"]).train) == 2
    (tmp_path / "rows.json").write_text(f"[{block('tasks.md', 'json')}]")
    assert load_tasks([TaskSet(source="rows.json")], tmp_path)[0].junit_xml


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            headings = re.findall("^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in ("", *anchors), f"{page.name}: {target}#{anchor}"
