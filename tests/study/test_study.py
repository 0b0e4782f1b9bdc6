"""Whole studies, with the real engine, sandboxes, oracle and trainer.

The model is a tiny random Qwen3 for which each harness's fix is one token, so it solves tasks by chance.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import time
from importlib.metadata import version

import numpy as np
import pytest
from fake_server import fake_server, in_turn, reply
from helpers import FIXED, bash, calc_row, save_tiny_model, write_lines

import mhrl
from mhrl.errors import InfraError, InputError, IntegrityError, MhrlError
from mhrl.harnesses.guest.rewrite import format_file
from mhrl.rollout import runner
from mhrl.store.manifest import load_manifest
from mhrl.store.run import open_run
from mhrl.study.folder import drive

STUDY = """
model = "{folder}/model"
precision = "fp32"
tasks = {{ train = "{folder}/train.jsonl", eval = "{folder}/eval.jsonl" }}
harnesses = {{ source = ["rewrite", "toolcall"], held_out = "react" }}
episode = {{ max_tokens = 1, max_steps = 1 }}
collect = {{ attempts = 4 }}
warm_start = {{ source = "collection" }}
train = {{ learning_rate = 1e-3 }}
evaluate = {{ attempts = 1, held_out_attempts = 2 }}
[arms.within]
rule = "within"
[arms.cross]
rule = "cross"
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    replace = {"tool": "replace", "path": "calc.py", "old": "-", "new": "+"}
    fixes = [format_file("calc.py", FIXED), json.dumps(replace), bash("sed -i s/-/+/ calc.py")]
    save_tiny_model(folder / "model", [], whole_replies=fixes, initializer_range=0.02)
    write_lines(folder / "train.jsonl", [calc_row(folder, f"train{number}") for number in range(5)])
    write_lines(folder / "eval.jsonl", [calc_row(folder, f"eval{number}") for number in range(2)])
    return folder


@pytest.fixture
def study(inputs, tmp_path):
    def write(*replacements, more=""):
        text = STUDY.format(folder=inputs)
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "study.toml").write_text(text + more)
        return tmp_path / "study.toml"

    return write


@pytest.fixture(scope="module")
def first_run(inputs):
    (inputs / "study.toml").write_text('contrasts = ["cross:warm_start"]' + STUDY.format(folder=inputs))
    return mhrl.run(inputs / "study.toml", inputs / "run")


@pytest.fixture
def out(inputs, first_run, tmp_path):
    """A copy of the finished run, at another path."""
    return shutil.copytree(inputs / "run", tmp_path / "run")


def query(out, text):
    with sqlite3.connect(out / "ledger.sqlite") as database:
        return database.execute(text).fetchall()


def to_do(path, out):
    return {part["stage"]: part["to_do"] for part in mhrl.check(path, out)["work"] if part["to_do"]}


def test_a_study_scores_every_arm_on_every_harness_from_its_ledger(first_run, out):
    rates = """SELECT arm, plan.harness, 100 * avg(verdict = 'resolved')
               FROM plan JOIN episodes ON key = episode WHERE plan.stage = 'evaluate' GROUP BY 1, 2"""
    expected = {(arm, harness): rate for arm, harness, rate in query(out, rates)}
    assert {(level["arm"], level["harness"]): level["rate_pct"] for level in first_run["levels"]} == expected
    assert first_run["arms"] == ["base", "warm_start", "within", "cross"]
    assert len(expected) == 12
    assert any(expected.values())
    assert {contrast["profile"] for contrast in first_run["contrasts"]} == {"source", "held_out"}
    assert json.loads((out / "report.json").read_text()) == first_run == mhrl.make_report(out)
    assert "<html" in (out / "report.html").read_text()


def test_the_report_follows_the_ledger_and_stops_at_the_coverage_gate(out):
    query(out, "UPDATE episodes SET verdict = 'resolved' WHERE stage = 'evaluate'")
    assert {level["rate_pct"] for level in mhrl.make_report(out)["levels"]} == {100}
    query(out, "UPDATE episodes SET verdict = 'infra_error' WHERE task = 'eval0' AND harness = 'react'")
    with pytest.raises(IntegrityError, match="coverage is under 95%"):
        mhrl.make_report(out)


