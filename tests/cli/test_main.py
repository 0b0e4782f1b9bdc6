import json
import os
import signal
import subprocess
import sys
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from helpers import BROKEN, GOLD, calc_row, diff, write_lines

from mhrl.cli import progress
from mhrl.settings import read_toml

MHRL = [sys.executable, "-m", "mhrl"]
EVAL = ["eval", "--tasks", "tasks.jsonl", "--harness", "react", "--model", "reference"]
NO_TORCH = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import mhrl.__main__"


@pytest.fixture
def mhrl(tmp_path):
    """Runs the command where torch cannot be imported, beside a task file and an outcome table."""
    write_lines(tmp_path / "tasks.jsonl", [calc_row(tmp_path)])
    rows = [f"t{n // 4},{'ab'[n % 2]},{'xy'[n // 2 % 2]},{int(n % 4 == 0)}" for n in range(12)]
    (tmp_path / "table.csv").write_text("\n".join(["task,harness,arm,reward", *rows]))
    return lambda *words: subprocess.run(
        [sys.executable, "-c", NO_TORCH, *words], cwd=tmp_path, capture_output=True, text=True
    )


def test_init_writes_a_valid_study_and_never_overwrites(mhrl, tmp_path):
    assert mhrl("init", "quickstart").returncode == 0
    assert read_toml(tmp_path / "quickstart.toml")["harnesses"]["held_out"] == "react"
    (tmp_path / "quickstart.toml").write_text("mine")
    assert mhrl("init", "quickstart").returncode == 2
    assert (tmp_path / "quickstart.toml").read_text() == "mine"


def test_eval_status_and_report_agree(mhrl):
    result = mhrl(*EVAL, "--harness", "toolcall", "--attempts", "2", "--json")
    levels = json.loads(result.stdout)["levels"]
    assert [(level["harness"], level["rate_pct"], level["episodes"]) for level in levels] == [
        ("react", 100, 2),
        ("toolcall", 100, 2),
    ]
    assert "evaluate reference: 4/4" in result.stderr
    assert json.loads(mhrl("report", "runs/eval", "--json").stdout)["levels"] == levels
    status = mhrl("status", "runs/eval").stdout
    assert status.startswith("Finished.")
    assert status.count("2/2") == 2
    assert mhrl("export", "runs/eval", "--format", "outcomes", "--harness", "react").stdout.startswith(
        "Wrote 2 "
    )
    assert json.loads(mhrl("report", "eval-outcomes-react.csv", "--json").stdout)["levels"] == levels[:1]
    plan = json.loads(mhrl("plan", "runs/eval", "--attempts", "3", "--json").stdout)
    assert (plan["attempts"], plan["mde_pp"]) == ({"calc": 3}, plan["uniform_mde_pp"])


