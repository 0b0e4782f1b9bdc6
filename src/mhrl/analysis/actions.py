"""Appendix J: what turns did, as shares of each action, and how far two such distributions lie apart.

Shapes: T tasks, A actions, C comparisons, D bootstrap draws.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mhrl.analysis.coverage import CELL
from mhrl.analysis.intervals import ALPHA, BOOTSTRAP_FROM, DRAWS, Floats, paired_interval
from mhrl.episode import Action

ACTIONS = [action.value for action in Action]
_SHARES = [f"{kind} {action}" for kind in ("primary", "multi") for action in ACTIONS]
_EPISODES_AT_ONCE, _COMPARISONS_AT_ONCE, _DRAWS_AT_ONCE = 20_000, 128, 500


@dataclass(frozen=True)
class Mix:
    """One cell's shares. Each row is the mean over a task's episodes of the share of an episode's turns."""

    tasks_t: NDArray[np.int64]
    primary_ta: Floats
    multi_ta: Floats
    """Here a turn counts for each of its labels, so a row can add up to more than 1."""
    episodes: int
    turns: int


@dataclass(frozen=True)
class Shift:
    """From one mix to another, on the tasks that they share."""

    tasks: int
    jsd_bits: float
    low_bits: float | None
    high_bits: float | None
    differences: dict[str, dict[str, float | None]]
    """By action: the `delta_pp`, `low_pp` and `high_pp` of its primary share."""


def action_mixes(outcomes: pl.DataFrame) -> dict[tuple[Any, ...], Mix]:
    """By cell, from the graded episodes whose `action_labels` hold a turn."""
    episodes = outcomes.filter(pl.col("reward").is_not_null(), pl.col("action_labels") != "").select(
        *CELL, "action_labels", task=pl.col("task").rank("dense").cast(pl.Int64)
    )
    if episodes.is_empty():
        return {}
    counts = pl.concat(_shares(part["action_labels"]) for part in episodes.iter_slices(_EPISODES_AT_ONCE))
    per_task = (
        episodes.drop("action_labels")
        .hstack(counts)
        .group_by(*CELL, "task")
        .agg(pl.col(_SHARES).mean().round(12), pl.col("turns").sum(), episodes=pl.len())
        .sort("task")
    )
    return {
        cell: Mix(
            rows["task"].to_numpy(),
            rows.select(_SHARES[: len(ACTIONS)]).to_numpy(),
            rows.select(_SHARES[len(ACTIONS) :]).to_numpy(),
            episodes=int(rows["episodes"].sum()),
            turns=int(rows["turns"].sum()),
        )
        for cell, rows in per_task.partition_by(CELL, as_dict=True).items()
    }


def _shares(labels: pl.Series) -> pl.DataFrame:
    """Per episode: its `turns`, each action's primary share, then each action's multi-label share."""
    listed = labels.str.split(" ")
    turns, words = listed.list.len().to_numpy(), listed.explode()
    kinds = words.unique().to_list()
    has_ka = np.array([[action in kind.split("+") for action in ACTIONS] for kind in kinds])
    meaning_ka = np.hstack([np.eye(len(ACTIONS))[has_ka.argmax(axis=1)], has_ka]).astype(np.uint8)
    kind = words.cast(pl.Enum(kinds)).to_physical().to_numpy()
    counts = np.add.reduceat(meaning_ka[kind], turns.cumsum(dtype=np.int64) - turns, dtype=np.int32)
    return pl.DataFrame(counts / turns[:, None], _SHARES, orient="row").with_columns(turns=turns)


def divergence(p: NDArray[Any], q: NDArray[Any]) -> NDArray[Any]:
    """Jensen–Shannon divergence in bits, along the last axis."""
    tiny = 1e-30  # It makes 0 log 0 zero, several times faster than scipy's rel_entr does.
    middle = (p + q) / 2 + tiny
    return np.asarray((p * np.log2((p + tiny) / middle) + q * np.log2((q + tiny) / middle)).sum(axis=-1) / 2)


