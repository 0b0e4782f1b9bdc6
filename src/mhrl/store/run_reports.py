"""Read SWE-bench run reports, the `MODEL.RUN_ID.json` files that the official harness ends with."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from mhrl.episode import Verdict
from mhrl.errors import InputError
from mhrl.settings import read_text

UNNAMED = "unnamed"
_VERDICTS = {
    "resolved_ids": Verdict.RESOLVED,
    "unresolved_ids": Verdict.UNRESOLVED,
    "empty_patch_ids": Verdict.NO_PATCH,
    # A report does not tell a failed container from a patch that did not apply.
    "error_ids": Verdict.INFRA_ERROR,
}
_UNSUBMITTED = "incomplete_ids"
_ERROR = "the run report lists them in error_ids"


@dataclass(frozen=True)
class RunReports:
    outcomes: pl.DataFrame
    unsubmitted: dict[tuple[str, str], int]
    """By arm and harness: the tasks of the data set for which it had no prediction."""


def is_run_report(path: Path) -> bool:
    return path.suffix.lower() == ".json" and '"resolved_ids"' in read_text(path)


def read_run_reports(paths: Sequence[Path], arms: Sequence[str], harnesses: Sequence[str]) -> RunReports:
    """A report names neither arm nor harness. Reports that are given the same two are separate attempts."""
    stems = [path.stem for path in paths]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("One run report is named twice, and would count as two attempts. Name it once.")
    cells = list(
        zip(_each("arm", arms, stems), _each("harness", harnesses, [UNNAMED] * len(paths)), strict=True)
    )
    if not arms and len(set(cells)) < len(cells):
        raise InputError("Two run reports have the same file name. Give --arm once for each.")
    rows, absent = [], dict[tuple[str, str], set[str]]()
    for path, cell in zip(paths, cells, strict=True):
        lists = _lists(path)
        rows += [
            (task, *cell, verdict.value, verdict.reward)
            for key, verdict in _VERDICTS.items()
            for task in lists[key]
        ]
        absent.setdefault(cell, set()).update(lists[_UNSUBMITTED])
    for task, arm, harness, *_ in rows:
        absent[arm, harness].discard(task)
    schema = dict.fromkeys(["task", "arm", "harness", "verdict"], pl.String) | {"reward": pl.Float64}
    outcomes = pl.DataFrame(rows, schema, orient="row").with_columns(reason=pl.lit(_ERROR))
    return RunReports(outcomes, {cell: len(tasks) for cell, tasks in absent.items()})


def _each(option: str, names: Sequence[str], defaults: list[str]) -> Sequence[str]:
    if len(names) not in (0, 1, len(defaults)) or not all(name.strip() for name in names):
        raise InputError(f"Give --{option} a name once, or once for each of the {len(defaults)} run reports.")
    return [*names] * len(defaults) if len(names) == 1 else names or defaults


def _lists(path: Path) -> dict[str, list[str]]:
    try:
        report = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a SWE-bench run report, which is one JSON object: {error}."
        ) from error
    lists: dict[str, Any] = {key: [] for key in ("empty_patch_ids", "error_ids", _UNSUBMITTED)}
    lists |= report if isinstance(report, dict) else {}
    listed_in: dict[str, str] = {}
    for key in (*_VERDICTS, _UNSUBMITTED):
        tasks = lists.get(key)
        if not isinstance(tasks, list) or not all(isinstance(task, str) for task in tasks):
            raise InputError(f"{path} is not a SWE-bench run report: it needs a list of tasks as {key!r}.")
        for task in tasks:
            if task in listed_in:
                raise InputError(f"{path}: {task!r} is in {listed_in[task]} and again in {key}. Remove one.")
            listed_in[task] = key
    if all(key == _UNSUBMITTED for key in listed_in.values()):
        raise InputError(f"{path} has no outcomes: none of its predictions was for a task of the data set.")
    return lists
