"""Which cells may enter the analysis. A cell is one arm under one harness."""

from collections.abc import Mapping, Sequence

import polars as pl

from mhrl.episode import Ending, Verdict
from mhrl.errors import IntegrityError

CELL = ("arm", "harness")
GATE_PCT = 95
_CRASHED = "Every episode ended in a harness error with no patch."


def cell_coverage(outcomes: pl.DataFrame, unfit: Sequence[Mapping[str, str]]) -> pl.DataFrame:
    """Per cell: `planned` and `graded` episodes, their `retries`, and why it is `unmeasurable`, if it is.

    `unfit` gives the `arm`, `harness` and `reason` of each cell whose preflight failed. One that has graded
    episodes all the same, as from another seed, is left to the gate.
    """
    crashed, retries = pl.when(_never_ran(outcomes.columns)).then(pl.lit(_CRASHED)), pl.col("retries")
    cells = outcomes.group_by(CELL, maintain_order=True).agg(
        planned=pl.len(),
        graded=pl.col("reward").count(),
        retries=pl.when(retries.count() > 0).then(retries.sum()),
        unmeasurable=crashed,
    )
    reasons = pl.DataFrame(list(unfit), dict.fromkeys([*CELL, "reason"], pl.String))
    return (
        cells.join(reasons, on=CELL, how="left", maintain_order="left")
        .with_columns(unmeasurable=pl.coalesce(pl.when(graded=0).then("reason"), "unmeasurable"))
        .drop("reason")
    )


def without_crashed(outcomes: pl.DataFrame) -> pl.DataFrame:
    """Without the cells whose harness never ran. The table need not have arms."""
    if "ending" not in outcomes.columns:
        return outcomes
    return outcomes.filter(~_never_ran(outcomes.columns).over([name for name in CELL if name in outcomes]))


def _never_ran(columns: list[str]) -> pl.Expr:
    """Whether every episode of a cell ended in a harness error with no patch.

    Episodes with no ending say nothing either way, but no more of them are excused than the gate excuses.
    """
    if "ending" not in columns:
        return pl.lit(False)
    signs_of_patch = [pl.col("reward") > 0]
    if "has_patch" in columns:
        signs_of_patch.append(pl.col("has_patch").cast(pl.Boolean))
    if "verdict" in columns:
        signs_of_patch.append(pl.col("verdict").cast(pl.String) == Verdict.UNRESOLVED.value)
    ending = pl.col("ending").cast(pl.String)
    all_failed = (ending == Ending.HARNESS_ERROR.value).all() & _passes(ending.count(), pl.len())
    return all_failed & ~pl.any_horizontal(signs_of_patch).any()


def _passes(part: pl.Expr, whole: pl.Expr) -> pl.Expr:
    return 100 * part.cast(pl.Int64) >= GATE_PCT * whole.cast(pl.Int64)


def enforce_gate(outcomes: pl.DataFrame) -> None:
    """Stop if a cell is under 95% graded. Each seed is a checkpoint of its own, and must pass alone."""
    seed = ["seed"] if "seed" in outcomes.columns else []
    short = (
        outcomes.group_by(*CELL, *seed, maintain_order=True)
        .agg(planned=pl.len(), graded=pl.col("reward").count())
        .filter(~_passes(pl.col("graded"), pl.col("planned")))
    )
    if short.is_empty():
        return
    lines = []
    for cell in short.iter_rows(named=True):
        of_seed = "" if cell.get("seed") is None else f" (seed {cell['seed']})"
        share = 1000 * cell["graded"] // cell["planned"] / 10  # rounded down, so never shown as 95.0
        lines.append(
            f"  {cell['arm']!r}{of_seed} under {cell['harness']!r}: "
            f"{cell['graded']} of {cell['planned']} graded ({share}%)"
        )
    if "reason" in outcomes.columns:
        reasons = outcomes.filter(pl.col("reward").is_null())["reason"].drop_nulls().mode().sort()
        lines += [f"The most common cause: {reason}" for reason in reasons.head(1)]
    raise IntegrityError(
        f"No report: coverage is under {GATE_PCT}% in these cells.\n" + "\n".join(lines) + "\n"
        "Episodes rarely go missing at random, so run or grade the missing ones and report again."
    )
