"""How a contrast varies between training seeds."""

from dataclasses import dataclass

import polars as pl

from mhrl.analysis.contrasts import Contrast, contrast, delta_pp, paired, percent
from mhrl.analysis.levels import task_rates


@dataclass(frozen=True)
class AcrossSeeds:
    pooled: Contrast
    deltas: list[dict[str, float | None]]
    """The `seed` and `delta_pp` of each pair of checkpoints."""
    a_range_pp: float | None
    b_range_pp: float | None
    """An arm's highest level less its lowest. None for an arm with one checkpoint."""


def seed_rates(rows: pl.DataFrame) -> pl.DataFrame:
    """`task_rates` for each seed, from `numbered` rows, on the tasks graded in every seed of the arm.

    Where some seeds had more attempts than others, the extra ones are left out, so that all weigh the same.
    """
    several = pl.col("seed").n_unique().over("arm") > 1
    rows = rows.with_columns(several=several)
    even = rows.filter(
        ~pl.col("several") | (pl.col("order") < pl.col("planned").min().over("several", "harness", "task"))
    )
    in_all = pl.len().over("arm", "harness", "task") == pl.col("seed").n_unique().over("arm", "harness")
    return task_rates(even, "seed").filter(in_all)


def across_seeds(a: pl.DataFrame, b: pl.DataFrame) -> AcrossSeeds | None:
    """From two arms' `seed_rates`. An arm with one checkpoint is compared with each seed of the other."""
    cell = ["harness", "task"]
    sides = [one.join(other, on=cell, how="semi", maintain_order="left") for one, other in ((a, b), (b, a))]
    of_a, of_b = ({seed: rates for (seed,), rates in side.group_by("seed")} for side in sides)
    if len(of_a) < 2 and len(of_b) < 2:
        return None
    shared = set.intersection(*(set(seeds) for seeds in (of_a, of_b) if len(seeds) > 1))

    def checkpoint(seeds: dict[int, pl.DataFrame], seed: int) -> pl.DataFrame:
        return seeds[seed] if len(seeds) > 1 else next(iter(seeds.values()))

    deltas = [
        {"seed": seed, "delta_pp": delta_pp(paired(checkpoint(of_a, seed), checkpoint(of_b, seed)))}
        for seed in sorted(shared - {None})
    ]
    pooled = (
        side.group_by(cell, maintain_order=True).agg(pl.col("rate").mean(), pl.col("attempts").sum())
        for side in sides
    )
    return AcrossSeeds(contrast(paired(*pooled)), deltas, _range(of_a), _range(of_b))


def _range(seeds: dict[int, pl.DataFrame]) -> float | None:
    if len(seeds) < 2:
        return None
    levels = [
        percent(rates.group_by("task").agg(pl.col("rate").mean())["rate"]) or 0.0 for rates in seeds.values()
    ]
    return round(max(levels) - min(levels), 8)
