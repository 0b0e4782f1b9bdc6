"""Export a run: check the request, name the output, and hand both to the format."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from mhrl.errors import InputError, suggest
from mhrl.progress import Progress, silent
from mhrl.report.export import atif, outcomes, predictions, tokens
from mhrl.report.export.job import Job, Written, file_name
from mhrl.store.run import COLLECT, EVALUATE, open_run


class Format(NamedTuple):
    write: Callable[[Job], Written]
    suffix: str
    """Of the default output. A folder has none."""
    stage: str = EVALUATE


FORMATS = {
    "predictions": Format(predictions.write, ""),
    "atif": Format(atif.write, ""),
    "outcomes": Format(outcomes.write, ".csv"),
    "tokens": Format(tokens.write, ".parquet", COLLECT),
}


def export_run(
    folder: Path,
    format: str,
    out: Path | None = None,
    *,
    stage: str | None = None,
    arm: Sequence[str] = (),
    harness: Sequence[str] = (),
    seed: Sequence[int] = (),
    attempt: Sequence[int] = (),
    progress: Progress = silent,
) -> dict[str, Any]:
    """Write the episodes that have one of the given values in each of `arm` to `attempt`."""
    if format not in FORMATS:
        raise InputError(f"There is no format {format!r}. {suggest(format, FORMATS)}")
    write, suffix, usual = FORMATS[format]
    given: dict[str, Any] = {"arm": arm, "seed": seed, "harness": harness, "attempt": attempt}
    wanted = {name: values for name, v in given.items() if (values := [v] if isinstance(v, str | int) else v)}
    with open_run(folder) as run:
        stages = run.outcomes["stage"].unique(maintain_order=True).to_list()
        if not stages:
            raise InputError(f"{folder} has no episodes yet. `mhrl status {folder}` shows where it is.")
        if stage is not None and stage not in stages:
            raise InputError(f"{folder} has no stage {stage!r}. {suggest(stage, stages)}")
        words = [format, *([stage] if stage else [])]
        words += [v if isinstance(v, str) else f"{name}{v}" for name in wanted for v in wanted[name]]
        out = (out or _default_out(folder.resolve(), words, suffix)).absolute()
        job = Job(run, stage or (usual if usual in stages else stages[0]), wanted, out, progress)
        if run.facts is None:
            job.notes.append("The run has not finished.")
        try:
            written = write(job)
        except (OSError, pl.exceptions.ComputeError) as error:  # The second is Parquet's for a full disk.
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot write {out}: {reason}. Name another place with --out.") from error
    return {"format": format, "stage": job.stage, "out": str(out), **asdict(written), "notes": job.notes}


def _default_out(folder: Path, words: list[str], suffix: str) -> Path:
    """It names the choice, so that one export does not replace another, and is never in the run folder."""
    parent = folder.parent if Path.cwd().is_relative_to(folder) else Path()
    return parent / (file_name("-".join([folder.name, *words])) + suffix)