def test_arms_share_a_manifest_and_a_step_count_and_sft_sees_only_successes(first_run, out):
    _, within, cross = first_run["run"]["training"]
    assert within["steps"] == cross["steps"] > 0
    assert within["audit"]["groups"] == 2 * cross["audit"]["groups"]
    assert len(list((out / "references").iterdir())) == 1
    manifests = {folder.name: load_manifest(folder) for folder in (out / "manifests").iterdir()}
    replayed = manifests.pop(first_run["run"]["manifest"]["key"])
    (imitated,) = manifests.values()
    assert set(imitated.episodes["reward"].gather(imitated.calls["row"])) == {1}
    assert set(replayed.episodes["reward"].gather(replayed.calls["row"])) == {0, 1}
    assert set(replayed.episodes["harness"]) == {"rewrite", "toolcall"}
    assert all(task.startswith("train") for task in replayed.episodes["task"])


def test_the_report_has_the_runs_pins_task_sets_signals_and_actions_without_its_checkpoints(first_run, out):
    run = first_run["run"]
    assert run["versions"]["torch"] == [version("torch")]
    assert [(each["role"], each["tasks"]) for each in run["task_sets"][::3]] == [("train", 5), ("eval", 2)]
    assert [signal["audit"] for signal in first_run["signals"]] == [
        each["audit"] for each in run["training"][1:]
    ]
    assert "never compete" in first_run["disclosures"]["Grouping boundary"][0]
    react = [cell for cell in first_run["actions"]["shares"] if cell["harness"] == "react"]
    solved = [level["rate_pct"] for level in first_run["levels"] if level["harness"] == "react"]
    assert [cell["primary_pct"]["edit"] for cell in react] == solved  # Its only command is the fix.
    assert "rewrite" not in {cell["harness"] for cell in first_run["actions"]["shares"]}
    assert (out / "figures/curves-arms.pdf").exists()
    for part in ("checkpoints", "manifests"):
        shutil.rmtree(out / part)
    assert mhrl.make_report(out) == first_run


def test_a_contrast_that_is_added_after_training_is_exploratory_and_a_declared_one_stays(
    first_run, study, out
):
    report = mhrl.run(study(("precision", 'contrasts = ["within:base"]\nprecision')), out)
    marked = [(c["a"], c["b"], c["exploratory"]) for c in report["contrasts"] if c["profile"] == "held_out"]
    assert marked == [("cross", "warm_start", False), ("within", "base", True)]
    assert "within − base (exploratory)" in (out / "report.html").read_text()


def test_a_second_run_does_nothing_wherever_its_inputs_lie(inputs, first_run, out, tmp_path):
    moved = shutil.copytree(inputs, tmp_path / "moved", ignore=shutil.ignore_patterns("run"))
    (moved / "study.toml").write_text(STUDY.format(folder=".") + "[machine]\nconcurrency = 3\n")
    labels = set()
    again = mhrl.run(moved / "study.toml", out, progress=lambda label, *_: labels.add(label.split()[0]))
    assert labels == {"admit", "install"}
    assert again["levels"] == first_run["levels"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            ("held_out_attempts = 2", "held_out_attempts = 3"),
            {
                "evaluate base": 2,
                "evaluate warm_start": 2,
                "evaluate within, seed 17": 2,
                "evaluate cross, seed 17": 2,
            },
        ),
        (
            ('rule = "cross"', 'rule = "residualized"'),
            {"train cross, seed 17": 1, "evaluate cross, seed 17": 8},
        ),
        (
            ('precision = "fp32"', 'precision = "fp32"\nseeds = [17, 29]'),
            {
                "train within, seed 29": 1,
                "train cross, seed 29": 1,
                "evaluate within, seed 29": 8,
                "evaluate cross, seed 29": 8,
            },
        ),
    ],
)
def test_check_names_just_the_work_that_a_change_adds(study, out, change, expected):
    assert to_do(study(change), out) == expected


def test_more_attempts_reuse_the_episodes_already_collected(study, out):
    assert to_do(study(("attempts = 4", "attempts = 5")), out)["collect base"] == 10


