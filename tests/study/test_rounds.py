"""Iterated on-policy training, with the real engine, sandboxes, oracle and trainer.

The model is a tiny random Qwen3 with eight tokens, one of which is the whole fix.
"""

import json
import shutil

import pytest
from helpers import FIXED, calc_row, save_tiny_model, write_lines

import mhrl
from mhrl.errors import InputError
from mhrl.harnesses.guest.rewrite import format_file
from mhrl.store.manifest import load_manifest

STUDY = """
model = "model"
precision = "fp32"
tasks = { train = "train.jsonl", eval = "eval.jsonl" }
harnesses.source = ["rewrite"]
episode = { max_tokens = 1, max_steps = 1 }
warm_start.source = "none"
evaluate.attempts = 24
arms.online = { rule = "within", rounds = 3 }
train.learning_rate = 0.015
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounds")
    fix = [format_file("calc.py", FIXED)]
    save_tiny_model(folder / "model", ["a", "b", "c", "d"], whole_replies=fix, initializer_range=0.02)
    write_lines(folder / "train.jsonl", [calc_row(folder, f"train{number}") for number in range(8)])
    write_lines(folder / "eval.jsonl", [calc_row(folder, "eval0")])
    (folder / "study.toml").write_text(STUDY)
    return folder


@pytest.fixture(scope="module")
def report(folder):
    return mhrl.run(folder / "study.toml", folder / "run")


def manifests(folder, report):
    return [load_manifest(folder / "run/manifests" / each["manifest"]) for each in report["run"]["training"]]


def test_the_default_regime_at_its_default_step_budget_raises_the_reward_over_three_rounds(folder, report):
    first, second, third = (each.episodes["reward"].mean() for each in manifests(folder, report))
    base, trained = (level["rate_pct"] for level in report["levels"])
    assert first < min(second, third - 0.2)
    assert trained > base + 30


def test_rounds_share_one_budget_and_rerun_the_kept_tasks_with_the_current_weights(folder, report):
    rounds, (first, *later) = report["run"]["training"], manifests(folder, report)
    kept, steps = set(first.episodes.filter("kept")["task"]), [each["steps"] for each in rounds]
    assert [each["round"] for each in rounds] == [1, 2, 3]
    assert (sum(steps), max(steps) - min(steps)) in [(len(kept), 0), (len(kept), 1)]
    assert [each.collector for each in later] == [each["checkpoint"] for each in rounds[:-1]]
    assert [set(each.episodes["task"]) for each in later] == [kept, kept]
    assert [each["ess"] for each in rounds] == pytest.approx([1, 1, 1], abs=1e-6)
    curves = rounds[-1]["curves"]
    assert curves["step"] == list(range(1, len(kept) + 1))
    assert curves["mean_ratio"][steps[0]] == pytest.approx(1, abs=1e-4)
    assert curves["kl"][steps[0]] > 100 * curves["kl"][0]
    assert report["contrasts"][0]["arm_differences"] == {
        "online": "trains in 3 rounds, collecting anew for each"
    }


def test_a_finished_run_keeps_no_resume_point_and_has_nothing_left_to_do(folder, report):
    assert not list((folder / "run/resume").iterdir())
    assert len(list((folder / "run/tensorboard").iterdir())) == 1
    assert not any(part["to_do"] for part in mhrl.check(folder / "study.toml", folder / "run")["work"])
    assert "Clipped share" in (folder / "run/report.html").read_text()
    assert json.loads((folder / "run/report.json").read_text()) == report


def changed(folder, old, new):
    (folder / "changed.toml").write_text(STUDY.replace(old, new).replace("attempts = 24", "attempts = 1"))
    return folder / "changed.toml", shutil.copytree(folder / "run", folder / new)


def test_an_arm_that_runs_out_of_mixed_tasks_ends_there_and_says_so(folder, report):
    run = mhrl.run(*changed(folder, "0.015", "1.0"))["run"]
    assert len(run["training"]) == 1
    assert "took fewer steps, as seed 17 had no mixed task in round 2" in run["arm_differences"]["online"]
    assert not list((folder / "1.0/resume").iterdir())


def test_more_rounds_than_steps_are_refused(folder, report):
    with pytest.raises(InputError, match=r"arms\.online\.rounds: 99 rounds cannot share \d steps"):
        mhrl.check(*changed(folder, "rounds = 3", "rounds = 99"))
