"""What every format is given: the run, the episodes that the user chose, and where to write."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from mhrl.errors import InputError, suggest
from mhrl.files import staged_folder
from mhrl.keys import content_key
from mhrl.progress import Progress
from mhrl.report.text import count
from mhrl.store.run import Run

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Written:
    rows: int
    unit: str
    files: int = 1


@dataclass(frozen=True)
class Job:
    run: Run
    stage: str
    wanted: Mapping[str, Sequence[str | int]]
    """By column, the values to keep."""
    out: Path
    progress: Progress
    notes: list[str] = field(default_factory=list)
    """What the user has to know of the result."""

    @property
    def planned(self) -> pl.DataFrame:
        return self.run.outcomes.filter(stage=self.stage)

    def chosen(self, table: pl.DataFrame) -> pl.DataFrame:
        """Each value is looked for among the rows that the earlier columns leave."""
        among = f"the stage {self.stage}"
        for column, values in self.wanted.items():
            known = table[column].drop_nulls().unique(maintain_order=True).to_list()
            for value in values:
                if value not in known:
                    hint = suggest(str(value), map(str, known)) if known else f"Leave out --{column}."
                    raise InputError(f"There is no {column} {value!r} in {among}. {hint}")
            table = table.filter(pl.col(column).is_in(values))
            among += f", {column} {' or '.join(map(repr, values))}"
        return table

    def rollouts(self) -> pl.DataFrame:
        """The chosen episodes that have run. An empty stand-in for another would be scored as a failure."""
        chosen = self.chosen(self.planned)
        done = chosen.drop_nulls("ending")
        if done.is_empty():
            raise InputError(
                f"None of the chosen episodes of the stage {self.stage} has run. "
                f"`mhrl status {self.run.folder}` shows which have."
            )
        if missing := len(chosen) - len(done):
            self.notes.append(f"Left out: {count(missing, 'episode')} that did not run.")
        return done

    def each(self, table: pl.DataFrame) -> Iterator[Row]:
        self.progress("export", 0, len(table))
        for done, row in enumerate(table.iter_rows(named=True), 1):
            yield row
            self.progress("export", done, len(table))

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """It is never merged with another, whose old files would pass for part of this export."""
        if self.out.exists() and (self.out.is_file() or any(self.out.iterdir())):
            raise InputError(f"{self.out} already exists. Remove it, or name a new folder with --out.")
        with staged_folder(self.out, durable=False) as folder:
            yield folder


def file_name(name: str) -> str:
    """Safe as a part of a path. A name that has to change gets a hash, and so stays apart from others."""
    safe = re.sub(r"^[.-]|[^\w.-]", "_", name, flags=re.ASCII)[:80]
    return safe if safe == name else f"{safe}-{content_key(name)[:8]}"


def cell_name(row: Row) -> str:
    seed = [] if row["seed"] is None else [f"seed{row['seed']}"]
    return "+".join([file_name(row["arm"]), *seed, file_name(row["harness"])])
