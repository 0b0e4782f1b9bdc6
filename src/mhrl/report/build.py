"""The report document. The terminal, the page and the files only show its numbers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from mhrl.analysis.attempts import attempt_levels, numbered
from mhrl.analysis.coverage import CELL, cell_coverage, enforce_gate
from mhrl.analysis.levels import cell_levels, margin_mean, spread_ratio, task_rates
from mhrl.analysis.noise import flip_rates, inline_disagreement
from mhrl.errors import InputError, suggest
from mhrl.report.behaviour import action_document
from mhrl.report.comparisons import Profile, harness_gains
from mhrl.report.disclosures import disclosures
from mhrl.report.notes import notes
from mhrl.report.pairs import Pair, baseline_of, chosen_pairs, named_pair
from mhrl.report.prose import summary
from mhrl.report.text import Json
from mhrl.report.usage import cell_usage

FORMAT = 1
_MINIMAL = "react"


@dataclass(frozen=True)
class Choices:
    """What the user may ask of a report."""

    held_out: str | None = None
    contrasts: Sequence[str | Pair] = ()
    baseline: str | None = None
    """The arm that G_source and G_heldout are measured from."""
    minimal: str | None = None
    """The harness that the others' gains are measured from."""


@dataclass(frozen=True)
class Training:
    """What is known of how the arms were made."""

    harnesses: Sequence[str] = ()
    """Those that made the experience."""
    signals: Sequence[Json] = ()
    declared: Sequence[Pair] = ()
    """The contrasts that were fixed before it."""


def build_report(
    outcomes: pl.DataFrame,
    choices: Choices = Choices(),
    training: Training = Training(),
    run: Json | None = None,
    unsubmitted: Mapping[tuple[str, str], int] = {},
) -> dict[str, Any]:
    """Analyse one row per planned episode. `run` is carried along and shown.

    `unsubmitted` counts, by cell, the tasks of the data set that were never attempted.
    """
    outcomes, facts, held_out = _checked(outcomes), run or {}, choices.held_out
    arms = outcomes["arm"].unique(maintain_order=True).to_list()
    harnesses = outcomes["harness"].unique(maintain_order=True).to_list()
    members = _profiles(harnesses, held_out, training.harnesses)
    harnesses.sort(key=lambda harness: (harness == held_out, harness not in members["source"]))
    pairs = chosen_pairs(arms, training.declared, [named_pair(each, arms) for each in choices.contrasts])
    baseline, minimal = baseline_of(arms, choices.baseline), _minimal(harnesses, choices)

    coverage = cell_coverage(outcomes, facts.get("not_measurable", []))
    measurable = outcomes.join(
        coverage.filter(pl.col("unmeasurable").is_null()), on=CELL, how="semi", maintain_order="left"
    )
    enforce_gate(measurable)
    rates, rows = task_rates(measurable), numbered(measurable)

    excluded = len({task["task"] for task in facts.get("excluded_tasks", []) if task["set"] == "eval"})
    cells = (
        coverage.join(cell_levels(rates), on=CELL, how="left")
        .join(flip_rates(measurable), on=CELL, how="left")
        .rows_by_key(CELL, named=True, unique=True)
    )
    grid = list(itertools.product(arms, harnesses))
    levels = [
        _level(*cell, cells[cell], excluded) | {"unsubmitted_tasks": unsubmitted.get(cell, 0)}
        for cell in grid
        if cell in cells
    ]
    differences = facts.get("arm_differences", {})
    profiles = {name: Profile(name, each, rows, differences) for name, each in members.items() if each}
    inline = inline_disagreement(measurable) if "inline_reward" in outcomes.columns else None
    document = {
        "format": FORMAT,
        "arms": arms,
        "harnesses": harnesses,
        "source_harnesses": members["source"],
        "experience_from": list(training.harnesses),
        "held_out": held_out,
        "baseline": baseline,
        "minimal": minimal,
        "tasks": outcomes["task"].n_unique(),
        "excluded_tasks": excluded,
        "planned_episodes": len(outcomes),
        "graded_episodes": outcomes["reward"].count(),
        "seeds": _seeds(outcomes),
        "levels": levels,
        "missing_cells": [dict(zip(CELL, cell, strict=True)) for cell in grid if cell not in cells],
        **_margins(levels, arms, harnesses, members["source"]),
        "attempt_levels": attempt_levels(rows).to_dicts(),
        "declared_contrasts": [list(pair) for pair in training.declared],
        "contrasts": [
            contrast
            for name, profile in profiles.items()
            for contrast in profile.contrasts(pairs, training.declared, name == "held_out" or not held_out)
        ],
        "gains": [gain for profile in profiles.values() for gain in profile.gains(arms, baseline)],
        "harness_gains": harness_gains(rates, arms, harnesses, minimal) if minimal else [],
        "signals": list(training.signals),
        "actions": action_document(measurable, arms, harnesses, pairs, baseline),
        "inline_reward": inline and asdict(inline),
        "usage": cell_usage(outcomes, facts) if run and "seconds" in outcomes.columns else [],
        "run": run,
    }
    words = {"summary": summary(document), "disclosures": disclosures(document), "notes": notes(document)}
    return words | document


