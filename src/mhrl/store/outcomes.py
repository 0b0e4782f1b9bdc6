"""Read an outcome table: one set of rules checks the cells of every format."""

from pathlib import Path

import polars as pl

from mhrl.episode import Action, Verdict
from mhrl.errors import InputError, suggest
from mhrl.store.sheet import KNOWN, Sheet, read_sheet

EPISODE = ("arm", "seed", "harness", "task", "attempt")
TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}


def read_outcomes(path: Path, *, partial_credit: bool = False) -> pl.DataFrame:
    """The table at `path`, in its own row order, with `task`, `harness`, `seed`, `attempt` and `reward`.

    A null reward is an ungraded episode. `partial_credit` admits rewards between 0 and 1, which a credit rule
    can use and a solve rate cannot.
    """
    sheet = read_sheet(path)
    _require_columns(sheet)
    verdicts = _snake_case(sheet.words("verdict"))
    columns = [
        *(_names(sheet, column) for column in ("task", "harness", "arm") if column in sheet.cells.columns),
        _integers(sheet, "seed"),
        _integers(sheet, "attempt"),
        _rewards(sheet, verdicts, partial_credit),
    ]
    optional = [verdicts, _snake_case(sheet.words("ending")), _flags(sheet, "has_patch")]
    optional += [_inline_rewards(sheet), retries := _integers(sheet, "retries"), _turns(sheet)]
    sheet.refuse((retries < 0).fill_null(False), "retries", "is below 0")
    columns += [column for column in optional if column.name in sheet.cells.columns]
    columns += [_typed(column) for column in sheet.cells.drop(KNOWN, strict=False)]
    table = pl.DataFrame(columns)
    _refuse_duplicates(sheet, table)
    return table


def _require_columns(sheet: Sheet) -> None:
    found = sheet.cells.columns
    for choices in (("task",), ("harness",), ("verdict", "reward")):
        if not set(choices).intersection(found):
            raise InputError(
                f"{sheet.path} has no {' or '.join(map(repr, choices))} column; its columns are "
                f"{', '.join(repr(name[:40]) for name in found[:20])}. Add it, or rename the one that holds "
                "it."
            )


def _names(sheet: Sheet, column: str) -> pl.Series:
    names = sheet.text(column)
    sheet.refuse(names.is_null(), column, "is empty. Every episode needs one")
    if column == "task":
        return names
    # "Aider" and "aider" would otherwise split one harness into two groups.
    folded = pl.col(column).str.normalize("NFKC").str.to_lowercase()
    return sheet.cells.select(pl.col(column).first().over(folded)).to_series()


def _snake_case(words: pl.Series) -> pl.Series:
    return words.str.replace_all(r"[\s-]+", "_")


def _integers(sheet: Sheet, column: str) -> pl.Series:
    words = sheet.words(column)
    # pandas writes 17.0 once a column of integers has a gap.
    integers = words.str.replace(r"[.,]0{1,2}$", "").cast(pl.Int64, strict=False)
    sheet.refuse(integers.is_null() & words.is_not_null(), column, "is not a whole number")
    return integers


def _numbers(words: pl.Series) -> pl.Series:
    return words.replace(TRUTH).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _flags(sheet: Sheet, column: str) -> pl.Series:
    words = sheet.words(column)
    numbers = _numbers(words)
    sheet.refuse(
        words.is_not_null() & ~numbers.is_in([0.0, 1.0]).fill_null(False), column, "is not true or false"
    )
    return numbers == 1


def _turns(sheet: Sheet) -> pl.Series:
    words, action = sheet.words("action_labels").str.replace_all(r"\s+", " "), f"({'|'.join(Action)})"
    problem = f"is not a list of turns, as in 'search edit+test'. The actions are {', '.join(Action)}"
    sheet.refuse(~words.str.contains(f"^{action}([ +]{action})*$").fill_null(True), "action_labels", problem)
    return words


def _inline_rewards(sheet: Sheet) -> pl.Series:
    words = sheet.words("inline_reward")
    numbers = _numbers(words)
    sheet.refuse(words.is_not_null() & numbers.is_null(), "inline_reward", "is not a number, true or false")
    return numbers


def _rewards(sheet: Sheet, verdicts: pl.Series, partial_credit: bool) -> pl.Series:
    words = sheet.words("reward")
    given = _numbers(words)
    valid = given.is_between(0, 1) if partial_credit else given.is_in([0.0, 1.0])
    allowed = "a number from 0 to 1" if partial_credit else "0 or 1"
    problem = f"is not {allowed}. Leave the reward empty for an infrastructure error"
    sheet.refuse(words.is_not_null() & ~valid.fill_null(False), "reward", problem)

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


def _refuse_duplicates(sheet: Sheet, table: pl.DataFrame) -> None:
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
