"""Apply a rule to a table of episodes, and audit the signal that it gives."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import polars as pl

from mhrl.credit.groups import Floats, is_mixed
from mhrl.credit.rules import Rule
from mhrl.errors import InputError


class Audit(TypedDict):
    """Table 7, over the graded episodes of kept tasks. The shares are None if no task is kept."""

    groups: int
    nonzero_variance_pct: float | None
    rms: float | None
    zero_pct: float | None


@dataclass(frozen=True)
class Credit:
    advantages: Floats
    """One per input row: NaN if it is ungraded, 0 if its task is not kept."""
    audit: Audit


def mark_kept(table: pl.DataFrame) -> pl.DataFrame:
    """Add `kept`: whether the graded episodes of the row's task have mixed outcomes."""
    rewards = table.with_columns(pl.col("reward").cast(pl.Float64).fill_nan(None))
    return rewards.with_columns(kept=is_mixed(pl.col("reward")).over("task"))


def assign(table: pl.DataFrame, rule: Rule, seed: int = 0) -> Credit:
    """One advantage per row of `table`, which has `task`, `harness` and `reward`."""
    marked = mark_kept(table)
    graded = marked["reward"].is_not_null()
    episodes = marked.filter(graded)
    kept = episodes["kept"].to_numpy()
    values = np.zeros(0)
    if len(episodes):
        values = np.where(kept, _checked(rule.advantages(episodes.clone(), seed), episodes, rule), 0.0)
    advantages = np.full(len(table), np.nan)
    advantages[graded.to_numpy()] = values
    return Credit(advantages, audit_signal(episodes.filter("kept"), values[kept], rule.group))


def _checked(result: object, episodes: pl.DataFrame, rule: Rule) -> Floats:
    wanted = f"It must return one finite number for each of the {len(episodes)} graded episodes."
    try:
        values = np.asarray(result, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The rule {rule.name} returned no numbers ({error}). {wanted}") from error
    if values.shape != (len(episodes),):
        shape = f" of shape {values.shape}" if values.ndim else ""
        raise InputError(f"The rule {rule.name} returned a {type(result).__name__}{shape}. {wanted}")
    if not np.isfinite(values).all():
        row = int(np.argmin(np.isfinite(values)))
        where = f"task {episodes['task'][row]!r} under {episodes['harness'][row]!r}"
        raise InputError(f"The rule {rule.name} returned {values[row]} for {where}. {wanted}")
    return values


def audit_signal(kept: pl.DataFrame, advantages: Floats, group: tuple[str, ...] | None) -> Audit:
    if kept.is_empty():
        return Audit(groups=0, nonzero_variance_pct=None, rms=None, zero_pct=None)
    mixed = kept.group_by(group or ("task",)).agg(mixed=is_mixed(pl.col("reward")))["mixed"].to_numpy()
    return Audit(
        groups=len(mixed),
        nonzero_variance_pct=100 * float(mixed.mean()),
        rms=float(np.sqrt(np.mean(advantages**2))),
        zero_pct=100 * float(np.mean(advantages == 0)),
    )
