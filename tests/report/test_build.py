import json
from statistics import fmean

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reports import cell, column, report
from scipy import stats

from mhrl.errors import InputError, IntegrityError
from mhrl.report.build import Training, build_report
from mhrl.store.outcomes import read_outcomes


def test_a_level_weighs_tasks_equally_and_pools_seeds():
    document = report(cell("a", "h", [[1, 1], 0], seed=1), cell("a", "h", [[1, 0], []], seed=2))
    [level] = document["levels"]
    assert (level["rate_pct"], level["tasks"], level["episodes"]) == (37.5, 2, 5)
    assert document["seeds"] == {"a": [1, 2]}
    assert "a solves 37.5% of 2 tasks under h" in document["summary"][0]


def test_a_column_uses_the_tasks_graded_in_all_its_rows_and_a_contrast_those_in_both_arms():
    document = report(
        cell("a", "h", [0] * 20), cell("b", "h", [1, 1] + [0] * 18), cell("c", "h", [None] + [0] * 19)
    )
    assert column(document, "levels", "tasks") == [19] * 3
    assert column(document, "levels", "rate_pct") == pytest.approx([0, 100 / 19, 0])
    assert column(document, "contrasts", "tasks") == [20, 19, 19]
    assert column(document, "contrasts", "delta_pp") == pytest.approx([10, 0, -100 / 19])


def test_means_and_ratios_leave_out_the_held_out_harness():
    solved = {("a", "out"): 0, ("a", "g"): 1, ("a", "h"): 3, ("b", "out"): 4, ("b", "g"): 1, ("b", "h"): 4}
    document = report(*(cell(*at, [1] * n + [0] * (4 - n)) for at, n in solved.items()), held_out="out")
    assert document["row_means_pct"] == {"a": 50, "b": 62.5}
    assert document["column_means_pct"] == {"g": 25, "h": 87.5, "out": 50}
    assert (document["harness_ratio"], document["recipe_ratio"]) == (3.5, 1.25)
    assert [(c["profile"], c["delta_pp"]) for c in document["contrasts"]] == [
        ("source", 12.5),
        ("held_out", 100),
    ]


cell_rewards = st.lists(st.lists(st.sampled_from([0, 1]), max_size=3), min_size=1, max_size=5).filter(any)


@given(st.tuples(*[cell_rewards] * 4))
def test_a_source_contrast_equals_the_naive_task_paired_mean(rewards):
    cells = dict(zip([("a", "g"), ("a", "h"), ("b", "g"), ("b", "h")], rewards, strict=True))
    rate = {(*at, task): fmean(rs) for at, tasks in cells.items() for task, rs in enumerate(tasks) if rs}
    per_task = [
        [
            rate["a", h, task] - rate["b", h, task]
            for h in "gh"
            if {("a", h, task), ("b", h, task)} <= set(rate)
        ]
        for task in range(5)
    ]
    differences = [100 * fmean(values) for values in per_task if values]
    document = report(*(cell(*at, tasks) for at, tasks in cells.items()), contrasts=[("a", "b")])
    [contrast] = json.loads(json.dumps(document, allow_nan=False))["contrasts"]
    assert contrast["tasks"] == len(differences)
    assert contrast["delta_pp"] == (pytest.approx(fmean(differences), abs=1e-6) if differences else None)


def test_swapping_the_arms_mirrors_a_contrast():
    a, b = np.random.default_rng(0).integers(0, 2, (2, 120, 3)).tolist()
    forth, back = report(cell("a", "h", a), cell("b", "h", b), contrasts=[("a", "b"), ("b", "a")])[
        "contrasts"
    ]
    assert forth["interval"] == "bootstrap"
    assert (forth["low_pp"], forth["high_pp"]) == (-back["high_pp"], -back["low_pp"])


def test_the_gate_passes_at_95_percent_and_names_each_cell_below():
    passing = cell("a", "h", [None] + [1] * 19, seed=1)
    assert report(passing)["levels"][0]["rate_pct"] == 100
    with pytest.raises(IntegrityError) as raised:
        report(passing, cell("b", "h", [0] * 99, seed=1), cell("b", "h", [None] + [0] * 18, seed=2))
    assert "'b' (seed 2) under 'h': 18 of 19 graded (94.7%)" in str(raised.value)
    assert "'a'" not in str(raised.value)


@pytest.mark.parametrize("reward", [0, None])
def test_a_harness_that_never_ran_is_not_measurable_and_leaves_gate_means_and_contrasts(reward):
    works = [cell(*at, [1, 0], ending="finished", has_patch=True) for at in ("ag", "bg", "ah")]
    document = report(*works, cell("b", "h", [reward] * 2, ending="harness_error", has_patch=False))
    assert column(document, "levels", "status") == ["measured"] * 3 + ["not_measurable"]
    assert column(document, "levels", "rate_pct") == [50, 50, 50, None]
    assert (document["harness_ratio"], document["recipe_ratio"], document["ragged"]) == (1, 1, True)
    assert column(document, "contrasts", "harnesses") == [["g"]]
    assert document["disclosures"]["Source deltas"][0].startswith("b − a (g only): ")


