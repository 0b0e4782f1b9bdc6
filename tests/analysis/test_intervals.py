import itertools
from dataclasses import astuple

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from mhrl.analysis.intervals import BOOTSTRAP_FROM, expected_mde, paired_interval, ratio_interval


def test_the_bootstrap_agrees_with_scipy():
    rng = np.random.default_rng(1)
    differences = (rng.binomial(4, 0.3, 300) - rng.binomial(4, 0.25, 300)) / 4
    expected = stats.bootstrap((differences,), np.mean, method="percentile", rng=2).confidence_interval
    interval = paired_interval(differences, 4)
    assert interval.method == "bootstrap"
    assert (interval.low, interval.high) == pytest.approx(expected, abs=0.002)
    assert interval.mde == pytest.approx(2.80 * stats.sem(differences), rel=0.05)


@pytest.mark.parametrize(("tasks", "tolerance"), [(200, 0.004), (29, 0.02)])
def test_a_ratio_interval_resamples_whole_tasks(tasks, tolerance):
    rng = np.random.default_rng(1)
    sizes = rng.integers(1, 30, tasks).astype(float)
    totals = sizes * rng.normal(0.2, 0.3, tasks)
    expected = stats.bootstrap(
        (totals, sizes), lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, method="percentile", rng=2
    ).confidence_interval
    interval = ratio_interval(totals, sizes)
    assert (interval.low, interval.high) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("alpha", [0.05, 0.0005])
def test_the_bootstrap_is_exact_in_the_far_tails(alpha):
    interval = paired_interval(np.repeat([0, 1 / 3], [420, 80]), 3, alpha)
    expected = stats.binom(500, 80 / 500).ppf([alpha / 2, 1 - alpha / 2]) / 3 / 500
    assert (interval.low, interval.high) == pytest.approx(expected)


def test_the_bootstrap_agrees_with_scipy_on_values_with_no_common_step():
    differences = np.append(np.random.default_rng(1).exponential(0.02, 70), [1.0, *np.zeros(200)])
    expected = stats.bootstrap((differences,), np.mean, n_resamples=50_000, method="percentile", rng=2)
    interval = paired_interval(differences, 8)
    gap = np.subtract((interval.low, interval.high), expected.confidence_interval)
    assert abs(gap).max() < 0.1 * expected.standard_error


def test_the_intervals_on_the_leaderboard_agree_with_scipy(public_data):
    cells = pl.read_csv(public_data / "leaderboard.csv").sort("task").partition_by("arm", "harness")
    for a, b in itertools.islice(itertools.combinations(cells, 2), 0, None, 3):
        differences = (a["reward"] - b["reward"]).to_numpy().astype(float)
        expected = stats.bootstrap((differences,), np.mean, method="percentile", rng=0).confidence_interval
        interval = paired_interval(differences, 1)
        assert (interval.low, interval.high) == pytest.approx(expected, abs=1.01 / len(differences))


@pytest.mark.parametrize("tasks", [20, 500])
def test_where_no_task_differs_the_bounds_follow_the_rule_of_three(tasks):
    interval = paired_interval(np.zeros(tasks), 1)
    assert (interval.low, interval.high) == pytest.approx((-3 / tasks, 3 / tasks), rel=0.04)
    assert interval.method == "adjusted_t"
    assert interval.mde == pytest.approx(expected_mde(tasks, 0, 0, 1))


@pytest.mark.parametrize("losses", [0, 20])
def test_the_width_hardly_moves_where_the_bootstrap_takes_over(losses):
    before, after = (
        paired_interval(np.repeat([-1.0, 1.0, 0.0], [losses, differing - losses, 500 - differing]), 1)
        for differing in (BOOTSTRAP_FROM - 1, BOOTSTRAP_FROM)
    )
    assert (before.method, after.method) == ("adjusted_t", "bootstrap")
    assert before.mde == pytest.approx(after.mde, rel=0.05)


@pytest.mark.parametrize(
    ("tasks", "rate", "attempts", "kept_share", "widest"),
    [
        (20, 0.02, 1, 1.0, 2.5),
        (20, 0.02, 8, 0.0, 2.0),
        (50, 0.02, 8, 0.5, 1.8),
        (20, 0.5, 1, 0.5, 1.3),
        (50, 0.5, 4, 1.0, 1.1),
        (100, 0.2, 2, 0.5, 1.1),
        (200, 0.06, 8, 0.0, 1.1),
        (500, 0.02, 4, 0.5, 1.15),
        (500, 0.2, 2, 0.5, 1.02),
    ],
)
def test_the_interval_covers_the_truth_and_is_not_much_wider_than_it_must_be(
    tasks, rate, attempts, kept_share, widest
):
    rng = np.random.default_rng(0)
    solvable = rng.beta(1.3 * rate, 1.3 * (1 - rate), (3000, tasks))
    studies = (rng.binomial(attempts, solvable) - rng.binomial(attempts, kept_share * solvable)) / attempts
    low, high = np.array([astuple(paired_interval(study, attempts))[:2] for study in studies]).T
    truth = rate * (1 - kept_share)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.93
    assert np.mean(high - low) <= widest * 3.92 * studies.std() / np.sqrt(tasks)


@settings(derandomize=True)
@given(st.lists(st.integers(0, 25), min_size=7, max_size=7).filter(any))
def test_an_interval_holds_its_estimate_mirrors_and_widens_with_confidence(counts):
    differences = np.repeat(np.arange(-3, 4) / 3, counts)
    interval, strict = paired_interval(differences, 3), paired_interval(differences, 3, 0.001)
    assert -1 <= strict.low <= interval.low <= differences.mean() <= interval.high <= strict.high <= 1
    assert interval.low < interval.high
    assert paired_interval(differences[::-1], 3) == interval
    mirrored = paired_interval(-differences, 3)
    assert (-mirrored.high, -mirrored.low) == pytest.approx((interval.low, interval.high))
