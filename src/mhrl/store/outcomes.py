"""Read an outcome table. Every format becomes cells of text, which one set of rules then checks."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from mhrl.episode import Action, Verdict
from mhrl.errors import InputError, suggest

KNOWN = (
    *("task", "harness", "arm", "seed", "attempt", "reward", "verdict", "ending", "has_patch"),
    *("inline_reward", "retries", "action_labels"),
)
EPISODE = ("arm", "seed", "harness", "task", "attempt")
EMPTY = ("", "na", "n/a", "#n/a", "nan", "null", "none")
TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}
HEADER_WITHIN = 30
"""How many rows of a CSV file are searched for the header."""


@dataclass(frozen=True)
class _Sheet:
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


def read_outcomes(path: Path, *, partial_credit: bool = False) -> pl.DataFrame:
    """The table at `path`, in its own row order, with `task`, `harness`, `seed`, `attempt` and `reward`.

    A null reward is an ungraded episode. `partial_credit` admits rewards between 0 and 1, which a credit rule
    can use and a solve rate cannot.
    """
    sheet = _without_padding(_load(path))
    _require_columns(sheet)
    verdicts = _snake_case(sheet.words("verdict"))
    columns = [
        *(_names(sheet, column) for column in ("task", "harness", "arm") if column in sheet.cells.columns),
        _integers(sheet, "seed"),
        _integers(sheet, "attempt"),
        _rewards(sheet, verdicts, partial_credit),
    ]
    optional = [verdicts, _snake_case(sheet.words("ending")), _flags(sheet, "has_patch")]
    optional += [_score(sheet, "inline_reward", partial_credit), _integers(sheet, "retries"), _turns(sheet)]
    columns += [column for column in optional if column.name in sheet.cells.columns]
    columns += [_typed(column) for column in sheet.cells.drop(KNOWN, strict=False)]
    table = pl.DataFrame(columns)
    _refuse_duplicates(sheet, table)
    return table


def _load(path: Path) -> _Sheet:
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _parquet(path)
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 CSV, JSON Lines or Parquet.") from error
    return (
        _json_lines(path, text) if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _csv(path, text)
    )


def _parquet(path: Path) -> _Sheet:
    try:
        cells = pl.read_parquet(path.read_bytes())
        cells.columns = _header(path, cells.columns)
        cells = cells.with_columns(pl.col(name).cast(pl.String) for name in KNOWN if name in cells.columns)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path} is not a Parquet table of outcomes: {error}") from error
    return _Sheet(path, cells, pl.Series(range(1, len(cells) + 1)))


def _json_lines(path: Path, text: str) -> _Sheet:
    records: dict[int, dict[str, str | None]] = {}
    headers: dict[tuple[str, ...], list[str]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            raise InputError(f"{path}, row {number}: not JSON. Write one JSON object per line.") from error
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {number}: not an object. Write one JSON object per line.")
        if (keys := tuple(record)) not in headers:
            headers[keys] = _header(path, keys)
        cells = (
            cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in record.values()
        )
        records[number] = dict(zip(headers[keys], cells, strict=True))
    names = dict.fromkeys(itertools.chain.from_iterable(headers.values()))
    columns = [
        pl.Series(name, [record.get(name) for record in records.values()], pl.String) for name in names
    ]
    return _Sheet(path, pl.DataFrame(columns), pl.Series(list(records)))


def _csv(path: Path, text: str) -> _Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a column may hold whole patches
    delimiter, header_row = _find_header(text)
    reader = enumerate(_records(text, delimiter, strict=True), 1)
    records: dict[int, list[str]] = {}
    try:
        for number, record in reader:
            records[number] = record
    except csv.Error as error:
        raise InputError(f"{path}, row {len(records) + 1}: {error}. Check its quotation marks.") from error
    labels = records.get(header_row, [])
    names = _header(path, labels)
    body = dict(itertools.islice(records.items(), header_row, None))
    for number, record in body.items():
        if len(record) > len(names) and "".join(record[len(names) :]).strip():
            raise InputError(
                f"{path}, row {number}: {len(record)} cells under a header of {len(names)}. "
                f"Put quotation marks around a value that holds {delimiter!r}."
            )
        record += [""] * (len(names) - len(record))
    columns = [
        pl.Series(name, [record[index] for record in body.values()], pl.String)
        for index, name in enumerate(names)
        if labels[index].strip() or any(record[index].strip() for record in body.values())
    ]
    # An apostrophe keeps a spreadsheet from taking a name for a formula, and is no part of the name.
    cells = pl.DataFrame(columns).with_columns(pl.all().str.replace(r"^'('*[=+\-@\t\r])", "$1"))
    return _Sheet(path, cells, pl.Series(list(body)))


def _records(text: str, delimiter: str, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(text: str) -> tuple[str, int]:
    """The delimiter and the row number that show the most of our column names; the earliest on a tie."""
    start = "".join(itertools.islice(io.StringIO(text), HEADER_WITHIN))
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


def _without_padding(sheet: _Sheet) -> _Sheet:
    """Strip each cell, and drop the rows that are then empty."""
    cells = sheet.cells.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    if not cells.is_empty():
        filled = cells.select(pl.any_horizontal(pl.nth(range(cells.width)).is_not_null())).to_series()
        if filled.any():
            return _Sheet(sheet.path, cells.filter(filled), sheet.rows.filter(filled))
    raise InputError(f"{sheet.path} has no outcomes. It needs a header and one row per episode.")


def _require_columns(sheet: _Sheet) -> None:
    found = sheet.cells.columns
    for choices in (("task",), ("harness",), ("verdict", "reward")):
        if not set(choices).intersection(found):
            raise InputError(
                f"{sheet.path} has no {' or '.join(map(repr, choices))} column; its columns are "
                f"{', '.join(repr(name[:40]) for name in found[:20])}. Add it, or rename the one that holds "
                "it."
            )


def _names(sheet: _Sheet, column: str) -> pl.Series:
    names = sheet.text(column)
    sheet.refuse(names.is_null(), column, "is empty. Every episode needs one")
    if column == "task":
        return names
    # "Aider" and "aider" would otherwise split one harness into two groups.
    folded = pl.col(column).str.normalize("NFKC").str.to_lowercase()
    return sheet.cells.select(pl.col(column).first().over(folded)).to_series()


def _snake_case(words: pl.Series) -> pl.Series:
    return words.str.replace_all(r"[\s-]+", "_")


def _integers(sheet: _Sheet, column: str) -> pl.Series:
    words = sheet.words(column)
    # pandas writes 17.0 once a column of integers has a gap.
    integers = words.str.replace(r"[.,]0{1,2}$", "").cast(pl.Int64, strict=False)
    sheet.refuse(integers.is_null() & words.is_not_null(), column, "is not a whole number")
    return integers


def _numbers(words: pl.Series) -> pl.Series:
    return words.replace(TRUTH).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _flags(sheet: _Sheet, column: str) -> pl.Series:
    words = sheet.words(column)
    numbers = _numbers(words)
    sheet.refuse(
        words.is_not_null() & ~numbers.is_in([0.0, 1.0]).fill_null(False), column, "is not true or false"
    )
    return numbers == 1


def _turns(sheet: _Sheet) -> pl.Series:
    words, action = sheet.words("action_labels").str.replace_all(r"\s+", " "), f"({'|'.join(Action)})"
    problem = f"is not a list of turns, as in 'search edit+test'. The actions are {', '.join(Action)}"
    sheet.refuse(~words.str.contains(f"^{action}([ +]{action})*$").fill_null(True), "action_labels", problem)
    return words


def _score(sheet: _Sheet, column: str, partial_credit: bool) -> pl.Series:
    words = sheet.words(column)
    given = _numbers(words)
    valid = given.is_between(0, 1) if partial_credit else given.is_in([0.0, 1.0])
    allowed = "a number from 0 to 1" if partial_credit else "0 or 1"
    problem = f"is not {allowed}. Leave the reward empty for an infrastructure error"
    sheet.refuse(words.is_not_null() & ~valid.fill_null(False), column, problem)
    return given


def _rewards(sheet: _Sheet, verdicts: pl.Series, partial_credit: bool) -> pl.Series:
    given = _score(sheet, "reward", partial_credit)
    reward_of = {verdict.value: verdict.reward for verdict in Verdict}
    unknown = ~verdicts.is_in(list(reward_of)).fill_null(True)
    if unknown.any():
        hint = suggest(verdicts.filter(unknown)[0], reward_of)
        sheet.refuse(unknown, "verdict", f"is unknown ({hint})")
    classified = verdicts.replace_strict(reward_of, default=None, return_dtype=pl.Float64)
    # A 0 beside an infrastructure error is common in other tools' tables. It passes, and is not counted.
    sheet.refuse(
        (given != classified).fill_null(False), "reward", "contradicts the verdict. Correct one of them"
    )
    return classified.zip_with(verdicts.is_not_null(), given).alias("reward")


def _typed(column: pl.Series) -> pl.Series:
    """A user's own column as numbers if every cell is one, so that their rule can compute with it."""
    if column.dtype == pl.String:
        for dtype in (pl.Int64, pl.Float64):
            numbers = column.cast(dtype, strict=False)
            if numbers.null_count() == column.null_count():
                return numbers
    return column


def _refuse_duplicates(sheet: _Sheet, table: pl.DataFrame) -> None:
    """Without an attempt number, equal rows are separate attempts."""
    episode = [name for name in EPISODE if name in table.columns]
    numbered = table.select(*episode, row=sheet.rows).drop_nulls("attempt")
    repeats = numbered.with_columns(first=pl.col("row").first().over(episode)).filter(
        pl.col("row") != pl.col("first")
    )
    if not repeats.is_empty():
        repeat = repeats.row(0, named=True)
        named = ", ".join(f"{name} {repeat[name]!r}" for name in episode if repeat[name] is not None)
        raise InputError(
            f"{sheet.path}, row {repeat['row']}: a duplicate of row {repeat['first']} ({named}). "
            "Remove it, or give it its own attempt number."
        )