@pytest.mark.parametrize(
    "other",
    [
        {"ending": "timeout", "verdict": "no_patch"},
        {"ending": "harness_error", "verdict": "unresolved"},
        {"ending": "harness_error", "verdict": "no_patch", "has_patch": True},
    ],
)
def test_one_patch_or_other_ending_makes_a_cell_a_real_zero(other):
    crashes = cell("a", "h", [0] * 30, ending="harness_error", verdict="no_patch")
    assert report(crashes, cell("a", "h", [0], **other))["levels"][0]["rate_pct"] == 0


def test_episodes_that_never_ended_cannot_pass_for_not_measurable():
    with pytest.raises(IntegrityError):
        report(cell("a", "h", [0], ending="harness_error"), cell("a", "h", [None] * 9, ending=None))


def test_a_report_with_nothing_measurable_says_so():
    document = report(*(cell(arm, "h", [0], ending="harness_error") for arm in "ab"))
    assert document["summary"] == ["No cell was measurable, so there is no solve rate."]


def test_excluded_evaluation_tasks_count_as_unsolved_on_the_full_roster():
    excluded = [{"task": name, "set": name, "reason": "gold fails"} for name in ("train", "eval")]
    [level] = report(cell("a", "h", [1, 1, 1]), run={"name": "n", "excluded_tasks": excluded})["levels"]
    assert (level["rate_pct"], level["full_roster_pct"]) == (100, 75)


def test_a_small_study_of_zeros_claims_nothing_and_says_what_it_could_miss():
    cells = [cell(arm, h, [0] * 16) for arm in ("base", "within", "cross") for h in ("g", "h", "react")]
    document = report(*cells, held_out="react", run={"name": "n", "arm_differences": {"cross": "two rounds"}})
    answer = document["summary"][0]
    assert answer.startswith("On the held-out harness, react, these data cannot tell cross from within")
    margin = 100 * (1 + stats.t.ppf(0.975, 15)) / 16
    assert f"−{margin:.2f} to +{margin:.2f}" in answer
    assert "does not show them to be equal" in answer
    assert "cross also differs: two rounds" in answer
    assert f"only a difference of about {margin * 2.8 / 1.96:.1f} pp" in " ".join(document["summary"])
    assert (document["harness_ratio"], document["recipe_ratio"]) == (None, None)


@pytest.mark.parametrize(
    ("wins", "contrast", "words"),
    [
        (12, "ba", "b solves more than a"),
        (12, "ab", "a solves less than b"),
        (2, "ba", "cannot tell b from a"),
    ],
)
def test_only_an_interval_clear_of_zero_is_called_a_difference(wins, contrast, words):
    b = cell("b", "h", [1] * wins + [0] * (16 - wins))
    assert words in report(cell("a", "h", [0] * 16), b, contrasts=[tuple(contrast)])["summary"][0]


def test_many_arms_are_each_compared_with_the_first():
    assert column(report(*(cell(arm, "h", [0]) for arm in "abcdefg")), "contrasts", "b") == ["a"] * 6
    document = report(*(cell(arm, "h", [0]) for arm in [*"abcde", "within", "cross"]))
    assert column(document, "contrasts", "b") == ["within", *"aaaaaa"]


def test_a_contrast_can_name_arms_that_hold_a_colon():
    [contrast] = report(cell("qwen3:8b", "h", [1]), cell("a:b", "h", [0]), contrasts=["qwen3:8b:a:b"])[
        "contrasts"
    ]
    assert (contrast["a"], contrast["b"], contrast["delta_pp"]) == ("qwen3:8b", "a:b", 100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": "reakt"}, "Did you mean 'react'"),
        ({"contrasts": [("cros", "within")]}, "Did you mean 'cross'"),
        ({"baseline": "withn"}, "Did you mean 'within'"),
        ({"minimal": "reakt"}, "Did you mean 'react'"),
        ({"contrasts": [("cross", "cross")]}, "with itself"),
        ({"held_out": "react", "training": Training(["react"])}, "not held out"),
    ],
)
def test_a_wrong_name_is_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        report(cell("cross", "react", [1]), cell("within", "react", [1]), **options)


def test_a_table_without_arms_or_with_partial_rewards_is_bad_input():
    with pytest.raises(InputError, match="no 'arm' column"):
        build_report(pl.DataFrame(cell("a", "h", [1])).drop("arm"))
    with pytest.raises(InputError, match=r"reward 0\.5"):
        report(cell("a", "h", [0.5]))


def test_a_ragged_leaderboard_shows_its_gaps_and_agrees_with_scipy(public_data):
    outcomes = read_outcomes(public_data / "leaderboard.csv")
    document = build_report(outcomes)
    assert (len(document["levels"]), len(document["missing_cells"]), document["ragged"]) == (6, 3, True)
    for contrast in document["contrasts"]:
        [harness] = contrast["harnesses"]
        a, b = (outcomes.filter(arm=contrast[arm], harness=harness).sort("task")["reward"] for arm in "ab")
        differences = 100 * (a - b).to_numpy()
        expected = stats.bootstrap((differences,), np.mean, method="percentile", rng=0).confidence_interval
        assert contrast["delta_pp"] == pytest.approx(differences.mean())
        assert (contrast["low_pp"], contrast["high_pp"]) == pytest.approx(expected, abs=0.25)
