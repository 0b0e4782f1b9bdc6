"""What the browser keeps in memory of a run, so that a click does not read the whole ledger."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import polars as pl

from mhrl.analysis.coverage import cell_coverage
from mhrl.store.ledger import FILE_NAME
from mhrl.store.run import ACTIONS_FILE, EVALUATE, open_run

_REST = 20
"""Reading holds up a driver's writes, so each reading is followed by a rest that many times as long."""


@dataclass(frozen=True)
class Index:
    folder: Path
    outcomes: pl.DataFrame
    advantages: pl.DataFrame
    facts: dict[str, Any] | None
    _changed: list[int]
    _good_until: float

    @classmethod
    def read(cls, folder: Path) -> Self:
        changed = _last_changes(folder)
        with open_run(folder) as run:
            started = time.monotonic()
            outcomes = run.outcomes.with_columns(pl.col("verdict").fill_null("pending"))
            good_until = started + (1 + _REST) * (time.monotonic() - started)
            return cls(folder, outcomes, run.advantages, run.facts, changed, good_until)

    def refreshed(self) -> Self:
        if time.monotonic() < self._good_until or _last_changes(self.folder) == self._changed:
            return self
        return self.read(self.folder)

    def unmeasurable(self) -> dict[tuple[str, str], str]:
        """By arm and harness: why the report leaves that cell out."""
        unfit = (self.facts or {}).get("not_measurable", [])
        cells = cell_coverage(self.outcomes.filter(stage=EVALUATE), unfit).drop_nulls("unmeasurable")
        return {(arm, name): why for arm, name, why in cells.select("arm", "harness", "unmeasurable").rows()}


def _last_changes(folder: Path) -> list[int]:
    paths = folder / FILE_NAME, folder / ACTIONS_FILE
    return [path.stat().st_mtime_ns for path in paths if path.is_file()]
