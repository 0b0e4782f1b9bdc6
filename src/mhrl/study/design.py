"""A study with its names resolved to tasks, harnesses and rules, and the checks that need those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mhrl.credit.rules import Rule, load_rule
from mhrl.errors import InputError
from mhrl.files import cache_dir
from mhrl.harnesses.harness import Harness
from mhrl.harnesses.own import OwnHarness
from mhrl.harnesses.registry import get_harness
from mhrl.settings import read_toml
from mhrl.study.allocation import Earlier, find_earlier
from mhrl.study.file import Study, find_study
from mhrl.study.setup import Setup, validated
from mhrl.tasks.load import load_tasks
from mhrl.tasks.task import Task
from mhrl.weights import Weights, find_weights


@dataclass(frozen=True)
class Design:
    name: str
    study: Study
    train_tasks: list[Task]
    eval_tasks: list[Task]
    harnesses: dict[str, Harness]
    rules: dict[str, Rule]
    """By arm."""
    base: Weights
    earlier: Earlier | None


def resolve(name: str | Path, out: Path) -> Design:
    path = find_study(name)
    study, folder = validated(Study, read_toml(path), path), path.parent
    source, held_out = study.harnesses.source, study.harnesses.held_out
    private = [out, *(folder / each.source for each in (*study.tasks.train, *study.tasks.eval))]
    if earlier_at := study.evaluate.allocate_from:
        private.append(folder / earlier_at)
    named = {name: f"{path}: harnesses.source.{index}: " for index, name in enumerate(source)}
    named |= {} if held_out is None else {held_out: f"{path}: harnesses.held_out: "}
    harnesses = resolve_harnesses(named, study, path, private)
    if held_out and (
        twins := [name for name in source if harnesses[name].family == harnesses[held_out].family]
    ):
        raise InputError(
            f"{path}: harnesses: {held_out!r} is the same program as the source harness {twins[0]!r}, "
            "so it is not held out."
        )
    rules = {}
    for arm, settings in study.arms.items():
        try:
            rules[arm] = load_rule(settings.rule, folder)
        except InputError as error:
            raise InputError(f"{path}: arms.{arm}.rule: {error}") from error
    train, evaluation = load_tasks(study.tasks.train, folder), load_tasks(study.tasks.eval, folder)
    _refuse_overlap(train, evaluation, path)
    try:
        earlier = find_earlier(earlier_at, folder, out, [t.id for t in evaluation]) if earlier_at else None
    except InputError as error:
        raise InputError(f"{path}: evaluate.allocate_from: {error}") from error
    base = find_weights(study.model, folder, study.precision)
    study.engine.context_of(base.folder)
    return Design(path.stem, study, train, evaluation, harnesses, rules, base, earlier)


def resolve_harnesses(
    named: Mapping[str, str], setup: Setup, path: Path | None, private: Sequence[Path]
) -> dict[str, Harness]:
    """`named` says where each name stands, for errors, and `private` is what no sandbox may see.

    A table that nothing uses is checked too.
    """
    harnesses = {}
    for name, where in {**named, **dict.fromkeys(setup.harness, f"{path}: ")}.items():
        try:
            harnesses[name] = get_harness(name, setup.harness, path.parent if path else Path())
            _refuse_exposure(harnesses[name], [*private, *filter(None, [path]), cache_dir()])
        except InputError as error:
            raise InputError("\n".join(where + line for line in str(error).splitlines())) from error
    return {name: harnesses[name] for name in named}


def _refuse_exposure(harness: Harness, private: Sequence[Path]) -> None:
    if isinstance(harness, OwnHarness) and harness.path:
        for secret in private:
            if secret.resolve().is_relative_to(harness.path):
                raise InputError(
                    f"harness.{harness.name}.path: the model would see {secret}. Name only the harness's own "
                    "file or folder."
                )


def _refuse_overlap(train: list[Task], evaluation: list[Task], path: Path) -> None:
    """A task under another id is still the same task if it has the same fix and the same issue or files."""

    def marks(task: Task) -> list[object]:
        return [task.id, (task.fix_key, task.source.key), (task.fix_key, task.statement)]

    trained = {mark: task.id for task in train for mark in marks(task)}
    for task in evaluation:
        if twins := [trained[mark] for mark in marks(task) if mark in trained]:
            raise InputError(
                f"{path}: the evaluation task {task.id!r} is also the training task {twins[0]!r}. "
                "Remove it from one of the two sets."
            )
