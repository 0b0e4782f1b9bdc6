"""Tables 2 and 4: what the first k attempts at each task say. A checkpoint is one seed of one arm."""

from dataclasses import dataclass
from functools import cache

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
    seeds: list[int]
    """Those that reach k, of arms that have several."""
    half: Contrast
    whole: Contrast
    """Both are on the same tasks, from the first k // 2 attempts and from all k."""


class StrictPairs:
    """Contrasts on the tasks with every attempt graded in both arms, at the largest budget that they share.

    As in the paper, a task must first have all but one attempt graded in every checkpoint with that budget.
    """

    def __init__(self, rows: pl.DataFrame) -> None:
        self._rows, self._budgets = rows, dict[str, dict[int | None, int]]()
        for arm, seed, budget in rows.group_by("arm", "seed").agg(pl.col("budget").min()).iter_rows():
            self._budgets.setdefault(arm, {})[seed] = budget
        self._nearly_complete = cache(self._all_but_one)

    def between(self, a: str, b: str) -> Doubled | None:
        of_a, of_b = self._budgets.get(a, {}), self._budgets.get(b, {})
        several = [len(budgets) > 1 for budgets in (of_a, of_b)]
        if shared := of_a.keys() & of_b.keys() - {None}:  # Or one seed could stand against another.
            of_a = of_b = {seed: min(of_a[seed], of_b[seed]) for seed in shared}
        if (k := min(max(budgets.values(), default=0) for budgets in (of_a, of_b))) < 2:
            return None
        sides, named = [], set[int]()
        for arm, budgets, has_several in zip((a, b), (of_a, of_b), several, strict=True):
            seeds = [seed for seed, budget in budgets.items() if budget >= k]
            named.update(seed for seed in seeds if has_several and seed is not None)
            rows = self._nearly_complete(k).filter(pl.col("seed").is_in(seeds, nulls_equal=True), arm=arm)
            sides.append(rows.filter(_in_every_checkpoint(k)))
        half, whole = (contrast(paired(*(task_rates(first(side, n)) for side in sides))) for n in (k // 2, k))
        return Doubled(k, sorted(named), half, whole)

    def _all_but_one(self, k: int) -> pl.DataFrame:
        rows = first(self._rows, k).with_columns(graded=pl.col("reward").count().over(*COLUMN, "task"))
        return rows.filter(_in_every_checkpoint(k - 1))


def _in_every_checkpoint(graded: int) -> pl.Expr:
    passing = ((pl.col("order") == 0) & (pl.col("graded") >= graded)).sum().over("harness", "task")
    return passing == pl.struct("arm", "seed").n_unique().over("harness")
