import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from mhrl.analysis.allocation import Forecast, Prior, apportion, interaction, tally

VARIANCES = st.lists(st.sampled_from([0.0, 1e-12, 0.01]) | st.floats(1e-6, 0.25), min_size=1, max_size=40)


def outcomes(rng, rates, attempts):
    """`rates` is arms × harnesses × tasks."""
    arm, harness, task, _ = np.indices((*rates.shape, attempts)).reshape(4, -1)
    reward = rng.random(len(task)) < rates[arm, harness, task]
    table = pl.DataFrame({"arm": arm, "harness": harness, "task": task}).cast(pl.String)
    return table.with_columns(reward=reward.astype(float))


@settings(derandomize=True)
@given(VARIANCES, st.integers(0, 50_000))
def test_attempts_are_positive_sum_to_the_total_and_grow_with_it(variances, spare):
    variances, total = np.array(variances), len(variances) + spare
    attempts = apportion(variances, total)
    assert attempts.sum() == total
    assert attempts.min() >= 1
    assert (apportion(variances, total + 1) >= attempts).all()


@settings(derandomize=True)
@given(VARIANCES.map(lambda values: values[:4]), st.integers(0, 6))
def test_no_other_split_of_the_total_has_less_variance(variances, spare):
    variances, total = np.array(variances), len(variances) + spare
    splits = [k for k in itertools.product(range(1, spare + 2), repeat=len(variances)) if sum(k) == total]
    least = (variances / splits).sum(axis=1).min()
    assert (variances / apportion(variances, total)).sum() == pytest.approx(least, rel=1e-9)


def test_ties_go_to_the_earlier_task_and_a_short_budget_is_refused():
    assert apportion(np.full(3, 0.1), 8).tolist() == [3, 3, 2]
    with pytest.raises(ValueError, match="cannot share"):
        apportion(np.ones(3), 2)


def test_the_prior_finds_the_distribution_of_rates_from_unequal_counts():
    rng = np.random.default_rng(0)
    tried = rng.integers(0, 30, 20_000)
    prior = Prior.fit(rng.binomial(tried, rng.beta(0.3, 2, len(tried))), tried)
    assert (prior.a, prior.b) == pytest.approx((0.3, 2), rel=0.05)


@pytest.mark.parametrize(("solved", "tried"), [(0, 0), (0, 24), (5, 9)])
def test_a_tasks_variance_is_its_posterior_mean(solved, tried):
    expected = stats.beta(1.5 + solved, 2 + tried - solved).expect(lambda p: p * (1 - p))
    assert Prior(1.5, 2).variances(np.array([solved]), np.array([tried])) == pytest.approx([expected])


def test_an_ungraded_episode_counts_for_nothing():
    table = pl.DataFrame({"task": ["b", "b", "b", "c", "other"], "reward": [1.0, 0.0, None, None, 1.0]})
    assert np.array(tally(table, ["a", "b", "c"])).tolist() == [[0, 1, 0], [0, 2, 0]]


@pytest.mark.parametrize("harnesses", [1, 3])
@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_interaction_leaves_out_sampling_noise_and_an_arms_lead(harnesses, spread):
    rng = np.random.default_rng(0)
    rates = np.array([[0.35], [0.45], [0.65]]) + spread * rng.choice([-1, 1], (3, 4000))
    table = outcomes(rng, rates[:, None].repeat(harnesses, axis=1), 3)
    assert interaction(table) == pytest.approx(spread**2, abs=0.004)
    assert interaction(table.rename({"arm": "seed"})) == interaction(table)
    assert interaction(table.drop("arm")) is None
    assert interaction(table.unique(["arm", "harness", "task"])) is None


@pytest.mark.parametrize(("harnesses", "noise"), [(1, 0.0), (1, 0.5), (3, 0.5)])
def test_the_forecast_is_the_spread_of_the_estimate(harnesses, noise):
    """With `noise`, an arm keeps a random share of each task's rate."""
    rng, tasks = np.random.default_rng(0), 4000
    base = rng.beta(0.2, 0.6, tasks)
    earlier = base * rng.uniform(1 - noise, 1, (6, tasks))
    table = outcomes(rng, earlier[:, None].repeat(harnesses, axis=1), 4)
    forecast = Forecast.of(table, list(map(str, range(tasks))))
    a, b = base * rng.uniform(1 - noise, 1, (2, 100, tasks))
    for k in (np.full(tasks, 4), apportion(forecast.variances, 4 * tasks)):
        differences = (rng.binomial(harnesses * k, a) - rng.binomial(harnesses * k, b)) / (harnesses * k)
        assert forecast.mde(k) == pytest.approx(2.80 * differences.std() / np.sqrt(tasks), rel=0.06)


def test_at_the_papers_rates_a_mean_of_four_beats_eight_each_with_no_bias():
    rng, tried = np.random.default_rng(0), np.full(500, 24)
    allocated, uniform, errors = [], [], []
    for _ in range(60):
        rates = rng.beta(0.055, 1.22, 500)
        solved = rng.binomial(tried, rates)
        k = apportion(Prior.fit(solved, tried).variances(solved, tried), 4 * 500)
        allocated += list((rng.binomial(k, rates, (50, 500)) / k - rates).mean(axis=1))
        uniform += list((rng.binomial(8, rates, (50, 500)) / 8 - rates).mean(axis=1))
        errors.append(np.mean(allocated[-50:]))
    assert np.std(allocated) < np.std(uniform)
    assert abs(np.mean(errors)) < 3 * stats.sem(errors)
