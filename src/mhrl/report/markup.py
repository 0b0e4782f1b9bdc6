"""A table as Markdown, LaTeX and CSV. Each format has its own way to keep a name from acting as markup."""

import re
from collections.abc import Callable

import polars as pl

from mhrl.report.spreadsheet import guarded
from mhrl.report.tables.table import Table
from mhrl.report.text import ABSENT, Number, printable

_FACTS = ["Item", "Value"]
_STAR = "A star marks an adjusted t interval, as too few tasks differ for a bootstrap."
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    # After the \\ of a row, a bracket or a star would be an argument. A backquote would form ligatures.
    | {char: f"{{{char}}}" for char in "[*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}"}
    | {"−": "$-$", "–": r"\textendash{}", "×": r"$\times$", "÷": r"$\div$", "±": r"$\pm$", "Δ": r"$\Delta$"}
)


def _note(table: Table) -> str:
    """On the page, the star is explained once for all tables."""
    starred = any(isinstance(cell, Number) and cell.endswith("*") for row in table.rows for cell in row)
    return f"{table.note} {_STAR * starred}".strip()


def markdown(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(_markdown_text, cells))} |"

    header = table.header or _FACTS
    rule = "|" + "".join("---|" if index < table.text_columns else "--:|" for index in range(len(header)))
    grid = "\n".join([line(header), rule, *map(line, table.rows)])
    return (
        "\n\n".join(filter(None, [f"**{_markdown_text(table.title)}**", grid, _markdown_text(_note(table))]))
        + "\n"
    )


def _markdown_text(text: str) -> str:
    """The last three alternatives would start a link in GitHub's dialect."""
    return re.sub(r"[\\`*_\[\]<>|&~$]|:(?=//)|(?<=www)\.|@(?=\w+\.)", r"\\\g<0>", printable(text))


def latex(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(map(_latex_text, cells)) + r" \\"

    header = table.header or _FACTS
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_latex_text(f'{table.title}. {_note(table)}'.strip())}}}",
        rf"\label{{tab:{table.name}}}",
        rf"\begin{{tabular}}{{{('l' * table.text_columns).ljust(len(header), 'r')}}}",
        *(r"\toprule", line(header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(_LATEX))


def csv(table: Table) -> str:
    """Numbers are plain and unrounded, and an interval takes two columns."""
    columns = []
    for name, cells in zip(table.header or _FACTS, zip(*table.rows, strict=True), strict=True):
        intervals = any(isinstance(cell, Number) and len(cell.values) > 1 for cell in cells)
        for index, end in enumerate([", low", ", high"] if intervals else [""]):
            columns.append([(name + end, None), *(_split(cell, index) for cell in cells)])
    schema = dict.fromkeys(["text", "number"], pl.String)
    stacked = pl.DataFrame([cell for column in columns for cell in column], schema, orient="row")
    safe = stacked.select(pl.coalesce("number", guarded(pl.col("text"))))
    return safe.unstack(step=len(columns[0])).write_csv(include_header=False, include_bom=True)


def _split(cell: str, index: int) -> tuple[str | None, str | None]:
    if isinstance(cell, Number):
        return None, f"{cell.values[index]:.10g}"
    return None if cell in ("", ABSENT) else cell, None


FORMATS: dict[str, Callable[[Table], str]] = {"md": markdown, "tex": latex, "csv": csv}
