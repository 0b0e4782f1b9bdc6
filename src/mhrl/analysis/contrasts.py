"""Task-paired differences. Each side is a table of `task_rates`: one arm's, under one or more harnesses."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from mhrl.analysis.intervals import ALPHA, paired_interval


@dataclass(frozen=True)
class Contrast:
    """The figures are None where the sides have no task graded under the same harness."""

    a_pct: float | None = None
    b_pct: float | None = None
    delta_pp: float | None = None
    low_pp: float | None = None
    high_pp: float | None = None
    mde_pp: float | None = None
    tasks: int = 0
    favouring_a: int = 0
    favouring_b: int = 0
    tied: int = 0
    interval: str | None = None


def paired(a: pl.DataFrame, b: pl.DataFrame) -> pl.DataFrame:
    """Per task: the rates `a` and `b`, each a mean over the harnesses graded in both, and `attempts`."""
    return (
        a.lazy()
        .join(b.lazy(), on=["harness", "task"], suffix="_b", maintain_order="left")
        .group_by("task", maintain_order=True)
        .agg(
            a=pl.col("rate").mean(),
            b=pl.col("rate_b").mean(),
            attempts=pl.min_horizontal("attempts", "attempts_b").min(),
        )
        .collect()
    )


def percent(rates: pl.Series) -> float | None:
    """The mean, rounded so that the order of summation cannot show."""
    return round(100 * float(rates.to_numpy().mean()), 8) + 0.0 if len(rates) else None


def delta_pp(pairs: pl.DataFrame) -> float | None:
    return percent(pairs["a"] - pairs["b"])


def contrast(pairs: pl.DataFrame, comparisons: int = 1) -> Contrast:
    """a − b. With more `comparisons` than one, the interval is Bonferroni's for a family of that size."""
    if pairs.is_empty():
        return Contrast()
    differences = (pairs["a"] - pairs["b"]).to_numpy().round(12)
    attempts = float(np.median(pairs["attempts"].to_numpy()))
    interval = paired_interval(differences, attempts, ALPHA / comparisons)
    return Contrast(
        a_pct=percent(pairs["a"]),
        b_pct=percent(pairs["b"]),
        delta_pp=delta_pp(pairs),
        low_pp=100 * interval.low,
        high_pp=100 * interval.high,
        mde_pp=100 * interval.mde,
        tasks=len(differences),
        favouring_a=int((differences > 0).sum()),
        favouring_b=int((differences < 0).sum()),
        tied=int((differences == 0).sum()),
        interval=interval.method,
    )
