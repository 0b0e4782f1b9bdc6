"""One real study whose attempts are allocated, and what `check` then says of changes to it."""

import shutil

import polars as pl
import pytest
from helpers import FIXED, calc_row, save_tiny_model, write_lines

import mhrl
from mhrl.errors import InputError
from mhrl.harnesses.guest.rewrite import format_file
from mhrl.report.plan import plan_from
from mhrl.store.run import EVALUATE, open_run

STUDY = """
model = "model"
precision = "fp32"
tasks = { train = "train.jsonl", eval = "eval.jsonl" }
harnesses = { source = ["rewrite"], held_out = "react" }
episode = { max_tokens = 1, max_steps = 1 }
warm_start = { source = "demonstrations" }
arms = {}
[evaluate]
attempts = 3
held_out_attempts = 1
allocate_from = "earlier.csv"
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    save_tiny_model(folder / "model", [], whole_replies=[format_file("calc.py", FIXED)])
    write_lines(folder / "train.jsonl", [calc_row(folder, "train")])
    names = ["dead0", "dead1", "mixed0", "mixed1", "new"]
    write_lines(folder / "eval.jsonl", [calc_row(folder, name) for name in names])
    rows = [(name, "rewrite", n % 2 * ("mixed" in name)) for name in names[:4] for n in range(200)]
    pl.DataFrame(rows, ["task", "harness", "reward"], orient="row").write_csv(folder / "earlier.csv")
    (folder / "study.toml").write_text(STUDY)
    return folder


@pytest.fixture(scope="module")
def report(inputs):
    return mhrl.run(inputs / "study.toml", inputs / "run")


@pytest.fixture
def folder(inputs, report, tmp_path):
    return shutil.copytree(inputs, tmp_path / "moved")


def work(folder, old="", new="", out="run"):
    """The total and the remaining episodes of one arm's evaluation."""
    (folder / "study.toml").write_text(STUDY.replace(old, new))
    parts = mhrl.check(folder / "study.toml", folder / out)["work"]
    return next((part["total"], part["to_do"]) for part in parts if part["stage"] == "evaluate base")


def test_every_arm_gets_the_same_attempts_and_tasks_weigh_the_same(report, inputs):
    with open_run(inputs / "run") as run:
        episodes = run.outcomes.filter(stage=EVALUATE)
    tasks = episodes.group_by("arm", "harness", "task").agg(pl.col("reward").count().alias("k"))
    base, warm = (tasks.filter(arm=arm).drop("arm").sort("harness", "task") for arm in report["arms"])
    assert base.equals(warm)
    assert base.filter(harness="react")["k"].to_list() == [1] * 5
    dead0, dead1, mixed0, mixed1, new = counts = base.filter(harness="rewrite")["k"].to_list()
    assert dead0 == dead1 == 1 < new < min(mixed0, mixed1)
    assert report["run"]["allocation"] == {
        "rewrite": {
            "mean": 3,
            "least": 1,
            "most": max(counts),
            "earlier_episodes": 800,
            "source": "earlier.csv",
        }
    }
    for level in report["levels"]:
        cell = episodes.filter(arm=level["arm"], harness=level["harness"])
        rates = cell.group_by("task").agg(pl.col("reward").mean())["reward"]
        assert level["rate_pct"] == pytest.approx(100 * rates.mean())


def test_a_changed_or_lost_file_changes_nothing_and_more_attempts_add_to_the_old(folder):
    (folder / "earlier.csv").write_text("task,harness,reward\ndead0,rewrite,1\ndead0,rewrite,0\n")
    assert work(folder) == (20, 0)
    (folder / "earlier.csv").unlink()
    assert work(folder, "attempts = 3", "attempts = 5") == (30, 10)


def test_earlier_episodes_are_never_part_of_the_estimate(folder):
    ledger = (folder / "run/ledger.sqlite").read_bytes()
    assert work(folder, "earlier.csv", "run") == (20, 20)
    # Only the harness with no earlier outcomes ran under its ordinary keys.
    assert work(folder, 'allocate_from = "earlier.csv"') == (20, 15)
    assert (folder / "run/ledger.sqlite").read_bytes() == ledger


def test_a_run_folder_can_be_planned_from(folder):
    plan = plan_from(folder / "run", 2, harnesses=["rewrite"])
    assert (plan["earlier_episodes"], sum(plan["attempts"].values())) == (30, 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read"),
        ("task,harness,reward\nother,rewrite,1\n", "an evaluation task, such as 'dead0'"),
    ],
)
def test_a_wrong_file_fails_before_any_work(folder, text, message):
    (folder / "earlier.csv").unlink()
    if text:
        (folder / "earlier.csv").write_text(text)
    with pytest.raises(InputError, match=f"evaluate.allocate_from: .*{message}"):
        mhrl.run(folder / "study.toml", folder / "fresh")
    assert not (folder / "fresh").exists()
