"""Text in a CSV file. A cell that a spreadsheet would take for a formula gets an apostrophe."""

import polars as pl


def guarded(text: pl.Expr) -> pl.Expr:
    """`read_outcomes` takes the apostrophe off again. One that was already there is doubled, and so kept."""
    return text.str.replace(r"^('*[=+\-@\t\r])", "'$1")
