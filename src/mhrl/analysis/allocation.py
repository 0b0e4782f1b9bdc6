"""How many attempts each task gets, from earlier outcomes that are no part of the estimate.

An attempt at a task with solve rate p has variance p(1 − p), so tasks that always fail or always pass need
few. A task's mean is unbiased at any number of attempts that was fixed beforehand, and so is their mean.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import betaincinv, betaln, i0e

from mhrl.analysis.intervals import Floats, expected_mde

Counts = NDArray[np.int64]

_PULL = 0.05
"""Of the prior's log-parameters towards 0. It decides only where the outcomes cannot, as when all are 0."""


@dataclass(frozen=True)
class Prior:
    """The beta distribution of solve rates over tasks."""

    a: float
    b: float

    @classmethod
    def fit(cls, solved: Counts, tried: Counts) -> Self:
        (wins, losses), tasks = np.unique([solved, tried - solved], axis=1, return_counts=True)

        def cost(logs: Floats) -> float:
            a, b = np.exp(logs)
            return float(_PULL * logs @ logs - tasks @ (betaln(a + wins, b + losses) - betaln(a, b)))

        a, b = np.exp(minimize(cost, np.zeros(2), method="Nelder-Mead", bounds=[(-12, 12)] * 2).x)
        return cls(float(a), float(b))

    def variances(self, solved: Counts, tried: Counts) -> Floats:
        """The expected p(1 − p) of each task, given its outcomes."""
        a, b = self.a + solved, self.b + (tried - solved)
        return a * b / ((a + b) * (a + b + 1))


def tally(outcomes: pl.DataFrame, tasks: Sequence[str]) -> tuple[Counts, Counts]:
    """The resolved and the graded episodes of each of `tasks`, over all arms and seeds."""
    counts = outcomes.group_by("task").agg(solved=pl.col("reward").sum(), tried=pl.col("reward").count())
    listed = pl.DataFrame({"task": tasks}).join(counts, on="task", how="left", maintain_order="left")
    solved, tried = listed.select("solved", "tried").fill_null(0).cast(pl.Int64).to_numpy().T
    return solved, tried


def apportion(variances: Floats, total: int) -> Counts:
    """The whole numbers k ≥ 1 that sum to `total` and minimise Σ variance / k. Ties go to the earlier task.

    A task's attempt k + 1 takes variance / (k (k + 1)) off that sum, so the best are those above some price.
    """
    if total < len(variances):
        raise ValueError(f"{len(variances)} tasks cannot share {total} attempts.")
    weights = np.sqrt(variances if variances.any() else np.ones(len(variances)))
    weights /= weights.sum()

    def bought(budget: int) -> Counts:
        """Each task gets within one attempt of its weight's part of `budget`."""
        return np.floor(0.5 + np.hypot(0.5, budget * weights)).astype(np.int64)

    sure = bought(total - len(weights))
    possible = bought(total + len(weights)) - sure
    task = np.repeat(np.arange(len(weights)), possible)
    k = sure[task] + np.arange(len(task)) - (possible.cumsum() - possible)[task]
    best = np.argsort(k * (k + 1) / weights[task] ** 2, kind="stable")[: total - sure.sum()]
    return sure + np.bincount(task[best], minlength=len(weights))


def interaction(outcomes: pl.DataFrame) -> float | None:
    """The variance of a checkpoint's true rate on a task about what the two alone predict.

    No number of attempts removes it. It is None unless two checkpoints have repeated attempts at the same
    tasks, under every harness of the table.
    """
    checkpoint = [name for name in ("arm", "seed") if name in outcomes.columns]
    harnesses, reward, rate = outcomes["harness"].n_unique(), pl.col("reward"), pl.col("rate")
    cells = (
        outcomes.group_by(*checkpoint, "task", "harness")
        .agg(rate=reward.mean(), noise=reward.var() / reward.count())
        .drop_nulls("noise")
        .group_by(*checkpoint, "task")
        .agg(rate.mean(), noise=pl.col("noise").mean() / harnesses, whole=pl.len() == harnesses)
        .filter("whole")
        .filter(pl.len().over("task") > 1)
    )
    if cells["task"].n_unique() < 2:
        return None
    # The task comes off first, so that checkpoints with unlike task lists do not seem to differ.
    residual = cells.with_columns(lead=rate - rate.mean().over("task")).with_columns(
        rate=rate - pl.col("lead").mean().over(checkpoint)
    )
    excess = residual.group_by("task").agg(rate.var() - pl.col("noise").mean())["rate"].to_numpy()
    # Rounding hides the order of summation.
    estimate, error = round(float(excess.mean()), 10), round(float(excess.var(ddof=1)) / len(excess), 14)
    # It is shrunk by its own variance, or noise alone would raise half of all forecasts.
    return max(0.0, estimate - error / estimate) if estimate > 0 else 0.0


@dataclass(frozen=True)
class Forecast:
    """What to expect of a contrast of two checkpoints on their mean over the harnesses."""

    priors: list[Prior]
    """One per harness."""
    variances: Floats
    """Per task: the expected p(1 − p), averaged over the harnesses."""
    interaction: float | None

    @classmethod
    def of(cls, outcomes: pl.DataFrame, tasks: Sequence[str]) -> Self:
        tallies = [tally(part, tasks) for part in outcomes.sort("harness").partition_by("harness")]
        priors = [Prior.fit(*each) for each in tallies]
        variances = [prior.variances(*each) for prior, each in zip(priors, tallies, strict=True)]
        return cls(priors, np.mean(variances, axis=0), interaction(outcomes))

    def mde(self, attempts: Counts) -> float:
        between, harnesses = self.interaction or 0.0, len(self.priors)
        # The earlier checkpoints were pooled, so their differences are in `variances` too.
        within = self.variances * max(0.0, 1 - between / self.variances.mean())
        variance = 2 * (between + (within / attempts).mean() / harnesses)
        # Two Poisson counts of equal mean m tie with probability i0e(2m).
        differing = (1 - i0e(2 * harnesses * attempts * self.variances)).sum()
        return expected_mde(len(attempts), variance, differing, float(np.median(attempts)))

    def after_pilot(self, attempts: int) -> Self:
        """The forecast that a typical pilot would give, with this many attempts per task and harness."""
        rng, tasks = np.random.default_rng(0), len(self.variances)
        quantiles, tried = (np.arange(tasks) + 0.5) / tasks, np.full(tasks, attempts)
        variances = [
            prior.variances(rng.binomial(tried, betaincinv(prior.a, prior.b, quantiles)), tried)
            for prior in self.priors
        ]
        # The pilot tells where the variance is, and its luck must not change how much there is.
        mean = np.mean(variances, axis=0)
        return replace(self, variances=mean * self.variances.mean() / mean.mean())
