"""Appendix I: how well the advantage alone tells which harness made an episode."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mhrl.analysis.intervals import Floats, ratio_interval
from mhrl.analysis.logistic import fit_logits
from mhrl.keys import seed_from

Indices = NDArray[np.intp]
Fit = Callable[[Floats], Floats]
"""From how often each harness was seen at each level of the advantage, to its score at each level."""
Probe = Callable[[Floats], tuple[Indices, Fit]]
"""From the episodes' advantages to their levels, and how to fit those."""

FOLDS = 5
PERMUTATIONS = 50
MIN_TASKS = 2 * FOLDS
QUANTILES = 20


@dataclass(frozen=True)
class Identity:
    excess_pp: float | None = None
    """Out-of-fold accuracy less the accuracy after shuffling the harness labels within each task."""
    low_pp: float | None = None
    high_pp: float | None = None
    slope: float | None = None
    """Of the advantage on its harness's solve rate. None if all harnesses have the same rate."""
    accuracy_pct: float | None = None
    null_pct: float | None = None
    interval: str | None = None
    undefined: str | None = None
    """Why the probe gave no figures."""


def linear(advantage: Floats) -> tuple[Indices, Fit]:
    """Multinomial logistic regression, which matches the paper's figures."""
    values, level = np.unique((advantage - advantage.mean()) / (advantage.std() or 1.0), return_inverse=True)
    return level, partial(fit_logits, values)


def binned(advantage: Floats) -> tuple[Indices, Fit]:
    """The most common harness between two quantiles. A value that is a quantile, such as 0, is a bin too."""
    values = advantage.round(9)
    edges = np.unique(np.quantile(values, np.arange(1, QUANTILES) / QUANTILES, method="lower"))
    return np.searchsorted(edges, values) + np.searchsorted(edges, values, "right"), lambda counts: counts


def harness_identity(episodes: pl.DataFrame, seed: int = 0, probe: Probe = linear) -> Identity:
    """The probe on `task`, `harness`, `reward` and `advantage` of the episodes that are trained on."""
    episodes = episodes.sort("task", "harness", "advantage", "reward")
    task_names = episodes["task"].unique().sort()
    task, harness = _indices(episodes["task"]), _indices(episodes["harness"])
    if not harness.any():
        return Identity(undefined="it needs kept episodes from at least two harnesses")
    advantage = episodes["advantage"].to_numpy()
    slope = _slope(advantage, harness, episodes["reward"].to_numpy())
    fold = np.array([seed_from("fold", name) % FOLDS for name in task_names])[task]
    if len(task_names) < MIN_TASKS or (fold == fold[0]).all():
        return Identity(slope=slope, undefined=f"it needs at least {MIN_TASKS} kept tasks, in several folds")

    level, fit = probe(advantage)
    correct = _guesses(fit, level, harness, fold)[np.arange(len(episodes)), harness]
    # A test fold is shuffled independently of the folds that were fitted, so its shuffle can be averaged
    # exactly: a guess is right as often as its harness occurs in the task.
    in_task = np.zeros((len(task_names), harness.max() + 1))
    np.add.at(in_task, (task, harness), 1 / np.bincount(task)[task])
    rng = np.random.default_rng(seed_from("identity", seed))
    null = np.zeros(len(episodes))
    for _ in range(PERMUTATIONS):
        shuffled = harness[np.argsort(task + rng.random(len(task)))]  # rows are in task order
        null += (_guesses(fit, level, shuffled, fold) * in_task[task]).sum(axis=1) / PERMUTATIONS
    excess = np.bincount(task, correct - null).astype(np.float64).round(10) + 0.0
    interval = ratio_interval(excess, np.bincount(task).astype(np.float64))
    return Identity(
        excess_pp=100 * float(excess.sum() / len(episodes)),
        low_pp=100 * interval.low,
        high_pp=100 * interval.high,
        slope=slope,
        accuracy_pct=100 * float(correct.mean()),
        null_pct=100 * float(null.mean()),
        interval=interval.method,
    )


def _indices(names: pl.Series) -> Indices:
    return np.asarray(names.rank("dense") - 1, np.intp)


def _slope(advantage: Floats, harness: Indices, reward: Floats) -> float | None:
    rate = (np.bincount(harness, reward) / np.bincount(harness))[harness]
    if np.ptp(rate) < 1e-12:
        return None
    centred = rate - rate.mean()
    return round(float(centred @ advantage / (centred @ centred)), 10) + 0.0


def _guesses(fit: Fit, level: Indices, label: Indices, fold: Indices) -> Floats:
    """Episodes × labels: 1 at the label that a probe fitted on the other folds names.

    Tied labels share the point. Under `within` with equal attempts all tie, and rounding would choose.
    """
    counts = np.zeros((FOLDS, label.max() + 1, level.max() + 1))
    np.add.at(counts, (fold, label, level), 1)
    logits = np.stack([fit(others) for others in counts.sum(axis=0) - counts])
    best = logits >= logits.max(axis=1, keepdims=True) - 1e-7
    return np.asarray((best / best.sum(axis=1, keepdims=True))[fold, :, level])
