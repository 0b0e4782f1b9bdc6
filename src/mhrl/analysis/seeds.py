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
    evened: bool
    """Whether attempts that only some seeds made were left out, so that all seeds weigh the same."""


def across_seeds(a: pl.DataFrame, b: pl.DataFrame) -> AcrossSeeds | None:
    """From two arms' `numbered` rows, where every checkpoint of both is graded.

    An arm with one checkpoint is compared with each seed of the other.
    """
    counts, cell = [side["seed"].n_unique() for side in (a, b)], ["harness", "task"]
    if max(counts) < 2:
        return None
    rows = pl.concat(side.with_columns(several=count > 1) for side, count in zip((a, b), counts, strict=True))
    even = rows.filter(
        ~pl.col("several") | (pl.col("order") < pl.col("planned").min().over("several", *cell))
    )
    rates = task_rates(even, "seed").filter(pl.len().over(cell) == sum(counts))
    if rates["arm"].n_unique() < 2:
        return None
    sides = [rates.filter(arm=side["arm"][0]) for side in (a, b)]
    of_a, of_b = ({seed: own for (seed,), own in side.group_by("seed")} for side in sides)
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
    return AcrossSeeds(contrast(paired(*pooled)), deltas, _range(of_a), _range(of_b), len(even) < len(rows))


def _range(seeds: dict[int, pl.DataFrame]) -> float | None:
    if len(seeds) < 2:
        return None
    levels = [
        percent(rates.group_by("task").agg(pl.col("rate").mean())["rate"]) or 0.0 for rates in seeds.values()
    ]
    return round(max(levels) - min(levels), 8)
