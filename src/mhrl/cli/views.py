"""How each command's document looks in a terminal. rich is imported late, to keep `--help` quick."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer
lazy from rich import box
lazy from rich.console import Console, RenderableType
lazy from rich.filesize import decimal
lazy from rich.table import Table

from mhrl.api import Document
from mhrl.report.text import count, dollars, printable
lazy from mhrl.report.plan_view import plan_view
lazy from mhrl.report.terminal import credit_view, report_view

View = Callable[[Document], "Iterable[RenderableType]"]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
_REASONS_SHOWN = 20


def show(document: Document, view: View, as_json: bool, written: Path | None = None) -> None:
    if as_json:
        print(json.dumps(document, indent=2, allow_nan=False))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    for block in view(document):
        console.print(block)
    if written:
        print(f"\nWrote {written / 'report.html'}, and beside it report.json, tables and figures.")


def complain(message: str) -> None:
    print("mhrl: " + "\n".join(map(printable, message.splitlines())), file=sys.stderr)


def report(document: Document) -> Iterable[RenderableType]:
    yield report_view(document)


def credit(document: Document) -> Iterable[RenderableType]:
    yield credit_view(document)


def plan(document: Document) -> Iterable[RenderableType]:
    yield plan_view(document)


def export(document: Document) -> Iterable[RenderableType]:
    files = f" in {document['files']:,} files" * (document["files"] > 1)
    yield printable(f"Wrote {count(document['rows'], document['unit'])}{files} to {document['out']}")
    yield from map(printable, document["notes"])


def check(document: Document) -> Iterable[RenderableType]:
    tasks, work = document["tasks"], document["work"]
    yield "Ready. The model answers, the harnesses are installed and the sandbox works."
    yield f"Tasks: {tasks['train']} for training and {tasks['eval']} for evaluation."
    for task in document["excluded_tasks"]:
        yield printable(f"Excluded {task['task']}: {task['reason']}")
    yield from _not_measurable(document)
    rows = [(part["stage"], part["unit"], part["total"] - part["to_do"], part["to_do"]) for part in work]
    yield _table(["Stage", "Unit", "Reused", "To do"], rows, figures_from=2)
    left = Counter[str]()
    for part in work:
        left[part["unit"]] += part["to_do"]
    to_do = f"{count(left['episodes'], 'episode')} and {count(left['checkpoint'], 'checkpoint')}"
    yield printable(f"To do in {document['out']}: {to_do}.")


def status(document: Document) -> Iterable[RenderableType]:
    where = f" as {document['driver']}" if document["state"] == "running" else ""
    yield f"{document['state'].capitalize()}{where}."
    yield from map(printable, document["detail"].splitlines())
    rows = [
        (
            *(
                cell["stage"],
                cell["arm"] + ("" if cell["seed"] is None else f" ({cell['seed']})"),
                cell["harness"],
            ),
            *(f"{cell['graded']}/{cell['planned']}", cell["resolved"], cell["quarantined"]),
        )
        for cell in document["cells"]
    ]
    yield _table(
        ["Stage", "Arm (seed)", "Harness", "Graded", "Resolved", "Quarantined"], rows, figures_from=3
    )
    yield from _not_measurable(document)
    if document["spent_usd"] is not None:
        yield f"Spent on endpoints: at most {dollars(document['spent_usd'])}."
    quarantined = document["quarantined"]
    for episode in quarantined[:_REASONS_SHOWN]:
        yield printable(
            "Quarantined: {stage} {arm}, {harness}, {task}, attempt {attempt}: {reason}".format(**episode)
        )
    if len(quarantined) > _REASONS_SHOWN:
        yield f"--json lists all {len(quarantined)} quarantined episodes."


def grades(document: Document) -> Iterable[RenderableType]:
    results = document["results"]
    rows = [
        [row[key] for key in ("instance_id", "model_name_or_path", "verdict", "reason")] for row in results
    ]
    yield _table(["Task", "Model", "Verdict", "Why"], rows, figures_from=4)
    yield ", ".join(
        f"{number} {verdict}" for verdict, number in Counter(row["verdict"] for row in results).items()
    )


def cache(document: Document) -> Iterable[RenderableType]:
    yield printable(f"The cache is {document['folder']}. Unpacked images are on this machine's scratch disk.")
    yield _table(["Part", "Size"], [(part, decimal(size)) for part, size in document["bytes"].items()], 1)
    if images := document["images"]:
        rows = [
            (i["name"], i["digest"][:19], decimal(i["bytes"]) if i["bytes"] else "incomplete") for i in images
        ]
        yield _table(["Image", "Digest", "Size, with shared layers"], rows, figures_from=2)


def _not_measurable(document: Document) -> Iterable[str]:
    for cell in document["not_measurable"]:
        yield printable("Not measurable: {arm} under {harness}. {reason}".format(**cell))


def _table(header: list[str], rows: Iterable[Sequence[object]], figures_from: int) -> RenderableType:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index >= figures_from else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(value)) for value in row))
    return table
