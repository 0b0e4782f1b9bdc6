"""Tables 2 and 4: what the first k attempts at each task say. A checkpoint is one seed of one arm."""

from dataclasses import dataclass

import polars as pl

from mhrl.analysis.contrasts import Contrast, contrast, paired
from mhrl.analysis.levels import task_rates

COLUMN = ("arm", "seed", "harness")
"""One checkpoint under one harness."""


def numbered(outcomes: pl.DataFrame) -> pl.DataFrame:
    """Add each attempt's `order` at its task, from 0, how many were `planned` there, and the `budget`.

    A checkpoint's budget under a harness is the number of attempts that three quarters of its tasks have. So
    a few absent rows do not lower it, and attempts that were allocated to a few tasks do not raise it.
    """
    task = (*COLUMN, "task")
    rows = outcomes.select(*task, "attempt", "reward").sort("attempt", maintain_order=True, nulls_last=True)
    rows = rows.with_columns(order=pl.int_range(pl.len()).over(task), planned=pl.len().over(task))
    budget = pl.col("planned").filter(order=0).quantile(0.25, "lower").cast(pl.Int64)
    return rows.with_columns(budget=budget.over(COLUMN))


def first(rows: pl.DataFrame, k: int) -> pl.DataFrame:
    """The first k attempts of the checkpoints whose budget reaches k."""
    return rows.filter(pl.col("budget") >= k, pl.col("order") < k)


def attempt_levels(rows: pl.DataFrame) -> pl.DataFrame:
    """Per harness, k and checkpoint: `rate_pct` on the `tasks` graded in every checkpoint that reaches k."""
    budgets = set(rows["budget"].unique())
    doublings = {1 << power for power in range(max(budgets, default=0).bit_length())}
    levels = []
    for k in sorted(budgets | doublings):
        rates = first(rows, k).drop_nulls("reward").group_by(*COLUMN, "task").agg(pl.col("reward").mean())
        checkpoints = pl.struct("arm", "seed").n_unique().over("harness")
        levels.append(
            rates.filter(pl.len().over("harness", "task") == checkpoints)
            .group_by(COLUMN)
            .agg(k=pl.lit(k), rate_pct=(100 * pl.col("reward").mean()).round(10), tasks=pl.len())
        )
    return pl.concat(levels).sort("k", *COLUMN) if levels else pl.DataFrame()


@dataclass(frozen=True)
class Doubled:
    k: int
    half: Contrast
    whole: Contrast
    """Both are on the same tasks, from the first k // 2 attempts and from all k."""


class StrictPairs:
    """Contrasts on the tasks with every attempt graded in both arms, at the largest budget that they share.

    As in the paper, a task must first have all but one attempt graded in every checkpoint with that budget.
    """

    def __init__(self, rows: pl.DataFrame) -> None:
        self._rows, self._rates = rows, dict[int, list[dict[tuple[object, ...], pl.DataFrame]]]()
        most = rows.group_by("arm", "harness").agg(pl.col("budget").max())
        self._budgets: dict[str, int] = dict(most.group_by("arm").agg(pl.col("budget").min()).iter_rows())

    def between(self, a: str, b: str) -> Doubled | None:
        if (k := min(self._budgets.get(a, 0), self._budgets.get(b, 0))) < 2:
            return None
        if k not in self._rates:
            complete = self._complete(k)
            parts = first(complete, k // 2), complete
            self._rates[k] = [task_rates(part).partition_by("arm", as_dict=True) for part in parts]
        if not {(a,), (b,)} <= self._rates[k][0].keys():
            return Doubled(k, Contrast(), Contrast())
        return Doubled(k, *(contrast(paired(rates[a,], rates[b,])) for rates in self._rates[k]))

    def _complete(self, k: int) -> pl.DataFrame:
        rows = first(self._rows, k).with_columns(graded=pl.col("reward").count().over(*COLUMN, "task"))

        def in_all(enough: int, *group: str) -> pl.Expr:
            passing = ((pl.col("order") == 0) & (pl.col("graded") >= enough)).sum().over(*group, "task")
            return passing == pl.struct("arm", "seed").n_unique().over(group)

        return rows.filter(in_all(k - 1, "harness"), in_all(k, "arm", "harness"))
