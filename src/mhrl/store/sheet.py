"""An outcome file as cells of text, whichever its format, each row with the number that an editor shows."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TextIO

import msgspec
import polars as pl

from mhrl.errors import InputError
from mhrl.store.columns import from_rows

KNOWN = (
    *("task", "harness", "arm", "seed", "attempt", "reward", "verdict", "ending", "has_patch"),
    *("inline_reward", "retries", "action_labels"),
)
EMPTY = ("", "na", "n/a", "#n/a", "nan", "null", "none")
HEADER_WITHIN = 30
"""How many rows of a CSV file are searched for the header."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    cells: pl.DataFrame
    rows: pl.Series
    """The number of each row as the user's editor shows it."""

    def text(self, column: str) -> pl.Series:
        if column not in self.cells.columns:
            return pl.Series(column, [None] * len(self.cells), pl.String)
        return self.cells[column]

    def words(self, column: str) -> pl.Series:
        """The column in lower case, with null for each way of writing "no value"."""
        return self.text(column).str.to_lowercase().replace(EMPTY, None)

    def refuse(self, bad: pl.Series, column: str, problem: str) -> None:
        if bad.any():
            first = bad.arg_true()[0]
            value = self.text(column)[first]
            subject = column if value is None else f"{column} {value[:80]!r}"
            count = f" {bad.sum()} rows have this fault." if bad.sum() > 1 else ""
            raise InputError(f"{self.path}, row {self.rows[first]}: {subject} {problem}.{count}")


def read_sheet(path: Path) -> Sheet:
    return _without_padding(_load(path))


def _load(path: Path) -> Sheet:
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _parquet(path)
        with path.open(encoding="utf-8-sig") as file:
            return (_json_lines if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _csv)(
                path, file
            )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 CSV, JSON Lines or Parquet.") from error


def _parquet(path: Path) -> Sheet:
    try:
        cells = pl.read_parquet(path.read_bytes())
        cells.columns = _header(path, cells.columns)
        cells = cells.with_columns(pl.col(name).cast(pl.String) for name in KNOWN if name in cells.columns)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path} is not a Parquet table of outcomes: {error}") from error
    return Sheet(path, cells, pl.Series(range(1, len(cells) + 1)))


def _json_lines(path: Path, file: TextIO) -> Sheet:
    header = cache(partial(_header, path))
    rows, parts = list[int](), [pl.DataFrame()]
    for batch in itertools.batched(
        ((n, line) for n, line in enumerate(file, 1) if line.strip()), 20_000, strict=False
    ):
        records = []
        for number, line in batch:
            try:
                record = json.loads(line)
            except ValueError as error:
                raise InputError(
                    f"{path}, row {number}: not JSON. Write one JSON object per line."
                ) from error
            if not isinstance(record, dict):
                raise InputError(f"{path}, row {number}: not an object. Write one JSON object per line.")
            records.append(dict(zip(header(tuple(record)), map(_cell, record.values()), strict=True)))
            rows.append(number)
        names = dict.fromkeys(itertools.chain.from_iterable(records))
        parts.append(
            pl.DataFrame([pl.Series(name, [each.get(name) for each in records], pl.String) for name in names])
        )
    return Sheet(path, pl.concat(parts, how="diagonal"), pl.Series(rows))


def _cell(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else msgspec.json.encode(value).decode()


def _csv(path: Path, file: TextIO) -> Sheet:
    csv.field_size_limit(2**31 - 1)  # A column may hold whole patches.
    start = list(itertools.islice(file, HEADER_WITHIN))
    delimiter, header_row = _find_header(start)
    records = _numbered_records(path, itertools.chain(start, file), delimiter)
    labels = next((record for number, record in records if number == header_row), [])
    names = _header(path, labels)

    def padded(number: int, record: list[str]) -> tuple[object, ...]:
        if len(record) > len(names) and "".join(record[len(names) :]).strip():
            raise InputError(
                f"{path}, row {number}: {len(record)} cells under a header of {len(names)}. "
                f"Put quotation marks around a value that holds {delimiter!r}."
            )
        return *record[: len(names)], *[""] * (len(names) - len(record))

    cells = from_rows(itertools.starmap(padded, records), dict.fromkeys(names, pl.String))
    unnamed = [name for name, label in zip(names, labels, strict=True) if not label.strip()]
    cells = cells.drop(name for name in unnamed if (cells[name].str.strip_chars() == "").all())
    # An apostrophe keeps a spreadsheet from taking a name for a formula, and is no part of the name.
    cells = cells.with_columns(pl.all().str.replace(r"^'('*[=+\-@\t\r])", "$1"))
    return Sheet(path, cells, pl.int_range(len(cells), eager=True) + header_row + 1)


def _numbered_records(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    number = 0
    try:
        for number, record in enumerate(_records(lines, delimiter, strict=True), 1):
            yield number, record
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: {error}. Check its quotation marks.") from error


def _records(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(start: list[str]) -> tuple[str, int]:
    """The delimiter and the row number that show the most of our column names; the earliest on a tie."""
    known = {
        (delimiter, number): len({cell.strip().lower() for cell in record}.intersection(KNOWN))
        for delimiter in ",;\t|"
        for number, record in enumerate(_records(start, delimiter), 1)
    }
    return max(known, key=known.__getitem__, default=(",", 1))


def _header(path: Path, labels: Sequence[str]) -> list[str]:
    """Our own columns in lower case, the user's as they are, and a name for each that has none."""
    names: list[str] = []
    for number, label in enumerate(map(str.strip, labels), 1):
        ours = re.sub(r"[\s-]+", "_", label.lower())
        name = ours if ours in KNOWN else label or f"column_{number}"
        if name in names:
            raise InputError(f"{path} has two columns called {name!r}. Remove or rename one.")
        names.append(name)
    return names


def _without_padding(sheet: Sheet) -> Sheet:
    """Strip each cell, and drop the rows that are then empty."""
    cells = sheet.cells.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    if not cells.is_empty():
        filled = cells.select(pl.any_horizontal(pl.nth(range(cells.width)).is_not_null())).to_series()
        if filled.any():
            return Sheet(sheet.path, cells.filter(filled), sheet.rows.filter(filled))
    raise InputError(f"{sheet.path} has no outcomes. It needs a header and one row per episode.")
