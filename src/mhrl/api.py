"""One function per command. Imports are lazy, so `import mhrl` is instant."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mhrl.errors import InputError, require_linux
from mhrl.progress import Progress, silent
lazy from mhrl.credit.rules import load_rule
lazy from mhrl.report.browser.server import serve
lazy from mhrl.report.build import Choices
lazy from mhrl.report.credit import credit_document
lazy from mhrl.report.export.formats import export_run
lazy from mhrl.report.files import write_report
lazy from mhrl.report.plan import plan_from
lazy from mhrl.report.sources import report_of_files
lazy from mhrl.sandbox.cache import describe
lazy from mhrl.sandbox.cache import prune as prune_cache
lazy from mhrl.store.outcomes import read_outcomes
lazy from mhrl.store.run import open_run
lazy from mhrl.study.builtins import write_builtin
lazy from mhrl.study.folder import read_status
lazy from mhrl.study.jobs import check_study, evaluation_setup, run_evaluation, run_grading, run_study
lazy from mhrl.study.results import report_of
lazy from mhrl.study.setup import validated
lazy from mhrl.tasks.load import TaskSet

Document = dict[str, Any]
"""What the command prints with `--json`."""


def default_out(name: str | Path) -> Path:
    """Where a study's run goes unless `out` says otherwise."""
    return Path("runs", Path(name).stem)


def run(
    study: str | Path,
    out: str | Path | None = None,
    *,
    max_cost: float | None = None,
    progress: Progress = silent,
) -> Document:
    """Do whatever is missing of a study, write its report into `out`, and return the report."""
    require_linux()
    return run_study(study, Path(out or default_out(study)), max_cost, progress)


def init(name: str, out: str | Path | None = None) -> Path:
    """Write a built-in study as a commented file to edit. No file is overwritten."""
    path = Path(out or f"{name}.toml")
    write_builtin(name, path)
    return path


def check(study: str | Path, out: str | Path | None = None, *, progress: Progress = silent) -> Document:
    """Try all that can fail early, and say what a run into `out` would reuse and what it would do."""
    require_linux()
    return check_study(study, Path(out or default_out(study)), progress)


def status(folder: str | Path) -> Document:
    """A run's state, its coverage per cell and its quarantined episodes. It may still be running."""
    return read_status(Path(folder))


def evaluate(
    tasks: str | Path,
    harnesses: Sequence[str],
    models: Sequence[str],
    out: str | Path | None = None,
    *,
    split: str | None = None,
    ids: Sequence[str] = (),
    repos: Sequence[str] = (),
    exclude: Sequence[str] = (),
    sample: int | None = None,
    seed: int = 0,
    attempts: int = 1,
    endpoint: str | None = None,
    config: str | Path | None = None,
    max_cost: float | None = None,
    concurrency: int | None = None,
    runtime: str | None = None,
    test_timeout_s: float | None = None,
    progress: Progress = silent,
    **episode: float | None,
) -> Document:
    """A model × harness matrix, with no training. `episode` takes the keys of a study's [episode] table.

    `split` to `seed` select among `tasks`. `endpoint` is the URL that serves `models`. `config` is a file
    with the tables of a study that say how episodes are run, and other arguments override it.
    """
    require_linux()
    path, folder = Path(config) if config else None, Path(out or default_out("eval"))
    options: dict[str, Document] = {
        "episode": episode,
        "machine": {"concurrency": concurrency, "runtime": runtime},
        "oracle": {"timeout_s": test_timeout_s},
    }
    setup = evaluation_setup(path, models, endpoint, options)
    selection = {"ids": list(ids) or None, "repos": list(repos) or None, "sample": sample, "seed": seed}
    chosen = validated(TaskSet, {"source": str(tasks), "split": split, "exclude": list(exclude), **selection})
    return run_evaluation(chosen, harnesses, models, attempts, setup, path, folder, max_cost, progress)


def grade(
    predictions: str | Path,
    tasks: str | Path,
    *,
    split: str | None = None,
    config: str | Path | None = None,
    runtime: str | None = None,
    test_timeout_s: float | None = None,
    progress: Progress = silent,
) -> Document:
    """The oracle's verdict on each SWE-bench prediction, in order. `config` is as for `evaluate`."""
    require_linux()
    options: dict[str, Document] = {"machine": {"runtime": runtime}, "oracle": {"timeout_s": test_timeout_s}}
    setup = evaluation_setup(Path(config) if config else None, (), None, options)
    return run_grading(Path(predictions), TaskSet(source=str(tasks), split=split), setup, progress)


def cache(prune: Sequence[str] = ()) -> Document:
    """What the cache holds, after removing the parts and the images that `prune` names."""
    require_linux()
    prune_cache(prune)
    return describe()


def assign_credit(table: str | Path, rule: str, *, seed: int = 0) -> Document:
    """An outcome table's advantages under `rule`, with the signal audit and the identity probe."""
    loaded = load_rule(rule, Path())
    return credit_document(read_outcomes(Path(table), partial_credit=True), loaded, seed)


def make_report(
    source: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    held_out: str | None = None,
    contrasts: Sequence[str | tuple[str, str]] = (),
    baseline: str | None = None,
    minimal: str | None = None,
    corpus: str | Path | None = None,
    arms: Sequence[str] = (),
    harnesses: Sequence[str] = (),
) -> Document:
    """The analysis of a run folder, an outcome table, or SWE-bench run reports, written into `out` if given.

    `corpus` is the table of the episodes that were trained on. `arms` and `harnesses` name the run reports.
    """
    paths = [Path(each) for each in ([source] if isinstance(source, str | Path) else source)]
    choices = Choices(held_out, contrasts, baseline, minimal)
    if not any(path.is_dir() for path in paths):
        document = report_of_files(paths, choices, Path(corpus) if corpus else None, arms, harnesses)
    elif len(paths) > 1 or corpus or arms or harnesses:
        raise InputError(
            "A run folder is reported alone, with no other source, --corpus, --arm or --harness."
        )
    else:
        with open_run(paths[0]) as run:
            document = report_of(run, choices)
    if out:
        write_report(document, Path(out))
    return document


def plan(table: str | Path, attempts: int, *, harnesses: Sequence[str] = (), pilot: bool = False) -> Document:
    """The difference that a mean of `attempts` per task can detect, and where to spend them.

    `table` holds earlier outcomes, and may be a run folder. With `pilot`, they come out of the budget.
    """
    return plan_from(Path(table), attempts, harnesses=harnesses, pilot=pilot)


def view(folder: str | Path, port: int = 0, *, ready: Callable[[str], None] = print) -> None:
    """Serve a browser of a run's episodes on loopback, until interrupted. `ready` is given its address."""
    serve(Path(folder), port, ready)


def export(
    folder: str | Path,
    format: str,
    out: str | Path | None = None,
    *,
    stage: str | None = None,
    arms: Sequence[str] = (),
    harnesses: Sequence[str] = (),
    seeds: Sequence[int] = (),
    attempts: Sequence[int] = (),
    progress: Progress = silent,
) -> Document:
    """Write a run's episodes, or those chosen, as `predictions`, `atif`, `outcomes` or `tokens`."""
    wanted: Document = {"arm": arms, "harness": harnesses, "seed": seeds, "attempt": attempts}
    return export_run(
        Path(folder), format, Path(out) if out else None, stage=stage, progress=progress, **wanted
    )
