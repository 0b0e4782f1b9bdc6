"""95% intervals with the task as the unit, since the attempts at one task are not independent."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

Floats = NDArray[np.float64]

ALPHA = 0.05
DRAWS = 10_000
DRAWS_AT_ONCE = 500
BOOTSTRAP_FROM = 60
"""With fewer informative tasks than this, a percentile bootstrap is too narrow."""
_DENOMINATOR = 2**6 * 3**3 * 5**2 * 7
"""A multiple of the usual products of attempts, seeds and harnesses."""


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
    usually 0, it takes that for certainty, so there each bound allows for a difference that was not seen.
    """
    values, counts = np.unique(differences.round(12), return_counts=True)
    tasks = len(differences)
    mean, differing = float(counts @ values / tasks), tasks - int(counts.max())
    if differing >= BOOTSTRAP_FROM:
        return _exact_bootstrap(values, counts / tasks, tasks, alpha)
    median = values[counts.cumsum().searchsorted([(tasks - 1) // 2, tasks // 2], side="right")].mean()
    variance = float(counts @ (values - mean) ** 2) / max(tasks - 1, 1)
    down, up = (
        _margin(tasks, variance, differing, int(counts[against].sum()), attempts, alpha)
        for against in (values > median, values < median)
    )
    return Interval(max(mean - down, -1.0), min(mean + up, 1.0), "adjusted_t")


def expected_mde(tasks: int, variance: float, differing: float, attempts: float) -> float:
    """The MDE of a typical `paired_interval` between equal arms, where a difference has this variance."""
    if differing >= BOOTSTRAP_FROM:
        margin = float(ndtri(1 - ALPHA / 2) * np.sqrt(variance / tasks))
    else:
        margin = min(1.0, _margin(tasks, variance, differing, differing / 2, attempts, ALPHA))
    return Interval(-margin, margin, "t").mde


def _margin(
    tasks: int, variance: float, differing: float, against: float, attempts: float, alpha: float
) -> float:
    """A t margin with one pseudo-difference on its side, which adds to the sum and to the sum of squares.

    With one attempt and no differing task it is 1, and the bound is about 3 / tasks: the rule of three. More
    attempts shrink it slowly, as they say nothing of tasks that were not drawn. Tasks that fall `against`
    this side show that the spread is real, and not one tail of a rare effect. The constants were chosen on
    the grid of benchmarks/intervals.py, which also tries cells between its points.
    """
    pseudo = 1 / np.cbrt(attempts) / (1 + against / 2 + differing / BOOTSTRAP_FROM)
    t = stdtrit(max(tasks - 1, 1), 1 - alpha / 2)
    return float(pseudo + t * np.sqrt(tasks * variance + pseudo**2)) / tasks


def _exact_bootstrap(values: Floats, shares: Floats, tasks: int, alpha: float) -> Interval:
    """The percentile bootstrap of a mean over all possible draws: a resample's sum is a convolution power.

    That is far quicker than 10,000 draws, and has no noise in the far tails that Bonferroni needs.
    Values with no coarse common step are shared between the two nearest points of a fine grid.
    """
    mean = shares @ values
    deviation = np.sqrt(shares @ (values - mean) ** 2)
    step = max(np.gcd.reduce(np.rint(values * _DENOMINATOR).astype(np.int64)) / _DENOMINATOR, deviation / 8)
    size = 1 << int(16 * deviation * np.sqrt(tasks) / step).bit_length()
    below, part = np.divmod(values / step, 1)
    points = np.concatenate([below, below + 1]).astype(np.int64) % size
    one_task = np.bincount(points, np.concatenate([shares * (1 - part), shares * part]), size)
    first = round(tasks * mean / step) - size // 2
    sums = np.roll(np.fft.irfft(np.fft.rfft(one_task) ** tasks), -first).cumsum()
    low, high = ((first + sums.searchsorted([alpha / 2, 1 - alpha / 2])) * step / tasks).round(10) + 0.0
    return Interval(float(low), float(high), "bootstrap")


def ratio_interval(totals: Floats, sizes: Floats) -> Interval:
    """An interval for Σ totals / Σ sizes, from one total and one size per task."""
    if len(totals) >= BOOTSTRAP_FROM:
        return bootstrap_interval(totals, sizes)
    ratio = totals.sum() / sizes.sum()
    return t_interval(ratio + (totals - ratio * sizes) / sizes.mean())


def t_interval(values: Floats) -> Interval:
    margin = stdtrit(len(values) - 1, 1 - ALPHA / 2) * values.std(ddof=1) / np.sqrt(len(values))
    return Interval(float(values.mean() - margin), float(values.mean() + margin), "t")


def bootstrap_interval(totals: Floats, sizes: Floats) -> Interval:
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
        np.sort(sign * np.quantile(sums[:, 0] / sums[:, 1], [ALPHA / 2, 1 - ALPHA / 2])).round(10) + 0.0
    )
    return Interval(float(low), float(high), "bootstrap")
