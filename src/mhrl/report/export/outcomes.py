"""The outcome table, as `mhrl report` and `mhrl credit` read it: one row per planned episode."""

import shlex
from collections.abc import Callable
from pathlib import Path

import polars as pl

from mhrl.errors import InputError
from mhrl.files import staged_file
from mhrl.report.export.job import Job, Written
from mhrl.report.spreadsheet import guarded
from mhrl.report.text import count
from mhrl.store.run import COLLECT, EVALUATE

_WRITERS: dict[str, Callable[[pl.DataFrame, Path], object]] = {
    ".csv": lambda table, path: table.with_columns(guarded(pl.col(pl.String))).write_csv(path),
    ".jsonl": pl.DataFrame.write_ndjson,
    ".parquet": pl.DataFrame.write_parquet,
}
_FIRST = ("task", "harness", "arm", "seed", "attempt", "verdict", "reward")


def write(job: Job) -> Written:
    if not (writer := _WRITERS.get(job.out.suffix.lower())):
        raise InputError(f"{job.out} must end in one of {', '.join(_WRITERS)}, which sets its format.")
    table = job.chosen(job.planned)
    if job.stage == COLLECT and not job.wanted.keys() & {"arm", "seed"}:
        table = _first_collection(job, table)
    if job.stage == EVALUATE:
        table = _measurable(job, table)
        if (held_out := (job.run.facts or {}).get("held_out", "")) in table["harness"].unique().to_list():
            job.notes.append(f"For the run's contrasts, report it with --held-out {shlex.quote(held_out)}.")
    if ungraded := table["reward"].null_count():
        job.notes.append(f"Not graded, and so with no reward: {count(ungraded, 'episode')}.")
    with staged_file(job.out) as path:
        writer(table.select(*_FIRST, pl.exclude(*_FIRST, "stage")), path)
    return Written(len(table), "episode")


def _first_collection(job: Job, table: pl.DataFrame) -> pl.DataFrame:
    """A later round is a corpus of its own. A credit rule would pool it with the first."""
    if later := table.drop_nulls("seed")["arm"].unique(maintain_order=True).to_list():
        job.notes.append(f"Left out, until chosen with --arm and --seed: {', '.join(map(repr, later))}.")
    return table.filter(pl.col("seed").is_null())


def _measurable(job: Job, table: pl.DataFrame) -> pl.DataFrame:
    """A cell whose preflight failed never ran, and its empty rows would fail the coverage gate."""
    for cell in (job.run.facts or {}).get("not_measurable", []):
        inside = (table["arm"] == cell["arm"]) & (table["harness"] == cell["harness"])
        if inside.any() and not table.filter(inside)["reward"].count():
            job.notes.append(f"Left out as not measurable: {cell['arm']!r} under {cell['harness']!r}.")
            table = table.filter(~inside)
    return table
