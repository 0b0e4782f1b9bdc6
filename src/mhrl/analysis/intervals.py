"""95% intervals with the task as the unit, since the attempts at one task are not independent."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Floats = NDArray[np.float64]

ALPHA = 0.05
DRAWS = 10_000
DRAWS_AT_ONCE = 500
BOOTSTRAP_FROM = 30
"""With fewer informative tasks than this, a percentile bootstrap is too narrow."""


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    method: Literal["bootstrap", "t", "adjusted_t"]

    @property
    def mde(self) -> float:
        """The smallest true difference that would be detected 80% of the time (normal approximation)."""
        return 2.80 * (self.high - self.low) / 3.92


def paired_interval(differences: Floats, attempts: float, alpha: float = ALPHA) -> Interval:
    """An interval for the mean of per-task differences in solve rate, each from `attempts` per arm.

    The bootstrap only ever sees the values that occurred. Where nearly all tasks share one difference,
    usually 0, it takes that for certainty, so there a t interval gets two pseudo-differences of ±1/attempts.
    """
    differences = differences.round(12)
    _, counts = np.unique(differences, return_counts=True)
    if len(differences) - counts.max() >= BOOTSTRAP_FROM:
        return bootstrap_interval(differences, np.ones(len(differences)), alpha)
    padded = t_interval(np.append(differences, [1 / attempts, -1 / attempts]), alpha)
    return Interval(max(padded.low, -1.0), min(padded.high, 1.0), "adjusted_t")


def ratio_interval(totals: Floats, sizes: Floats) -> Interval:
    """An interval for Σ totals / Σ sizes, from one total and one size per task."""
    if len(totals) >= BOOTSTRAP_FROM:
        return bootstrap_interval(totals, sizes)
    ratio = totals.sum() / sizes.sum()
    return t_interval(ratio + (totals - ratio * sizes) / sizes.mean())


def t_interval(values: Floats, alpha: float = ALPHA) -> Interval:
    margin = stdtrit(len(values) - 1, 1 - alpha / 2) * values.std(ddof=1) / np.sqrt(len(values))
    return Interval(float(values.mean() - margin), float(values.mean() + margin), "t")


def bootstrap_interval(totals: Floats, sizes: Floats, alpha: float = ALPHA) -> Interval:
    """The seeded percentile bootstrap of Σ totals / Σ sizes over tasks.

    Resampling tasks is the same as drawing how often each distinct task value recurs. Most tasks tie, so that
    is far less work, and the order of the tasks cannot matter.
    """
    sign = -1.0 if totals.sum() < 0 else 1.0  # so that b − a mirrors a − b, draw for draw
    distinct, counts = np.unique(np.column_stack([sign * totals, sizes]), axis=0, return_counts=True)
    rng = np.random.default_rng(0)
    sums = np.concatenate(
        [
            rng.multinomial(len(totals), counts / len(totals), size=DRAWS_AT_ONCE) @ distinct
            for _ in range(DRAWS // DRAWS_AT_ONCE)
        ]
    )
    # Thirds and sixths do not cancel exactly, and a bound of 1e-13 must not pass for "above zero".
    low, high = (
        np.sort(sign * np.quantile(sums[:, 0] / sums[:, 1], [alpha / 2, 1 - alpha / 2])).round(10) + 0.0
    )
    return Interval(float(low), float(high), "bootstrap")
