"""Expected values are worked out by hand, or by naive loops."""

import itertools
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reports import cell, column, report
from scipy import stats

from mhrl.errors import InputError
from mhrl.report.build import Training


def attempts(arm, tasks, seed=None, harness="h"):
    return cell(arm, harness, tasks, seed=seed)


def test_gains_are_measured_from_the_warm_start_on_both_profiles():
    solved = {"base": (0, 0, 0), "SFT": (1, 1, 2), "rl": (4, 2, 1)}
    cells = [
        cell(arm, h, [1] * n + [0] * (4 - n))
        for arm, ns in solved.items()
        for h, n in zip("ghz", ns, strict=True)
    ]
    document = report(*cells, held_out="z")
    gains = {(gain["a"], gain["profile"]): gain for gain in document["gains"]}
    assert (gains["rl", "source"]["delta_pp"], gains["rl", "held_out"]["delta_pp"]) == (50, -25)
    assert [each["delta_pp"] for each in gains["rl", "source"]["by_harness"]] == [75, 25]
    assert document["disclosures"]["Held-out deltas"][1].startswith("rl − SFT: −25.00 pp [")
    assert column(report(*cells, baseline="rl"), "gains", "b") == ["rl", "rl"]


def test_the_bonferroni_interval_over_five_comparisons_is_scipys_99_percent_interval():
    rewards = np.random.default_rng(0).integers(0, 2, (6, 400, 2))
    document = report(*(cell(f"arm{n}", "h", rows.tolist()) for n, rows in enumerate(rewards)))
    differences = 100 * (rewards[1] - rewards[0]).mean(axis=1)
    expected = stats.bootstrap((differences,), np.mean, method="percentile", confidence_level=0.99, rng=0)
    corrected = document["gains"][0]["bonferroni"]
    assert (corrected["comparisons"], document["contrasts"][0]["bonferroni"]["comparisons"]) == (5, 15)
    assert (corrected["low_pp"], corrected["high_pp"]) == pytest.approx(expected.confidence_interval, abs=0.4)


def test_a_difference_that_does_not_survive_correction_or_missing_episodes_says_so():
    b = cell("b", "h", [1] * 7 + [0] * 193 + [None] * 10)
    document = report(cell("a", "h", [0] * 210), b, *(cell(arm, "h", [0] * 210) for arm in "cdef"))
    assert "b solves more than a" in document["summary"][0]
    assert "Corrected for 15 comparisons, the interval holds zero" in document["summary"][0]
    assert "ungraded" not in document["summary"][0]
    document = report(cell("a", "h", [0] * 200 + [None] * 10), cell("b", "h", [1] * 9 + [0] * 201))
    assert "The ungraded episodes could be enough to undo" in document["summary"][0]


def test_declared_contrasts_lead_stay_and_are_corrected_among_themselves():
    cells = [cell(arm, "h", [0, 1]) for arm in ("base", "within", "cross")]
    training = Training(declared=[("within", "base"), ("gone", "base")])
    document = report(*cells, training=training, contrasts=["cross:within"])
    assert [(c["a"], c["exploratory"], c["bonferroni"]["comparisons"]) for c in document["contrasts"]] == [
        ("within", False, 1),
        ("cross", True, 2),
    ]
    assert "cannot tell within from base" in document["summary"][0]
    assert any(note.startswith("gone − base was declared") for note in document["notes"])
    assert column(
        report(*cells, training=training, contrasts=["base:within"]), "contrasts", "exploratory"
    ) == [False]


def test_ungraded_episodes_bound_a_contrast():
    a = cell("a", "h", [[1, None], *[[0, 0]] * 19])
    b = cell("b", "h", [[0, 0], [None, None], *[[0, 0]] * 18])
    [contrast] = report(a, b, contrasts=["a:b"])["contrasts"]
    assert contrast["delta_pp"] == pytest.approx(100 / 19)
    assert contrast["ungraded"] == {"zero_pp": 2.5, "one_pp": 0, "least_pp": -2.5, "most_pp": 5}


def test_seeds_are_compared_at_equal_attempts_and_with_an_arm_that_has_one_checkpoint():
    document = report(
        attempts("sft", [[0], [0], [0], [1]]),
        attempts("within", [[0, 1], [0, 1], [0, 1], [0, 1]], seed=1),
        attempts("within", [[1], [1], [1], [0]], seed=2),
        attempts("cross", [[1, 1], [0, 0], [0, 0], [0, 0]], seed=1),
        attempts("cross", [[1], [0], [1], [0]], seed=2),
        contrasts=["cross:within", "cross:sft"],
    )
    both, one = column(document, "contrasts", "seeds")
    assert both["deltas"] == [{"seed": 1, "delta_pp": 25}, {"seed": 2, "delta_pp": -25}]
    assert (both["a_range_pp"], both["b_range_pp"], one["b_range_pp"]) == (25, 75, None)
    assert [both["pooled"][key] for key in ("delta_pp", "favouring_a", "favouring_b", "tied")] == [0, 1, 1, 2]
    assert [each["delta_pp"] for each in one["deltas"]] == [0, 25]
    assert "sign changes between training seeds, from −25.00 to +25.00" in document["summary"][0]


def test_levels_at_each_k_follow_attempt_numbers_and_need_a_budget_that_reaches_k():
    backwards = [row | {"attempt": 3 - n % 4} for n, row in enumerate(cell("a", "h", [[0, 0, 0, 1]] * 4))]
    one_has_more = cell("b", "h", [[1, 0], [0, 0], [0, 0], [0, 1, 1, 1]])
    levels = report(backwards, one_has_more)["attempt_levels"]
    assert {(level["arm"], level["k"]): level["rate_pct"] for level in levels} == {
        ("a", 1): 100,
        ("a", 2): 50,
        ("a", 4): 25,
        ("b", 1): 25,
        ("b", 2): 25,
    }


