"""The plan document: the difference that a budget can detect, and where to spend its attempts."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from mhrl.analysis.allocation import Counts, Forecast, apportion, tally
from mhrl.analysis.coverage import without_crashed
from mhrl.errors import InputError, suggest
from mhrl.store.outcomes import read_outcomes
from mhrl.store.run import EVALUATE, open_run

ARMS = 2
MOST_ATTEMPTS = 1024
LEAST_GAIN = 0.02
"""A smaller cut in the MDE is within the forecast's error, and uniform attempts assume less."""
_PILOT_SIZES = (2, 4, 8, 16, 32, 64)


def plan_from(
    source: Path, attempts: int, *, harnesses: Sequence[str] = (), pilot: bool = False
) -> dict[str, Any]:
    """The plan from an outcome table or a run folder, for `harnesses` or else all that it has graded."""
    outcomes = read_earlier(source)
    graded = outcomes.drop_nulls("reward")["harness"].unique().sort().to_list()
    for name in harnesses:
        if name not in graded:
            raise InputError(f"{source} has no graded episode under {name!r}. {suggest(name, graded)}")
    chosen = outcomes.filter(pl.col("harness").is_in(list(harnesses) or graded))
    return plan_document(chosen, attempts, pilot=pilot)


def read_earlier(source: Path) -> pl.DataFrame:
    if source.is_dir():
        with open_run(source) as run:
            outcomes = run.outcomes.filter(stage=EVALUATE)
    else:
        outcomes = read_outcomes(source)
    outcomes = without_crashed(outcomes)
    if not outcomes["reward"].count():
        raise InputError(f"{source} has no graded evaluation episode to plan from.")
    return outcomes


def plan_document(
    outcomes: pl.DataFrame, attempts: int, *, tasks: Sequence[str] | None = None, pilot: bool = False
) -> dict[str, Any]:
    """For two arms with a mean of `attempts` per task and harness, on `tasks` or else the table's own.

    With `pilot`, the table's episodes come out of that budget too. Uniform attempts never pay for them.
    """
    if not 1 <= attempts <= MOST_ATTEMPTS:
        raise InputError(f"attempts should be from 1 to {MOST_ATTEMPTS}, not {attempts}.")
    names = sorted(set(outcomes["task"].unique() if tasks is None else tasks))
    outcomes = outcomes.filter(pl.col("task").is_in(names))
    forecast, harnesses = Forecast.of(outcomes, names), outcomes["harness"].unique().sort().to_list()
    charged = len(outcomes) if pilot else 0
    # One outcome per task cannot tell tasks that differ from luck.
    repeats = outcomes.drop_nulls("reward").group_by("harness", "task").len()["len"].to_numpy()
    enough = np.median(repeats) >= 2

    uniform = np.full(len(names), attempts)
    allocated = _allocated(forecast, attempts, charged) if enough else None
    wins = allocated is not None and _beats_uniform(forecast, allocated, attempts)
    chosen = allocated if allocated is not None and wins else uniform
    return {
        "attempts": dict(zip(names, chosen.tolist(), strict=True)),
        "recommended": "allocated" if wins else "uniform",
        "mde_pp": _pp(forecast.mde(chosen)),
        "uniform_mde_pp": _pp(forecast.mde(uniform)),
        "allocated_mde_pp": None if allocated is None else _pp(forecast.mde(allocated)),
        "budget_attempts": attempts,
        "budget_episodes": ARMS * attempts * len(names) * len(harnesses),
        "harnesses": harnesses,
        "earlier_episodes": outcomes["reward"].count(),
        "too_few_earlier": not enough,
        "unseen_tasks": int((tally(outcomes, names)[1] == 0).sum()),
        "interaction_pp": None if forecast.interaction is None else _pp(math.sqrt(forecast.interaction)),
        "pilot_episodes": charged,
        "new_pilot": None if enough else _best_pilot(forecast, attempts),
    }


def _allocated(forecast: Forecast, attempts: int, pilot_episodes: int) -> Counts | None:
    """None if the pilot leaves less than one attempt per task."""
    tasks = len(forecast.variances)
    total = attempts * tasks - math.ceil(pilot_episodes / (ARMS * len(forecast.priors)))
    return apportion(forecast.variances, total) if total >= tasks else None


def _beats_uniform(forecast: Forecast, allocated: Counts, attempts: int) -> bool:
    return forecast.mde(allocated) < (1 - LEAST_GAIN) * forecast.mde(np.full(len(allocated), attempts))


def _best_pilot(forecast: Forecast, attempts: int) -> dict[str, Any] | None:
    pilots = []
    for size in _PILOT_SIZES:
        after, episodes = forecast.after_pilot(size), size * len(forecast.variances) * len(forecast.priors)
        if (allocated := _allocated(after, attempts, episodes)) is not None:
            mde, pays = _pp(after.mde(allocated)), _beats_uniform(after, allocated, attempts)
            pilots.append({"attempts": size, "episodes": episodes, "mde_pp": mde, "pays": pays})
    return min(pilots, key=lambda each: each["mde_pp"], default=None)


def _pp(share: float) -> float:
    return round(100 * share, 4)
