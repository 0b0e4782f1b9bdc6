import csv
import json
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from fake_server import fake_server, reply
from helpers import GOLD, bash, calc_row, write_lines
from sample_run import LATIN_1, ODD_ARM, ODD_TASK, make_run

import mhrl
from mhrl.errors import InputError
from mhrl.report.export.formats import FORMATS, export_run
from mhrl.store.ledger import Ledger
from mhrl.store.manifest import Manifest
from mhrl.tasks.swebench import read_predictions


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("sample") / "run")


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(original, tmp_path / "run")


def execute(run, statement):
    with closing(sqlite3.connect(run / "ledger.sqlite", timeout=0, autocommit=True)) as database:
        return database.execute(statement).fetchall()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_format_works_from_inside_the_folder_without_torch_and_leaves_it_as_it_was(run):
    before = contents(run)
    script = """if True:
        import sys, pathlib
        sys.modules["torch"] = None
        import mhrl.report.browser.server
        from mhrl.report.export.formats import FORMATS, export_run
        for name in FORMATS:
            export_run(pathlib.Path(), name)"""
    subprocess.run([sys.executable, "-c", script], cwd=run, check=True)
    written = {"run-predictions", "run-atif", "run-outcomes.csv", "run-tokens.parquet"}
    assert {path.name for path in run.parent.iterdir()} == {"run", *written}
    assert contents(run) == before


def test_no_two_predictions_share_a_file_and_a_task_and_no_two_files_a_model(run):
    document = export_run(run, "predictions")
    files = [[row for _, row in read_predictions(path)] for path in Path(document["out"]).iterdir()]
    assert (document["files"], document["rows"]) == (len(files), sum(map(len, files))) == (22, 66)
    assert all(len({row.instance_id for row in rows}) == 3 for rows in files)
    assert len({row.model_name_or_path for rows in files for row in rows}) == 22
    assert {row.model_patch for rows in files for row in rows} == {GOLD, LATIN_1}
    assert "6 episodes that did not run" in document["notes"][0]
    assert "Not UTF-8: the patch of 1 episode." in document["notes"][1]


def test_an_endpoints_evaluation_is_graded_the_same_from_its_predictions(tmp_path):
    def answer(request):
        return reply(bash("sed -i s/-/+/ calc.py" if len(request["messages"]) == 2 else "submit"))

    tasks = write_lines(tmp_path / "tasks.jsonl", [calc_row(tmp_path)])
    with fake_server(answer) as server:
        mhrl.evaluate(tasks, ["react"], ["hosted"], tmp_path / "eval", endpoint=server.url)
    export_run(tmp_path / "eval", "predictions", tmp_path / "one.jsonl")
    (result,) = mhrl.grade(tmp_path / "one.jsonl", tasks)["results"]
    assert (result["model_name_or_path"], result["verdict"]) == ("hosted+react+attempt0", "resolved")
    export_run(tmp_path / "eval", "atif", tmp_path / "atif")
    steps = json.loads((tmp_path / "atif/hosted+react/calc+attempt0.json").read_text())["steps"]
    assert steps[2]["observation"]["results"] == [{"content": "[exit 0]", "extra": {"role": "user"}}]
    with pytest.raises(InputError, match=r"No manifest .* use --format atif"):
        export_run(tmp_path / "eval", "tokens", tmp_path / "tokens.parquet")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_the_outcome_table_gives_the_runs_levels_and_contrasts(run, suffix):
    query = """SELECT arm, plan.harness, 100 * avg(verdict = 'resolved')
               FROM plan JOIN episodes ON key = episode WHERE plan.stage = 'evaluate' GROUP BY 1, 2"""
    rates = {(arm, harness): rate for arm, harness, rate in execute(run, query)}
    document = export_run(run, "outcomes", Path(f"table{suffix}"))
    report = mhrl.make_report(document["out"], held_out="c", contrasts=[("cross", "base")])
    levels = {(level["arm"], level["harness"]): level["rate_pct"] for level in report["levels"]}
    assert levels == pytest.approx(rates)
    gain = {harness: rates["cross", harness] - rates["base", harness] for harness in "abc"}
    expected = {"source": (gain["a"] + gain["b"]) / 2, "held_out": gain["c"]}
    assert {each["profile"]: each["delta_pp"] for each in report["contrasts"]} == pytest.approx(expected)
    assert "not measurable" in document["notes"][0]
    assert "--held-out c" in document["notes"][1]


def test_a_csv_cell_is_never_a_formula(run):
    with Path(export_run(run, "outcomes")["out"]).open() as file:
        rows = list(csv.DictReader(file))
    assert {row["arm"] for row in rows} == {"base", "cross", f"'{ODD_ARM}"}
    assert (rows[0]["retries"], rows[0]["action_labels"]) == ("1", "search other edit+submit")


def test_the_collection_gives_credit_the_advantages_that_were_trained_on(run):
    later = (
        "SELECT stage, 'cross, round 2', 17, harness, task, attempt, 'later' FROM plan WHERE task = 'mixed'"
    )
    execute(run, f"INSERT INTO plan {later}")
    document = export_run(run, "outcomes", stage="collect")
    high, low = 3**0.5, -(3**-0.5)
    expected = [high, low, low, low, 1, 1, -1, -1, 0, 0, 0, 0]
    assert mhrl.assign_credit(document["out"], "cross")["advantages"] == pytest.approx(expected, abs=1e-5)
    assert "'cross, round 2'" in document["notes"][0]
    assert export_run(run, "outcomes", stage="collect", arm=["cross, round 2"])["rows"] == 4


