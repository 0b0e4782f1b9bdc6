"""The commands that run episodes, or prepare and watch those that do."""

from pathlib import Path
from typing import Annotated

import typer

from mhrl import api
from mhrl.cli import views
from mhrl.cli.progress import live_progress
from mhrl.cli.views import Json, show

app = typer.Typer()

Study = Annotated[str, typer.Argument(metavar="STUDY", help="A TOML file, or a built-in name: quickstart.")]
RunFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder.  [default: runs/NAME]")]
Tasks = Annotated[
    str,
    typer.Option(metavar="FILE", help="A task file, Harbor folder, Hugging Face data set or bundled:eval."),
]
Split = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of a data set.  [default: its only one, or test]")
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A TOML file of endpoints, harnesses and limits.")
]
Runtime = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="bubblewrap, podman, docker or apptainer.  [default: the first that works]"
    ),
]
MaxCost = Annotated[
    float | None, typer.Option(metavar="DOLLARS", help="Pause before endpoints cost more, over all resumes.")
]
_TEST_TIMEOUT = typer.Option(min=1, metavar="SECONDS", help="How long a task's tests may run.")


@app.command()
def run(study: Study, out: RunFolder = None, max_cost: MaxCost = None, as_json: Json = False) -> None:
    """Run a study, or whatever is missing of it."""
    out = out or api.default_out(study)
    with live_progress() as progress:
        document = api.run(study, out, max_cost=max_cost, progress=progress)
    show(document, views.report, as_json, out)


@app.command()
def init(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A built-in study: quickstart.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write it.  [default: NAME.toml]")
    ] = None,
) -> None:
    """Write a built-in study as a commented file to edit."""
    path = api.init(name, out)
    print(f"Wrote {path}. Edit it, then: mhrl run {path}")


@app.command()
def check(study: Study, out: RunFolder = None, as_json: Json = False) -> None:
    """Try all that can fail early, and show the size of the job."""
    with live_progress() as progress:
        document = api.check(study, out, progress=progress)
    show(document, views.check, as_json)


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")], as_json: Json = False
) -> None:
    """Show a run's progress, coverage and quarantined episodes."""
    show(api.status(folder), views.status, as_json)


@app.command("eval")
def evaluate(
    tasks: Tasks,
    harness: Annotated[
        list[str], typer.Option(metavar="NAME", help="A harness, or NAME@VERSION. Repeat for more.")
    ],
    model: Annotated[
        list[str],
        typer.Option(
            metavar="NAME", help="An endpoint's model, a hub name, a folder, or reference. Repeat for more."
        ),
    ],
    endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="An OpenAI-compatible API that serves the models. It gets OPENAI_API_KEY."
        ),
    ] = None,
    split: Split = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="Only this task. Repeat for more.")
    ] = None,
    repo: Annotated[
        list[str] | None,
        typer.Option(metavar="OWNER/NAME", help="Only this repository's tasks. Repeat for more."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Leave this task out. Repeat for more.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(metavar="N", help="Only so many tasks, drawn by --seed.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the sample.")] = 0,
    config: Config = None,
    runtime: Runtime = None,
    max_cost: MaxCost = None,
    attempts: Annotated[int, typer.Option(metavar="K", help="Per task, harness and model.")] = 1,
    out: RunFolder = None,
    temperature: Annotated[float | None, typer.Option(help="As in a study's [episode].")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in a reply.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="The most replies in an episode.")] = None,
    concurrency: Annotated[int | None, typer.Option(help="Episodes at once.")] = None,
    test_timeout: Annotated[float | None, _TEST_TIMEOUT] = None,
    as_json: Json = False,
) -> None:
    """Score models under harnesses, with no training."""
    out = out or api.default_out("eval")
    with live_progress() as progress:
        document = api.evaluate(
            tasks,
            harness,
            model,
            out,
            split=split,
            ids=ids or (),
            repos=repo or (),
            exclude=exclude or (),
            sample=sample,
            seed=seed,
            runtime=runtime,
            attempts=attempts,
            endpoint=endpoint,
            config=config,
            max_cost=max_cost,
            concurrency=concurrency,
            test_timeout_s=test_timeout,
            progress=progress,
            temperature=temperature,
            max_tokens=max_tokens,
            max_steps=max_steps,
        )
    show(document, views.report, as_json, out)


@app.command()
def grade(
    predictions: Annotated[Path, typer.Argument(metavar="PREDICTIONS", help="SWE-bench predictions.")],
    tasks: Tasks,
    split: Split = None,
    config: Config = None,
    runtime: Runtime = None,
    test_timeout: Annotated[float | None, _TEST_TIMEOUT] = None,
    as_json: Json = False,
) -> None:
    """Grade patches with the oracle alone."""
    with live_progress() as progress:
        document = api.grade(
            predictions,
            tasks,
            split=split,
            config=config,
            runtime=runtime,
            test_timeout_s=test_timeout,
            progress=progress,
        )
    show(document, views.grades, as_json)


@app.command()
def cache(
    prune: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Remove this part or image. Repeat for more.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what the cache holds, or remove some of it."""
    show(api.cache(prune or ()), views.cache, as_json)