def test_an_added_arm_with_a_users_rule_and_fewer_harnesses_is_trained_alone_and_named(study, out, tmp_path):
    (tmp_path / "mine.py").write_text("def centred(table):\n    return table['reward'] - 0.5\n")
    more = '[arms.mine]\nrule = "mine.py:centred"\nharnesses = ["rewrite"]\n'
    path = study(("precision", 'contrasts = ["mine:cross"]\nprecision'), more=more)
    before = query(out, "SELECT * FROM episodes")
    report = mhrl.run(path, out)
    after = query(out, "SELECT * FROM episodes")
    assert (after[: len(before)], len(after)) == (before, len(before) + 8)
    for contrast in report["contrasts"]:
        assert contrast["arm_differences"] == (
            {"mine": "replays only rewrite"} if contrast["a"] == "mine" else {}
        )
    assert report["signals"][-1]["audit"] == report["run"]["training"][-1]["audit"]
    (tmp_path / "mine.py").write_text("def centred(table):\n    return table['reward'] - 0.4\n")
    assert list(to_do(path, out)) == ["train mine, seed 17", "evaluate mine, seed 17"]


def test_a_change_to_the_oracle_regrades_without_sampling_again(study, out, monkeypatch):
    path = study(('source = "collection"', 'source = "none"'))
    path.write_text(path.read_text().partition("[arms")[0] + "arms = {}\n[oracle]\ntimeout_s = 500\n")
    monkeypatch.setattr(runner, "roll_out", None)
    assert to_do(path, out) == {"evaluate base": 8}
    assert mhrl.run(path, out)["arms"] == ["base"]


def test_demonstrations_warm_start_the_model_that_then_collects(study, tmp_path):
    path = study(
        ('"collection"', '"demonstrations"'),
        (', held_out = "react"', ""),
        ('[arms.cross]\nrule = "cross"', ""),
    )
    report = mhrl.run(path, tmp_path / "run")
    assert (report["arms"], report["held_out"]) == (["base", "warm_start", "within"], None)
    assert report["run"]["manifest"]["collector"] == "warm_start"
    assert report["run"]["training"][1]["ess"] == pytest.approx(1, abs=1e-6)
    forced = [
        np.isnan(*load_manifest(folder).logprobs.blocks()).mean()
        for folder in (tmp_path / "run/manifests").iterdir()
    ]
    assert sorted(forced) == [0, 1]


def test_a_quarantined_episode_is_shown_and_does_not_reopen_a_frozen_collection(study, tmp_path, monkeypatch):
    real, doomed = runner.roll_out, []

    async def failing_one(*arguments):
        doomed.append(arguments[-1])
        if arguments[-1] == doomed[0]:
            raise InfraError("the node fell over")
        return await real(*arguments)

    monkeypatch.setattr(runner, "roll_out", failing_one)
    path, out = study(('"collection"', '"none"'), ('[arms.cross]\nrule = "cross"', "")), tmp_path / "run"
    assert mhrl.run(path, out)["run"]["manifest"]["episodes"] == 39
    with open_run(out) as run:
        assert run.outcomes["retries"].sum() == runner.TRIES - 1
    assert [episode["reason"] for episode in mhrl.status(out)["quarantined"]] == ["the node fell over"]
    assert to_do(path, out) == {}


def test_a_killed_run_resumes_with_no_episode_lost_or_counted_twice(study, tmp_path):
    path, out = study(), tmp_path / "run"
    process = subprocess.Popen([sys.executable, "-m", "mhrl", "run", path, "--out", out])
    while not (out / "manifests").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert mhrl.status(out)["state"] == "stopped"
    with pytest.raises(IntegrityError, match="has not finished"):
        mhrl.make_report(out)
    before = query(out, "SELECT * FROM episodes")
    mhrl.run(path, out)
    after = query(out, "SELECT * FROM episodes")
    assert (after[:40], len(after)) == (before[:40], 40 + 4 * 8)
    status = mhrl.status(out)
    assert status["state"] == "finished"
    assert all(cell["graded"] == cell["planned"] for cell in status["cells"])


def test_a_source_harness_that_cannot_work_stops_the_study_and_a_held_out_one_is_not_measurable(
    study, tmp_path
):
    broken = "[harness.broken]\ncommand = ['false']\n"
    with pytest.raises(InputError, match="base cannot collect through the harness broken"):
        mhrl.run(study(('"toolcall"', '"broken"'), more=broken), tmp_path / "run")
    (cell,) = mhrl.check(study(('"react"', '"broken"'), more=broken), tmp_path / "run")["not_measurable"]
    assert (cell["arm"], cell["harness"]) == ("base", "broken")


def test_an_endpoint_is_scored_beside_the_arms(study, out):
    with fake_server(in_turn(reply(bash("sed -i s/-/+/ calc.py")))) as server:
        report = mhrl.run(study(more=f"[endpoints.hosted]\nurl = '{server.url}'"), out)
    assert [level["rate_pct"] for level in report["levels"] if level["arm"] == "hosted"] == [0, 0, 100]


