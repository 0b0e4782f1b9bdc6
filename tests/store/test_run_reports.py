import json

import pytest

import mhrl
from mhrl.errors import InputError, IntegrityError


def written(folder, name="m.run.json", **lists):
    (folder / name).write_text(json.dumps({"resolved_ids": ["a"], "unresolved_ids": ["b"]} | lists))
    return folder / name


def test_published_run_reports_give_their_own_counts(public_data):
    paths = sorted(public_data.glob("trajectories/mini_swe_agent/*/*_eval.json"))
    document = mhrl.make_report(paths, harnesses=["mini-swe-agent"])
    for level, path in zip(document["levels"], paths, strict=True):
        counts = json.loads(path.read_text())
        graded = counts["submitted_instances"] - counts["error_instances"]
        assert (level["arm"], level["planned"], level["graded"]) == (path.stem, 50, graded)
        assert level["own_rate_pct"] == pytest.approx(100 * counts["resolved_instances"] / graded)
    assert document["contrasts"][0]["tasks"] == 48


def test_reports_with_the_same_names_are_attempts_and_unsubmitted_tasks_are_told(tmp_path):
    first = written(tmp_path, incomplete_ids=["c", "d"])
    second = written(
        tmp_path, "again.json", resolved_ids=[], empty_patch_ids=["a", "c"], incomplete_ids=["d"]
    )
    document = mhrl.make_report([first, second], arms=["m"])
    [level] = document["levels"]
    assert (level["rate_pct"], level["episodes"], level["unsubmitted_tasks"]) == (pytest.approx(50 / 3), 5, 1)
    assert "would lower its rate to 12.5%" in " ".join(document["summary"])


def test_errors_are_no_zeros(tmp_path):
    with pytest.raises(IntegrityError, match=r"2 of 3 graded(.|\n)*error_ids"):
        mhrl.make_report(written(tmp_path, error_ids=["c"]))


@pytest.mark.parametrize(
    ("lists", "options", "message"),
    [
        ({"unresolved_ids": ["a"]}, {}, "'a' is in resolved_ids and again in unresolved_ids"),
        ({"unresolved_ids": 3}, {}, "list of tasks as 'unresolved_ids'"),
        ({"resolved_ids": [], "unresolved_ids": []}, {}, "no outcomes"),
        ({}, {"arms": ["x", "y"]}, "--arm a name once"),
    ],
)
def test_a_wrong_report_is_named(tmp_path, lists, options, message):
    with pytest.raises(InputError, match=message):
        mhrl.make_report(written(tmp_path, **lists), **options)


def test_reports_are_never_pooled_by_accident(tmp_path):
    (tmp_path / "other").mkdir()
    one, namesake = written(tmp_path), written(tmp_path / "other")
    for paths, message in (([one, one], "named twice"), ([one, namesake], "same file name")):
        with pytest.raises(InputError, match=message):
            mhrl.make_report(paths)