def test_token_records_hold_each_trained_call_with_its_advantages(run, monkeypatch):
    monkeypatch.setattr("mhrl.report.export.tokens._BATCH", 3)
    table = pl.read_parquet(export_run(run, "tokens")["out"])
    assert table["call"].to_list() == [0, 1] * 8
    assert set(table["task"]) == {"mixed", "split"}
    assert table.row(3, named=True) == {
        "episode": "mixed-a1",
        "task": "mixed",
        "harness": "a",
        "attempt": 1,
        "reward": 0.0,
        "call": 1,
        "advantage_within_seed17": pytest.approx(-1, abs=1e-5),
        "advantage_cross_seed17": pytest.approx(-(3**-0.5), abs=1e-5),
        "prompt_ids": [1, 2, 2, 3],
        "sampled_ids": [4, 5],
        "logprobs": [-1.0, -2.0],
    }
    part = pl.read_parquet(export_run(run, "tokens", arm=["cross"], harness=["b"])["out"])
    assert part.equals(table.filter(harness="b").drop("advantage_within_seed17"))


def test_an_unfinished_run_exports_what_it_has_and_says_so(run):
    execute(run, "DELETE FROM facts WHERE name = 'run'")
    execute(run, "UPDATE plan SET episode = NULL WHERE arm = 'cross'")
    documents = {name: export_run(run, name) for name in FORMATS}
    rows = {name: document["rows"] for name, document in documents.items()}
    assert rows == {"predictions": 30, "atif": 30, "outcomes": 72, "tokens": 16}
    assert {document["notes"][0] for document in documents.values()} == {"The run has not finished."}
    with pytest.raises(InputError, match="None of the chosen episodes"):
        export_run(run, "atif", arm=["cross"])


def test_a_trajectory_tells_each_message_once_and_links_results_to_their_calls(run):
    out = Path(export_run(run, "atif", arm=["base"], harness=["a"], attempt=[0])["out"])
    by_task = {(each := json.loads(data))["extra"]["task"]: each for data in contents(out).values()}
    assert {path.parent for path in contents(out)} == {out / "base+a"}
    assert [step["source"] for step in by_task["t1"]["steps"]] == ["system"]
    trajectory = by_task[ODD_TASK]
    steps = trajectory["steps"]
    sources = ["system", "user", "agent", "agent", "system", "system", "agent", "agent"]
    assert [(step["step_id"], step["source"]) for step in steps] == list(enumerate(sources, 1))
    _, _, first, broken, side, rewrite, lost, last = steps
    assert first["reasoning_content"] == "Read it first."
    assert first["tool_calls"] == [
        {"tool_call_id": "c1", "function_name": "bash", "arguments": {"cmd": "ls"}}
    ]
    assert first["observation"] == {"results": [{"source_call_id": "c1", "content": "calc.py"}]}
    assert first["metrics"] == {"prompt_tokens": 100, "completion_tokens": 7, "cached_tokens": 20}
    assert broken["tool_calls"][0]["extra"] == {"text": '{"cmd": '}
    (summary,) = trajectory["subagent_trajectories"]
    (reference,) = side["observation"]["results"][0]["subagent_trajectory_ref"]
    assert reference["trajectory_id"] == summary["trajectory_id"]
    assert [step["message"] for step in summary["steps"]] == ["Summarise.", "One file."]
    assert [result["content"] for result in rewrite["observation"]["results"]] == ["So far: one file."]
    assert (lost["extra"]["delivered"], last["extra"]["actions"]) == (False, "edit+submit")
    assert (trajectory["extra"]["reward"], trajectory["agent"]["version"]) == (0, "1.2")


@pytest.mark.parametrize(
    ("format", "out", "choice", "message"),
    [
        ("prediction", None, {}, "Did you mean 'predictions'"),
        ("atif", None, {"stage": "eval"}, "Did you mean 'evaluate'"),
        ("outcomes", None, {"arm": "crss"}, "no arm 'crss' in the stage evaluate. Did you mean 'cross'"),
        ("outcomes", None, {"arm": ["base"], "seed": [17]}, "arm 'base'. Leave out --seed"),
        ("outcomes", None, {"attempt": [2]}, "Choose from: 0, 1"),
        ("outcomes", "table.xlsx", {}, "must end in one of .csv, .jsonl, .parquet"),
        ("outcomes", "run/ledger.sqlite/table.csv", {}, "Cannot write"),
        ("tokens", "tokens.csv", {}, "must end in .parquet"),
        ("tokens", None, {"stage": "evaluate"}, "No manifest"),
        ("predictions", "all.jsonl", {"arm": ["cross"], "harness": ["a"]}, "4 files.* --seed, --attempt"),
        ("predictions", "all.json", {}, "JSON Lines"),
        ("atif", "run", {}, "already exists"),
    ],
)
def test_a_bad_request_is_explained_and_writes_nothing(run, format, out, choice, message):
    with pytest.raises(InputError, match=message):
        export_run(run, format, out and Path(out), **choice)
    assert list(run.parent.iterdir()) == [run]


@pytest.mark.parametrize(
    ("format", "reader", "method"),
    [("predictions", Ledger, "patch"), ("atif", Ledger, "transcript"), ("tokens", Manifest, "tokens")],
)
def test_an_interrupted_export_leaves_nothing(run, monkeypatch, format, reader, method):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(reader, method, interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_run(run, format)
    assert list(run.parent.iterdir()) == [run]


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_cannot_grow_is_explained(run, format):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot write .*File too large"):
            export_run(run, format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(run.parent.iterdir()) == [run]


def test_a_driver_can_write_while_an_export_is_under_way(run):
    def write(label, done, total):
        execute(run, "INSERT INTO failures VALUES ('other', '')")

    export_run(run, "atif", arm=["base"], harness=["a"], progress=write)
    assert execute(run, "SELECT count(*) FROM failures WHERE episode = 'other'") == [(7,)]