def shifts(comparisons: Sequence[tuple[Mix, Mix]]) -> Iterator[Shift | None]:
    """a − b for each (a, b), or None if they share no task."""
    for batch in itertools.batched(comparisons, _COMPARISONS_AT_ONCE, strict=False):
        sides = [_paired(a, b) for a, b in batch]
        for (tasks, a_ta, b_ta), bounds in zip(sides, _bootstrap(sides), strict=True):
            yield _shift(a_ta, b_ta, bounds) if len(tasks) else None


def _paired(a: Mix, b: Mix) -> tuple[NDArray[np.int64], Floats, Floats]:
    tasks, in_a, in_b = np.intersect1d(a.tasks_t, b.tasks_t, assume_unique=True, return_indices=True)
    return tasks, a.primary_ta[in_a], b.primary_ta[in_b]


def _bootstrap(sides: list[tuple[NDArray[np.int64], Floats, Floats]]) -> Floats:
    """C × (A + 1) × 2: the bounds of each share difference, then of the divergence.

    All comparisons share one resampling of all their tasks, which makes it one product of matrices.
    """
    everywhere = np.unique(np.concatenate([tasks for tasks, _, _ in sides]))
    count, shape = len(everywhere), (len(sides), 2, len(ACTIONS))
    shares = np.zeros((count, *shape), np.float32)
    for index, (tasks, a_ta, b_ta) in enumerate(sides):
        shares[np.searchsorted(everywhere, tasks), index] = np.stack([a_ta, b_ta], axis=1)
    rng, draws = np.random.default_rng(0), np.zeros((len(sides), len(ACTIONS) + 1, DRAWS), np.float32)
    for start in range(0, DRAWS if count >= BOOTSTRAP_FROM else 0, _DRAWS_AT_ONCE):
        picks = rng.integers(count, size=(_DRAWS_AT_ONCE, count)) + count * np.arange(_DRAWS_AT_ONCE)[:, None]
        weights = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(np.float32)
        sums = (weights @ shares.reshape(count, -1)).reshape(-1, *shape)
        # A task's shares add up to 1, so their total is the number of drawn tasks that the two sides share.
        a, b = np.moveaxis(sums / np.maximum(sums.sum(axis=-1, keepdims=True), 1), 2, 0)
        drawn = np.dstack([a - b, divergence(a, b)])
        draws[..., start : start + _DRAWS_AT_ONCE] = np.moveaxis(drawn, 0, -1)
    draws.sort()  # Sorting is vectorised, and quicker than numpy's selection of quantiles.
    tail = round(DRAWS * ALPHA / 2)
    return draws[..., [tail, -1 - tail]].astype(np.float64).round(6) + 0.0


def _shift(a_ta: Floats, b_ta: Floats, bounds: Floats) -> Shift:
    differences = {}
    for action, gaps, (low, high) in zip(ACTIONS, (a_ta - b_ta).round(10).T, bounds.tolist(), strict=False):
        if 0 < np.count_nonzero(gaps) < BOOTSTRAP_FROM:
            largest = min(1.0, 3 * float(np.abs(gaps).max()))  # The size allowed for one that was not seen.
            interval = paired_interval(gaps / largest, 1)
            low, high = largest * interval.low, largest * interval.high
        differences[action] = {
            "delta_pp": round(100 * float(gaps.mean()), 8) + 0.0,
            "low_pp": round(100 * low, 8) if gaps.any() else None,
            "high_pp": round(100 * high, 8) if gaps.any() else None,
        }
    jsd = round(float(divergence(a_ta.mean(axis=0), b_ta.mean(axis=0))), 10) + 0.0
    low_bits, high_bits = bounds[-1].tolist() if len(a_ta) >= BOOTSTRAP_FROM else (None, None)
    return Shift(len(a_ta), jsd, low_bits, high_bits, differences)