def test_two_runs_cannot_share_a_folder(study, out):
    with drive(out), pytest.raises(MhrlError, match="Another run is using"):
        mhrl.run(study(), out)


def test_check_gives_the_size_of_the_job_and_writes_nothing(study, tmp_path):
    assert sum(to_do(study(), tmp_path / "run").values()) == 40 + 3 + 4 * 8
    assert not (tmp_path / "run").exists()


def test_what_would_stop_training_is_found_before_any_episode(study, tmp_path):
    with pytest.raises(InputError, match="there is no program 'nowhere'"):
        mhrl.run(study(more="[machine]\nlauncher = ['nowhere']"), tmp_path / "run")
    assert query(tmp_path / "run", "SELECT * FROM episodes") == []


def test_a_collection_with_nothing_to_learn_stops_and_says_why(study, tmp_path):
    folder = save_tiny_model(tmp_path / "mute", ["word"])
    path = study()
    path.write_text(f'model = "{folder}"\n' + path.read_text().split("\n", 2)[2])
    with pytest.raises(IntegrityError, match=r"nothing to train on.*0 of 40"):
        mhrl.run(path, tmp_path / "run")
    assert "nothing to train on" in mhrl.status(tmp_path / "run")["detail"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (('held_out = "react"', 'held_out = "rewrite"'), "'rewrite' is held out, so it cannot be a source"),
        (
            ('"react" }', '"twin" }\nharness.twin = { use = "rewrite", max_steps = 9 }'),
            "'twin' is the same program as the source harness 'rewrite'",
        ),
        (('rule = "cross"', 'rule = "cross"\nharnesses = ["react"]'), "'react' is not a source harness"),
        (("eval.jsonl", "train.jsonl"), "evaluation task 'train0' is also the training task 'train0'"),
        (("max_steps", "max_step"), "episode: Unknown key 'max_step'. Did you mean 'max_steps'"),
        (("warm_start =", "warmstart ="), "Unknown key 'warmstart'. Did you mean 'warm_start'"),
        (
            ('"collection"', '"demos"'),
            "warm_start.source: 'demos' is not a valid value. Did you mean 'demonstrations'",
        ),
        (
            ('"toolcall"', '"tool-call"'),
            "harnesses.source.1: There is no harness 'tool-call'. Did you mean 'toolcall'",
        ),
        (
            ('rule = "cross"', 'rule = "crosss"'),
            "arms.cross.rule: Unknown credit rule 'crosss'. Did you mean 'cross'",
        ),
        (("attempts = 4", "attempts = 0"), "collect.attempts: should be greater than or equal to 1, not 0"),
        (("attempts = 4", "attempts = true"), "collect.attempts: should be a valid integer, not True"),
        (("max_tokens = 1", "temperature = 0"), "episode.temperature: RL needs samples that differ"),
        (("learning_rate = 1e-3", 'regime = "records", step_tokens = 9'), "a step is one call"),
        (("precision", 'contrasts = ["cros:base"]\nprecision'), "contrasts: .*Did you mean 'cross'"),
        (
            ("precision", 'contrasts = ["cross:base", "base:cross"]\nprecision'),
            "contrasts: 'base with cross' is listed twice",
        ),
        (("arms.cross", "arms.base"), "'base' cannot name an arm"),
        (("precision =", "precision"), "cannot be read as TOML.*line 3"),
    ],
)
def test_a_bad_or_leaky_study_is_refused_before_any_work(study, tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        mhrl.run(study(change), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_evaluation_task_under_another_id_is_still_refused(study, inputs, tmp_path):
    twin = calc_row(inputs, "train1", instance_id="renamed", repo_path=str(inputs / "train1"))
    path = study((f"{inputs}/eval.jsonl", str(write_lines(tmp_path / "twin.jsonl", [twin]))))
    with pytest.raises(InputError, match="'renamed' is also the training task 'train1'"):
        mhrl.check(path)


def test_a_source_harness_cannot_be_reported_as_held_out(out):
    with pytest.raises(InputError, match="not held out"):
        mhrl.make_report(out, held_out="rewrite")


def test_an_evaluation_does_not_overwrite_a_studys_results(inputs, first_run, out):
    with pytest.raises(InputError, match="holds the results of `mhrl run`"):
        mhrl.evaluate(inputs / "eval.jsonl", ["react"], ["reference"], out)
    assert mhrl.make_report(out) == first_run
