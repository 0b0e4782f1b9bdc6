from statistics import fmean

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import jensenshannon

from mhrl.analysis.actions import ACTIONS, Mix, action_mixes, shifts

turns = st.lists(st.lists(st.sampled_from(ACTIONS), min_size=1, max_size=3), min_size=1, max_size=4)


@given(st.lists(st.lists(turns, min_size=1, max_size=3), min_size=1, max_size=4))
def test_shares_weigh_turns_within_episodes_and_episodes_within_tasks(tasks):
    rows = [
        (f"t{n}", 0, " ".join(map("+".join, episode))) for n, task in enumerate(tasks) for episode in task
    ]
    rows += [("t0", None, "plan"), ("t0", 1, ""), ("t0", 1, None)]
    table = pl.DataFrame(rows, ["task", "reward", "action_labels"], orient="row")
    mix = action_mixes(table.with_columns(arm=pl.lit("a"), harness=pl.lit("h")))["a", "h"]
    for shares, counts in (
        (mix.primary_ta, lambda action, turn: action == min(turn, key=ACTIONS.index)),
        (mix.multi_ta, lambda action, turn: action in turn),
    ):
        expected = [
            [fmean(fmean(counts(a, turn) for turn in e) for e in task) for a in ACTIONS] for task in tasks
        ]
        assert shares == pytest.approx(np.array(expected))


def mix(rng, tasks, habit):
    shares = rng.dirichlet(habit, len(tasks))
    return Mix(np.array(tasks), shares, shares, len(tasks), len(tasks))


def test_divergences_and_share_differences_agree_with_scipy_on_the_shared_tasks():
    rng = np.random.default_rng(0)
    a, b = mix(rng, range(300), np.arange(1, 11) / 4), mix(rng, range(100, 350), np.ones(10))
    shift, apart, _ = shifts([(a, b), (a, mix(rng, [999], np.ones(10))), (b, b)])
    x, y = a.primary_ta[100:], b.primary_ta[:200]

    def interval(statistic):
        drawn = stats.bootstrap((np.arange(200),), statistic, method="percentile", n_resamples=4000, rng=1)
        return drawn.confidence_interval

    def bits(rows):
        return jensenshannon(x[rows].mean(0), y[rows].mean(0), base=2) ** 2

    assert (apart, shift.tasks) == (None, 200)
    assert shift.jsd_bits == pytest.approx(bits(np.arange(200)))
    assert (shift.low_bits, shift.high_bits) == pytest.approx(interval(bits), rel=0.03)
    edit = shift.differences["edit"]
    assert edit["delta_pp"] == pytest.approx(100 * (x - y)[:, 1].mean())
    expected = interval(lambda rows: 100 * (x - y)[rows, 1].mean())
    assert (edit["low_pp"], edit["high_pp"]) == pytest.approx(expected, abs=0.12)


def test_a_few_tasks_give_no_bootstrap_and_no_certainty():
    a, b = (Mix(np.arange(4), *[np.eye(10)[labels]] * 2, 4, 4) for labels in ([0, 0, 0, 0], [1, 1, 1, 0]))
    [shift] = shifts([(a, b)])
    assert shift.low_bits is None
    assert shift.differences["submit"]["low_pp"] < 0 < shift.differences["submit"]["delta_pp"] == 75
    assert shift.differences["plan"] == {"delta_pp": 0, "low_pp": None, "high_pp": None}
