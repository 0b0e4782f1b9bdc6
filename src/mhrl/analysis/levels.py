"""Solve rates: per task, per cell, and along the margins of the arm × harness matrix."""

from collections.abc import Iterable
from statistics import fmean

import polars as pl

from mhrl.analysis.coverage import CELL


def task_rates(outcomes: pl.DataFrame, *apart: str) -> pl.DataFrame:
    """Per cell and task: the `rate` over its graded `attempts`, with seeds pooled unless kept `apart`."""
    return (
        outcomes.drop_nulls("reward")
        .group_by(*CELL, *apart, "task")
        .agg(rate=pl.col("reward").sum() / pl.len(), attempts=pl.len())
        .sort(*CELL, *apart, "task")
    )


def cell_levels(rates: pl.DataFrame) -> pl.DataFrame:
    """Per cell: `rate_pct`, `tasks` and `episodes` on the tasks graded in every cell of its column.

    `own_rate_pct` and `own_tasks` are the same on all the tasks graded in the cell itself.
    """
    in_every_row = pl.len().over("harness", "task") == pl.col("arm").n_unique().over("harness")
    return (
        rates.with_columns(common=in_every_row)
        .group_by(CELL, maintain_order=True)
        .agg(
            # Rounding hides the order of summation, which varies with the number of threads.
            rate_pct=(100 * pl.col("rate").filter("common").mean()).round(10),
            tasks=pl.col("common").sum(),
            episodes=pl.col("attempts").filter("common").sum(),
            own_rate_pct=(100 * pl.col("rate").mean()).round(10),
            own_tasks=pl.len(),
        )
    )


def margin_mean(levels: Iterable[float | None]) -> float | None:
    """The mean of the cells that have a level."""
    present = [level for level in levels if level is not None]
    return fmean(present) if present else None


def spread_ratio(means: Iterable[float | None]) -> float | None:
    """The largest mean over the smallest. None if the smallest is 0 or there is nothing to compare."""
    present = [mean for mean in means if mean is not None]
    return max(present) / min(present) if len(present) > 1 and min(present) > 0 else None
