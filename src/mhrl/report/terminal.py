"""The documents in a terminal. Every string passes through `_text`, so none acts as markup or an escape."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from mhrl.report import prose
from mhrl.report.tables import checks, contrasts, levels, provenance, signal
from mhrl.report.tables.table import Table
from mhrl.report.text import count, listing, printable

FIGURES_WIDTH = 64
"""What is left of 80 characters beside the arm. A wider matrix continues below."""
HEADER_WIDTH = 20
OMISSIONS_SHOWN = 5


def report_view(document: dict[str, Any]) -> RenderableType:
    blocks: list[RenderableType] = [Group(_text(prose.title(document), "bold"), _text(prose.scope(document)))]
    blocks += [_text(sentence) for sentence in document["summary"]]
    matrices = levels.matrix(document), levels.full_roster(document)
    blocks += [strip for table in matrices if table.rows for strip in _in_strips(table)]
    shown = [
        *(
            contrasts.contrasts(document, profile).without(contrasts.CORRECTION)
            for profile in ("held_out", "source")
        ),
        *(signal.audit(document), signal.identity(document), checks.inline_reward(document)),
        *(provenance.usage(document), provenance.versions(document), provenance.provenance(document)),
    ]
    blocks += [_table(table) for table in shown if table.rows]
    blocks += [_first_rows(table) for table in checks.omissions(document) if table.rows]
    blocks += [_text(note, "dim") for note in document["notes"]]
    return _spaced(blocks)


def credit_view(document: dict[str, Any]) -> RenderableType:
    scope = (
        f"{document['graded_episodes']:,} of {count(document['episodes'], 'episode')} graded. "
        f"Kept for their mixed outcomes: {document['kept_tasks']:,} of {count(document['tasks'], 'task')}, "
        f"with {count(document['kept_episodes'], 'episode')}."
    )
    blocks: list[RenderableType] = [Group(_text(f"Credit: {document['rule']}", "bold"), _text(scope))]
    if len(document["pooled_arms"]) > 1:
        blocks.append(_text(f"The arms {listing(document['pooled_arms'])} were pooled as one corpus."))
    if document["kept_tasks"]:
        blocks += [_table(table) for table in signal.credit_tables(document)]
    else:
        blocks.append(
            _text("No task has mixed outcomes, so every advantage is 0 and there is nothing to learn.")
        )
    return _spaced([*blocks, _text("--json gives the advantage of each row.", "dim")])


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def _spaced(blocks: list[RenderableType]) -> Group:
    return Group(*[part for block in blocks for part in (Text(), block)][1:])


def _table(table: Table) -> RenderableType:
    grid = RichTable(
        box=box.SIMPLE_HEAD,
        show_header=bool(table.header),
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for index, name in enumerate(table.header or [""] * len(table.rows[0])):
        words = index < table.text_columns
        # Names give way to figures when the terminal is narrow, and fold rather than being cut.
        width = None if words else _figure_width(table, index)
        grid.add_column(_text(name), justify="left" if words else "right", overflow="fold", width=width)
    for row in table.rows:
        grid.add_row(*map(_text, row))
    return Group(_text(table.title, "bold"), grid, *[_text(table.note, "dim")] * bool(table.note))


def _figure_width(table: Table, index: int) -> int:
    longest_word = max(map(cell_len, printable(table.header[index]).split()), default=0)
    return max(min(longest_word, HEADER_WIDTH), *(len(row[index]) for row in table.rows))


def _in_strips(table: Table) -> Iterator[RenderableType]:
    strips: list[list[int]] = [[]]
    for index in range(1, len(table.header)):
        if sum(_figure_width(table, column) + 2 for column in [*strips[-1], index]) > FIGURES_WIDTH:
            strips.append([])
        strips[-1].append(index)
    for strip in strips:
        title = table.title if strip is strips[0] else f"{table.title}, continued"
        yield _table(replace(table.select([0, *strip]), title=title, note=table.note * (strip is strips[-1])))


def _first_rows(table: Table) -> RenderableType:
    shown = _table(replace(table, rows=table.rows[:OMISSIONS_SHOWN]))
    hidden = len(table.rows) - OMISSIONS_SHOWN
    return Group(shown, _text(f"and {hidden:,} more, listed in report.html", "dim")) if hidden > 0 else shown