def _checked(outcomes: pl.DataFrame) -> pl.DataFrame:
    for column in ("task", "harness", "arm", "reward"):
        if column not in outcomes.columns:
            raise InputError(
                f"The outcome table has no {column!r} column. A report needs task, harness, reward or "
                "verdict, and arm: the model or recipe that made each episode."
            )
    if outcomes.is_empty():
        raise InputError("The outcome table has no episodes to report.")
    outcomes = outcomes.with_columns(
        pl.col("task", "harness", "arm").cast(pl.String),
        pl.col("reward").cast(pl.Float64).fill_nan(None),
        *(
            pl.lit(None, pl.Int64).alias(name)
            for name in ("seed", "attempt", "retries")
            if name not in outcomes
        ),
    )
    partial = outcomes.filter(~pl.col("reward").is_in([0.0, 1.0]))
    if not partial.is_empty():
        task, harness, reward = partial.select("task", "harness", "reward").row(0)
        raise InputError(f"Task {task!r} under {harness!r} has reward {reward}. A solve rate needs 0 or 1.")
    return outcomes


def _profiles(harnesses: list[str], held_out: str | None, trained_on: Sequence[str]) -> dict[str, list[str]]:
    if held_out is not None and held_out not in harnesses:
        raise InputError(
            f"No episode ran under the held-out harness {held_out!r}. {suggest(held_out, harnesses)}"
        )
    if held_out in trained_on:
        raise InputError(f"The harness {held_out!r} made training experience, so it is not held out.")
    if trained_on and not {*trained_on, held_out} & set(harnesses):
        raise InputError(
            f"The corpus has the harnesses {', '.join(trained_on)}, and the outcomes have none of them. "
            "Spell them alike, or name one with --held-out."
        )
    return {
        "source": [name for name in harnesses if name != held_out and name in (trained_on or harnesses)],
        "held_out": [] if held_out is None else [held_out],
    }


def _minimal(harnesses: list[str], choices: Choices) -> str | None:
    if choices.minimal is None:
        return _MINIMAL if _MINIMAL in harnesses else choices.held_out
    if choices.minimal not in harnesses:
        hint = suggest(choices.minimal, harnesses)
        raise InputError(f"No episode ran under the minimal harness {choices.minimal!r}. {hint}")
    return choices.minimal


def _level(arm: str, harness: str, cell: Json, excluded: int) -> Json:
    rate, tasks = cell["rate_pct"], cell["tasks"] or 0
    status = "no_common_tasks" if rate is None else "measured"
    return {
        "arm": arm,
        "harness": harness,
        "status": status if cell["unmeasurable"] is None else "not_measurable",
        "reason": cell["unmeasurable"],
        "rate_pct": rate,
        "tasks": tasks,
        "episodes": cell["episodes"] or 0,
        "own_rate_pct": cell["own_rate_pct"],
        "own_tasks": cell["own_tasks"] or 0,
        "full_roster_pct": rate * tasks / (tasks + excluded) if excluded and rate is not None else None,
        "planned": cell["planned"],
        "graded": cell["graded"],
        "coverage_pct": 100 * cell["graded"] / cell["planned"],
        "retries": cell["retries"],
        "flip_pct": cell["flip_pct"],
        "flip_tasks": cell["flip_tasks"] or 0,
    }


def _margins(levels: list[Json], arms: list[str], harnesses: list[str], source: list[str]) -> Json:
    """Row means and both ratios leave the held-out harness out, as Table 1 does."""
    rate = {(level["arm"], level["harness"]): level["rate_pct"] for level in levels}
    rows = {arm: margin_mean(rate.get((arm, harness)) for harness in source) for arm in arms}
    columns = {harness: margin_mean(rate.get((arm, harness)) for arm in arms) for harness in harnesses}
    return {
        "row_means_pct": rows,
        "column_means_pct": columns,
        "column_tasks": {
            harness: max(level["tasks"] for level in levels if level["harness"] == harness)
            for harness in harnesses
        },
        "ragged": any(
            rate.get((arm, harness)) is None
            for arm, harness in itertools.product(arms, source)
            if rows[arm] is not None and columns[harness] is not None
        ),
        "harness_ratio": spread_ratio(columns[harness] for harness in source),
        "recipe_ratio": spread_ratio(rows.values()),
    }


def _seeds(outcomes: pl.DataFrame) -> dict[str, list[int]]:
    seeded = (
        outcomes.drop_nulls("seed").group_by("arm", maintain_order=True).agg(pl.col("seed").unique().sort())
    )
    return dict(seeded.iter_rows())
