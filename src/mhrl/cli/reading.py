"""The commands that only read outcomes. They need no sandbox and no torch."""

from pathlib import Path
from typing import Annotated

import typer

from mhrl import api
from mhrl.cli import views
from mhrl.cli.progress import live_progress
from mhrl.cli.views import Json, show

app = typer.Typer()

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
_ONLY = "Only this one. Repeat for more."


@app.command()
def credit(
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="An outcome table.")],
    rule: Annotated[
        str, typer.Option("--rule", metavar="RULE", help="A built-in rule, or file.py:function.")
    ],
    seed: Annotated[int, typer.Option(min=0, help="For rules that choose at random.")] = 0,
    as_json: Json = False,
) -> None:
    """Compute advantages, and audit their signal."""
    show(api.assign_credit(table, rule, seed=seed), views.credit, as_json)


@app.command()
def report(
    source: Annotated[
        list[Path],
        typer.Argument(metavar="SOURCE...", help="A run folder, an outcome table, or SWE-bench run reports."),
    ],
    held_out: Annotated[str | None, typer.Option(metavar="HARNESS", help="The held-out harness.")] = None,
    contrast: Annotated[
        list[str] | None, typer.Option(metavar="A:B", help="Arm A minus arm B. Repeat for more.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="ARM", help="Measure gains from it.  [default: the warm start]")
    ] = None,
    minimal: Annotated[
        str | None,
        typer.Option(metavar="HARNESS", help="Measure the other harnesses against it.  [default: react]"),
    ] = None,
    corpus: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="The outcomes that the arms were trained on.")
    ] = None,
    arm: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Of all run reports, or repeated for each.")
    ] = None,
    harness: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Of all run reports, or repeated for each.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the page, the tables and the figures here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Analyse a run, or outcomes that were made elsewhere."""
    document = api.make_report(
        source,
        out,
        held_out=held_out,
        contrasts=contrast or (),
        baseline=baseline,
        minimal=minimal,
        corpus=corpus,
        arms=arm or (),
        harnesses=harness or (),
    )
    show(document, views.report, as_json, out)


@app.command()
def plan(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="Earlier outcomes: a table or a run folder.")
    ],
    attempts: Annotated[int, typer.Option(metavar="K", help="The mean per task, in each arm.")],
    harness: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_ONLY)] = None,
    pilot: Annotated[
        bool, typer.Option("--pilot", help="The table's episodes come out of the budget.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what a budget can detect, and where to spend it."""
    show(api.plan(table, attempts, harnesses=harness or (), pilot=pilot), views.plan, as_json)


@app.command()
def view(
    folder: Folder,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="On 127.0.0.1. 0 is any free one.")
    ] = 0,
) -> None:
    """Browse a run's episodes."""
    api.view(folder, port, ready=lambda url: print(f"Serving {url} until Ctrl-C.", flush=True))


@app.command()
def export(
    folder: Folder,
    format: Annotated[str, typer.Option(metavar="NAME", help="predictions, atif, outcomes or tokens.")],
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A file or folder.  [default: named after the run]")
    ] = None,
    stage: Annotated[
        str | None, typer.Option(metavar="NAME", help="[default: evaluate, or collect for tokens]")
    ] = None,
    arm: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_ONLY)] = None,
    harness: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_ONLY)] = None,
    seed: Annotated[list[int] | None, typer.Option(metavar="N", help=_ONLY)] = None,
    attempt: Annotated[list[int] | None, typer.Option(metavar="N", help=_ONLY)] = None,
    as_json: Json = False,
) -> None:
    """Write a run's data in a form that other tools read."""
    with live_progress() as progress:
        document = api.export(
            folder,
            format,
            out,
            stage=stage,
            arms=arm or (),
            harnesses=harness or (),
            seeds=seed or (),
            attempts=attempt or (),
            progress=progress,
        )
    show(document, views.export, as_json)
