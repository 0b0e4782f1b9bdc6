"""`evaluate.allocate_from`: each task's attempts, fixed in the ledger before any episode is sampled.

The earlier outcomes are kept there too. So their file may change or go, and a study that later asks for more
attempts adds to the episodes that it has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl

from mhrl.errors import InputError
from mhrl.keys import content_key
from mhrl.report.plan import plan_document, read_earlier
from mhrl.store.ledger import FILE_NAME, Ledger, open_ledger

_COLUMNS = {
    **dict.fromkeys(["harness", "task", "arm"], pl.String),
    "seed": pl.Int64,
    "reward": pl.Float64,
    "episode": pl.String,  # Two runs with equal rewards must still start different series.
}


@dataclass(frozen=True)
class Earlier:
    source: str
    """As the study file gives it."""
    outcomes: pl.DataFrame


@dataclass(frozen=True)
class Allocation:
    """Of one harness, for every arm."""

    attempts: dict[str, int]
    series: str
    """The key of the earlier outcomes. It enters each episode's key, so none is one of those again.

    That holds for uniform attempts too, since those outcomes made the choice.
    """
    earlier_episodes: int
    source: str


def find_earlier(source: str, folder: Path, out: Path, tasks: Sequence[str]) -> Earlier:
    """What the run in `out` has frozen under this name, or else the outcomes at that path."""
    if (out / FILE_NAME).exists():
        with open_ledger(out, write=False) as ledger:
            if frozen := ledger.fact(f"earlier/{source}"):
                return Earlier(source, pl.DataFrame(frozen, _COLUMNS))
    table = read_earlier(folder / source).drop_nulls("reward")
    if not table["task"].is_in(tasks).any():
        raise InputError(
            f"{folder / source} has no graded episode of an evaluation task, such as {tasks[0]!r}."
        )
    known = table.select(name for name in _COLUMNS if name in table.columns)
    whole = pl.concat([pl.DataFrame(schema=_COLUMNS), known], how="diagonal_relaxed")
    return Earlier(source, whole.sort(list(_COLUMNS)))


def allocate(
    earlier: Earlier, ledger: Ledger, tasks: Sequence[str], means: Mapping[str, int]
) -> dict[str, Allocation]:
    """For each harness in `means` that has earlier outcomes on `tasks`."""

    def freeze(name: str, value: object) -> None:
        if ledger.writable and ledger.fact(name) is None:
            ledger.set_fact(name, value)

    freeze(f"earlier/{earlier.source}", earlier.outcomes.to_dict(as_series=False))
    allocations = {}
    for harness, mean in means.items():
        outcomes = earlier.outcomes.filter(harness=harness)
        if used := int(outcomes["task"].is_in(tasks).sum()):
            series = content_key(outcomes.rows())
            # The counts are frozen as well, as another version of scipy may end its fit elsewhere.
            name = f"allocation/{content_key(series, sorted(tasks), mean)}"
            attempts = ledger.fact(name) or plan_document(outcomes, mean, tasks=tasks)["attempts"]
            freeze(name, attempts)
            allocations[harness] = Allocation(attempts, series, used, earlier.source)
    return allocations


def allocation_facts(allocations: Mapping[str, Allocation]) -> dict[str, dict[str, Any]] | None:
    """What the report says of the harnesses whose attempts are not uniform."""
    return {
        harness: {
            "mean": fmean(counts),
            "least": min(counts),
            "most": max(counts),
            "earlier_episodes": each.earlier_episodes,
            "source": each.source,
        }
        for harness, each in allocations.items()
        if len(set(counts := each.attempts.values())) > 1
    } or None