def test_view_serves_a_run_until_it_is_interrupted(mhrl, tmp_path):
    mhrl(*EVAL)
    with subprocess.Popen(
        [sys.executable, "-c", NO_TORCH, "view", tmp_path / "runs/eval"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as server:
        try:
            address = urlsplit(server.stdout.readline().decode().split()[1])
            connection = HTTPConnection(address.netloc)
            connection.request("GET", "/")
            assert (address.hostname, b"reference" in connection.getresponse().read()) == ("127.0.0.1", True)
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def test_an_excluded_task_is_reported_and_counts_as_unsolved_on_the_full_roster(mhrl, tmp_path):
    rows = [calc_row(tmp_path, f"t{n}") for n in range(3)] + [
        calc_row(tmp_path, "bad", FAIL_TO_PASS=["x.py::y"])
    ]
    write_lines(tmp_path / "tasks.jsonl", rows)
    report = json.loads(mhrl(*EVAL, "--json").stdout)
    assert (report["levels"][0]["rate_pct"], report["levels"][0]["full_roster_pct"]) == (100, 75)
    assert [task["task"] for task in report["run"]["excluded_tasks"]] == ["bad"]
    write_lines(tmp_path / "tasks.jsonl", rows[2:])
    result = mhrl(*EVAL)
    assert (result.returncode, "1 of 2 eval tasks cannot be admitted" in result.stderr) == (1, True)


def test_grade_gives_one_verdict_per_prediction_in_order(mhrl, tmp_path):
    write_lines(
        tmp_path / "tasks.jsonl", [calc_row(tmp_path), calc_row(tmp_path, "bad", FAIL_TO_PASS=["x.py::y"])]
    )
    patches = [
        ("calc", GOLD),
        ("calc", diff("calc.py", BROKEN, f"# no\n{BROKEN}")),
        ("calc", b""),
        ("bad", GOLD),
    ]
    rows = [
        {"instance_id": n, "model_name_or_path": "[red]m\x1b", "model_patch": p.decode()} for n, p in patches
    ]
    write_lines(tmp_path / "p.jsonl", rows)
    results = json.loads(mhrl("grade", "p.jsonl", "--tasks", "tasks.jsonl", "--json").stdout)["results"]
    assert [result["verdict"] for result in results] == ["resolved", "unresolved", "no_patch", "infra_error"]
    assert "[red]m\\x1b" in mhrl("grade", "p.jsonl", "--tasks", "tasks.jsonl").stdout


def test_credit_and_report_work_on_a_table(mhrl, tmp_path):
    advantages = json.loads(mhrl("credit", "table.csv", "--rule", "cross", "--json").stdout)["advantages"]
    assert advantages == pytest.approx([1.732, -0.577, -0.577, -0.577] * 3, abs=1e-3)
    words = ["report", "table.csv", "--held-out", "b", "--contrast", "x:y", "--out", "out", "--json"]
    contrasts = json.loads(mhrl(*words).stdout)["contrasts"]
    assert [(contrast["profile"], contrast["delta_pp"]) for contrast in contrasts] == [
        ("source", 100),
        ("held_out", 0),
    ]
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["run", "quickstrat"], 2, "Did you mean 'quickstart'"),
        (["run", "quickstart"], 1, "needs the train extra"),
        (["status", "."], 2, "not a run folder"),
        (["report", "."], 2, "not a run folder"),
        (["report", "table.csv", "--contrast", "x-y"], 2, "one colon"),
        (["report", "table.csv", "table.csv"], 2, "Only those can be combined"),
        (["view", "."], 2, "not a run folder"),
        (["export", ".", "--format", "atf"], 2, "Did you mean 'atif'"),
        (["plan", "table.csv", "--attempts", "0"], 2, "from 1 to 1024"),
        (["credit", "absent.csv", "--rule", "cross"], 2, "absent.csv"),
        ([*EVAL, "--attempts", "0"], 2, "attempts: should be greater than or equal to 1"),
        ([*EVAL, "--out", "table.csv"], 2, "Cannot write to table.csv"),
        (["grade", "tasks.jsonl", "--tasks", "tasks.jsonl"], 2, "line 1: model_patch: is required"),
    ],
)
def test_a_mistake_gets_its_cause_and_exit_code_and_no_traceback(mhrl, words, code, cause):
    result = mhrl(*words)
    assert (result.returncode, result.stdout) == (code, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_ctrl_c_pauses_the_run_and_leaves_no_scratch_and_no_false_verdict(mhrl, tmp_path):
    scratch, run = tmp_path / "scratch", tmp_path / "runs/eval"
    scratch.mkdir()
    process = subprocess.Popen(
        [*MHRL, *EVAL, "--attempts", "1000"],
        cwd=tmp_path,
        env=os.environ | {"MHRL_SCRATCH": str(scratch)},
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not (run / "status.json").exists() or b"evaluate" not in (run / "status.json").read_bytes():
        assert process.poll() is None
        time.sleep(0.05)
    assert mhrl("status", run).stdout.startswith("Running")
    os.killpg(process.pid, signal.SIGINT)
    assert b"Run the same command again" in process.communicate(timeout=30)[1]
    assert (process.returncode, list(scratch.iterdir())) == (75, [])
    (cell,) = json.loads(mhrl("status", run, "--json").stdout)["cells"]
    assert 0 < cell["graded"] == cell["resolved"] < 1000


def test_a_log_gets_an_eta_now_and_then(monkeypatch, capsys):
    with progress.live_progress() as show:
        for second, done in [(0, 0), (10, 1), (40, 4), (41, 5), (100, 10)]:
            monkeypatch.setattr(progress.time, "monotonic", lambda second=second: second)
            show("collect", done, 10)
    assert capsys.readouterr().err.splitlines() == ["collect: 4/10 ETA 0:01:00", "collect: 10/10 in 0:01:40"]
