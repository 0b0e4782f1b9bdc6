from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats

from mhrl.analysis.identity import binned, harness_identity
from mhrl.credit.assign import assign, mark_kept
from mhrl.credit.rules import load_rule

TRAINING_RATES = {"aider": 0.069, "swe-agent": 0.098, "qwen-code": 0.209, "openhands": 0.270}


def corpus(rule, tasks=183):
    rng = np.random.default_rng(0)
    table = pl.DataFrame(
        {"task": f"t{task}", "harness": harness, "reward": float(rng.random() < rate * ease)}
        for task, ease in enumerate(rng.gamma(2, 0.5, tasks))
        for harness, rate in TRAINING_RATES.items()
        for _ in range(8)
    )
    advantages = pl.Series(assign(table, load_rule(rule, Path())).advantages)
    return mark_kept(table).with_columns(advantage=advantages).filter("kept")


def test_cross_carries_the_harness_and_within_does_not():
    within, cross = harness_identity(corpus("within")), harness_identity(corpus("cross"))
    assert (within.low_pp, within.excess_pp, within.high_pp, within.slope) == (0, 0, 0, 0)
    assert 2 < cross.low_pp < cross.excess_pp < cross.high_pp < 8
    assert cross.null_pct == pytest.approx(25)


def test_the_slope_is_the_regression_on_the_harness_solve_rate():
    episodes = corpus("cross", 30).with_columns(rate=pl.col("reward").mean().over("harness"))
    expected = stats.linregress(episodes["rate"], episodes["advantage"]).slope
    assert harness_identity(episodes).slope == pytest.approx(expected)


def test_an_advantage_that_names_the_harness_is_always_recognised():
    episodes = corpus("cross", 40).with_columns(advantage=pl.col("harness").rank("dense") * 1e-4)
    identity = harness_identity(episodes)
    assert identity.accuracy_pct == 100
    assert identity.excess_pp == pytest.approx(75)


def test_an_advantage_that_only_tells_tasks_apart_shows_no_excess():
    first = pl.col("task").rank("dense") % 2 == 0
    episodes = corpus("cross", 40).with_columns(
        harness=pl.when(first).then(pl.lit("g")).otherwise(pl.lit("h")), advantage=first.cast(pl.Float64)
    )
    identity = harness_identity(episodes)
    assert (identity.accuracy_pct, identity.excess_pp) == pytest.approx((100, 0))


def test_the_probe_ignores_row_order():
    episodes = corpus("residualized", 20)
    assert harness_identity(episodes) == harness_identity(episodes.reverse())


def test_one_harness_or_too_few_tasks_give_no_figures():
    alone = harness_identity(corpus("cross", 30).filter(harness="aider"))
    few = harness_identity(corpus("cross", 9))
    assert (alone.excess_pp, alone.slope, few.excess_pp, few.low_pp) == (None,) * 4
    assert "two harnesses" in alone.undefined
    assert "10 kept tasks" in few.undefined


def test_the_binned_probe_reads_what_the_linear_one_cannot():
    # Both harnesses have a mean advantage of 0, and only one ever has zeros.
    rows = [
        (f"t{n}", h, 0.0, value)
        for n in range(40)
        for h, size in (("g", 0), ("h", 1))
        for value in (size, -size)
    ]
    table = pl.DataFrame(rows, ["task", "harness", "reward", "advantage"], orient="row")
    assert harness_identity(table).excess_pp == pytest.approx(0, abs=1)
    probe = harness_identity(table, probe=binned)
    assert (probe.accuracy_pct, probe.null_pct) == pytest.approx((100, 50))