graded = st.lists(
    st.lists(st.sampled_from([0, 1, 0, 1, None]), min_size=4, max_size=4), min_size=5, max_size=5
)


@given(graded, graded, graded)
def test_strict_pairs_equal_the_papers_selection_done_naively(a, b, c):
    a, b, c = (tasks + [[0] * 4] * 100 for tasks in (a, b, c))  # These keep each cell above the gate.
    kept = [t for t in range(len(a)) if None not in a[t] + b[t] and c[t].count(None) <= 1]
    others = attempts("c", c), attempts("fewer", [[0, 0]] * 9), attempts("a", [[1, 1]] * len(a), seed=2)
    document = report(attempts("a", a, seed=1), attempts("b", b), *others, contrasts=["a:b"])
    strict = document["contrasts"][0]["strict_pairs"]
    assert (strict["k"], strict["half"]["tasks"], strict["whole"]["tasks"]) == (4, len(kept), len(kept))
    for part, k in (("half", 2), ("whole", 4)):
        expected = 100 * fmean(fmean(a[t][:k]) - fmean(b[t][:k]) for t in kept)
        assert strict[part]["delta_pp"] == pytest.approx(expected, abs=1e-6)


def test_each_harness_is_measured_against_the_same_models_minimal_one():
    works = {"ending": "finished", "has_patch": True}
    document = report(
        *(cell("m", "react", [[1, 1], [0, 0]], **works), cell("m", "aider", [0, 1, 1], **works)),
        cell("n", "react", [[1, 0], [0, 0]], **works),
        cell("n", "aider", [0, 0], ending="harness_error", has_patch=False),
    )
    figures = [
        [gain[key] for key in ("arm", "a_pct", "b_pct", "delta_pp", "tasks")]
        for gain in document["harness_gains"]
    ]
    assert figures == [["m", 50, 50, 0, 2], ["n", None, None, None, 0]]
    assert (
        report(cell("m", "g", [1]), cell("m", "h", [0]), minimal="g")["harness_gains"][0]["delta_pp"] == -100
    )


@given(st.lists(st.lists(st.sampled_from([0, 1]), min_size=1, max_size=5), min_size=1, max_size=6))
def test_the_flip_rate_is_the_share_of_pairs_of_attempts_that_differ(tasks):
    other_seed = attempts("a", [[1]] * len(tasks), seed=2)
    [level] = report(attempts("a", tasks, seed=1), other_seed)["levels"]
    flips = [fmean(x != y for x, y in itertools.combinations(task, 2)) for task in tasks if len(task) > 1]
    assert level["flip_pct"] == (pytest.approx(100 * fmean(flips)) if flips else None)


@pytest.mark.parametrize(("optimistic", "within"), [(1, True), (2, False)])
def test_inline_rewards_are_held_to_one_percent(optimistic, within):
    inline = [1] * optimistic + [0] * (200 - optimistic) + [None]
    rows = cell("a", "h", [0] * 199 + [1, 1], retries=1)
    document = report([row | {"inline_reward": value} for row, value in zip(rows, inline, strict=True)])
    assert document["inline_reward"] == {
        "episodes": 200,
        "optimistic": optimistic,
        "pessimistic": 1,
        "disagreement_pct": (optimistic + 1) / 2,
        "within_tolerance": within,
    }
    assert any("over the tolerance" in sentence for sentence in document["summary"]) is not within
    assert document["levels"][0]["retries"] == 201


def test_seeds_are_compared_where_all_of_them_ran_whatever_other_arms_did():
    pair = [attempts(arm, [[0, int(arm == "a")]] * 2, seed) for arm in "ab" for seed in (1, 2)]
    only_one_seed = [attempts(arm, [[1, 1]] * 2, 1, "g") for arm in "ab"]
    other = [attempts("z", [[0]] * 2, seed) for seed in (1, 2)]
    seeds = report(*pair, *only_one_seed, *other, contrasts=["a:b"])["contrasts"][0]["seeds"]
    assert (seeds["pooled"]["delta_pp"], seeds["a_range_pp"], seeds["evened"]) == (50, 0, False)


def test_one_seed_never_stands_against_another_and_uneven_seeds_are_told():
    budgets = {("a", 1): 4, ("a", 2): 2, ("b", 1): 2, ("b", 2): 4}
    document = report(*(attempts(arm, [[seed - 1] * k] * 9, seed) for (arm, seed), k in budgets.items()))
    strict = document["contrasts"][0]["strict_pairs"]
    assert (strict["k"], strict["seeds"], strict["whole"]["delta_pp"]) == (2, [1, 2], 0)
    assert "seeds of one arm lie 100.00 pp apart" in document["summary"][0]
    assert "With equal attempts the difference is 0.00 pp" in document["summary"][0]


def test_the_answer_says_so_if_its_own_question_cannot_be_measured():
    works = [cell(arm, "h", [0, 1], ending="finished") for arm in ("sft", "within")]
    document = report(*works, cell("cross", "h", [0, 0], ending="harness_error"))
    assert document["summary"][0].startswith("Under h, cross cannot be compared with within")


def test_a_harness_that_is_neither_in_the_corpus_nor_held_out_is_named():
    cells = [cell(arm, harness, [0, 1]) for arm in "ab" for harness in "gh"]
    assert "No contrast or ratio uses h" in " ".join(report(*cells, training=Training(["g"]))["summary"])
    with pytest.raises(InputError, match="have none of them"):
        report(*cells, training=Training(["other"]))
