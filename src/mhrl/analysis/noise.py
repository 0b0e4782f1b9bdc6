"""Appendix L: how much rests on ungraded episodes, on a single attempt, and on a harness's own verdict."""

from dataclasses import dataclass

import polars as pl

from mhrl.analysis.coverage import CELL

INLINE_TOLERANCE_PCT = 1


def flip_rates(outcomes: pl.DataFrame) -> pl.DataFrame:
    """Per cell: `flip_pct`, the chance that two attempts of one checkpoint at one task end differently.

    It is a mean over the `flip_tasks` that have two graded attempts.
    """
    solved, graded = pl.col("reward").sum(), pl.col("reward").count()
    flips = (
        outcomes.group_by(*CELL, "seed", "task")
        .agg(graded=graded, flip=2 * solved * (graded - solved) / (graded * (graded - 1.0)))
        .filter(pl.col("graded") > 1)
    )
    return flips.group_by(CELL).agg(
        flip_pct=(100 * pl.col("flip").mean()).round(10), flip_tasks=pl.col("task").n_unique()
    )


@dataclass(frozen=True)
class Disagreement:
    episodes: int
    """Those with both verdicts."""
    optimistic: int
    """Resolved by the inline reward, and not by the oracle."""
    pessimistic: int
    disagreement_pct: float
    within_tolerance: bool


def inline_disagreement(outcomes: pl.DataFrame) -> Disagreement | None:
    gaps = ((outcomes["inline_reward"] >= 1).cast(pl.Float64) - outcomes["reward"]).drop_nulls()
    if gaps.is_empty():
        return None
    optimistic, pessimistic = int((gaps > 0).sum()), int((gaps < 0).sum())
    differing = 100 * (optimistic + pessimistic)
    tolerated = differing <= INLINE_TOLERANCE_PCT * len(gaps)
    return Disagreement(len(gaps), optimistic, pessimistic, differing / len(gaps), tolerated)
