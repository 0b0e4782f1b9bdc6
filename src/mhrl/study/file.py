"""The study file. All of it is checked before any work."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mhrl.errors import InputError, suggest
from mhrl.report.pairs import Pair, named_pair
from mhrl.settings import Settings
from mhrl.study.builtins import builtin_studies
from mhrl.study.setup import Setup
from mhrl.tasks.load import TaskSet
from mhrl.training.settings import OptimizerSettings, ReplaySettings

BASE, WARM_START = "base", "warm_start"


def _distinct(values: list[object]) -> list[object]:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"{repeated[0]!r} is listed twice.")
    return values


_Harnesses = Annotated[list[str], Field(min_length=1), AfterValidator(_distinct)]
_Attempts = Annotated[int, Field(ge=1, le=1024)]


def _as_tables(value: object) -> object:
    """One set needs no list, and a whole set needs no table."""
    sets = value if isinstance(value, list) else [value]
    return [{"source": each} if isinstance(each, str) else each for each in sets]


_Sets = Annotated[list[TaskSet], Field(min_length=1), BeforeValidator(_as_tables)]


class TaskSets(Settings):
    train: _Sets
    eval: _Sets


class HarnessSets(Settings):
    source: _Harnesses
    """These make the training experience."""
    held_out: str | None = None


class Collect(Settings):
    attempts: _Attempts = 8
    """Per task and source harness."""
    max_tasks: int | None = Field(None, ge=1)
    """Collect on this many of the training tasks, chosen by a hash of their ids."""


class WarmStart(OptimizerSettings):
    source: Literal["collection", "demonstrations", "none"] = "collection"


class Arm(Settings):
    rule: str
    """A built-in credit rule, or `file.py:function`."""
    harnesses: _Harnesses | None = None
    """Replay only these source harnesses."""
    rounds: int = Field(1, ge=1, le=1000)
    """They split the arm's steps equally. Each after the first collects anew with the current weights."""


class Evaluate(Settings):
    attempts: _Attempts = 2
    """Per task and source harness."""
    held_out_attempts: _Attempts = 4
    allocate_from: str | None = Field(None, min_length=1)
    """Earlier outcomes, as a table or a run folder. Both numbers of attempts are then means over tasks."""


class Study(Setup):
    model: str
    """A model on the Hugging Face hub, or a folder relative to the study file."""
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1), AfterValidator(_distinct)] = (
        Field([17])
    )
    tasks: TaskSets
    harnesses: HarnessSets
    arms: dict[str, Arm] = Field({"within": Arm(rule="within"), "cross": Arm(rule="cross")})
    contrasts: Annotated[list[str], AfterValidator(_distinct)] = Field([])
    """Each is `A:B`, for arm A minus arm B."""
    collect: Collect = Collect()
    warm_start: WarmStart = WarmStart()
    train: ReplaySettings = ReplaySettings()
    evaluate: Evaluate = Evaluate()

    @property
    def pairs(self) -> list[Pair]:
        arms = [BASE, *[WARM_START] * (self.warm_start.source != "none"), *self.arms, *self.endpoints]
        return [named_pair(contrast, arms) for contrast in self.contrasts]

    @model_validator(mode="after")
    def _check_across_tables(self) -> Self:
        source, held_out = self.harnesses.source, self.harnesses.held_out
        if held_out in source:
            raise ValueError(f"harnesses: {held_out!r} is held out, so it cannot be a source harness too.")
        for name, arm in self.arms.items():
            if name in (BASE, WARM_START) or not name or ":" in name:
                raise ValueError(f"arms: {name!r} cannot name an arm. Choose another name, with no colon.")
            if others := [harness for harness in arm.harnesses or () if harness not in source]:
                hint = suggest(others[0], source)
                raise ValueError(f"arms.{name}.harnesses: {others[0]!r} is not a source harness. {hint}")
        if taken := sorted(self.endpoints.keys() & {BASE, WARM_START, *self.arms}):
            raise ValueError(f"endpoints: {taken[0]!r} names an arm. Choose another name.")
        if self.arms and self.episode.temperature == 0:
            raise ValueError("episode.temperature: RL needs samples that differ, so it should be above 0.")
        if self.arms and self.collect.attempts * len(source) == 1:
            raise ValueError("collect.attempts: one episode per task has no mixed outcome. Use 2 or more.")
        try:
            _distinct([" with ".join(sorted(pair)) for pair in self.pairs])
        except (InputError, ValueError) as error:
            raise ValueError(f"contrasts: {error}") from error
        return self


def find_study(name: str | Path) -> Path:
    """The file of a study, which is given by its path or by a built-in name."""
    if Path(name).is_file():
        return Path(name)
    if str(name) in builtin_studies():
        return builtin_studies()[str(name)]
    known = [*builtin_studies(), *(str(path) for path in Path(name).parent.glob("*.toml"))]
    raise InputError(f"{name} is neither a file nor a built-in study. {suggest(str(name), known)}")
