"""The shared vocabulary: calls, episodes, verdicts and endings."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
"""A Chat Completions message."""
Tool = dict[str, Any]
"""An entry of a Chat Completions request's `tools`."""


class Verdict(StrEnum):
    RESOLVED = "resolved"
    UNRESOLVED = "unresolved"
    NO_PATCH = "no_patch"
    INFRA_ERROR = "infra_error"

    @property
    def reward(self) -> float | None:
        """The one verdict classifier. An infrastructure error has no reward, which is not a zero."""
        if self is Verdict.INFRA_ERROR:
            return None
        return 1.0 if self is Verdict.RESOLVED else 0.0


class Ending(StrEnum):
    """Why the harness stopped. Every ending is graded."""

    FINISHED = "finished"
    STEP_LIMIT = "step_limit"
    TIMEOUT = "timeout"
    CONTEXT_OVERFLOW = "context_overflow"
    HARNESS_ERROR = "harness_error"


class Action(StrEnum):
    """What a turn did, in the paper's order of priority: a turn's primary label is the first that applies."""

    SUBMIT = "submit"
    EDIT = "edit"
    WRITE = "write"
    TEST = "test"
    RUN = "run"
    SEARCH = "search"
    INSPECT = "inspect"
    VERSION_CONTROL = "version_control"
    PLAN = "plan"
    OTHER = "other"


@dataclass(frozen=True)
class Tokens:
    """One call as the engine saw it."""

    prompt: NDArray[np.int32]
    sampled: NDArray[np.int32]
    logprobs: NDArray[np.float32] | None
    """One per sampled token, after temperature. None marks a forced reply, which only SFT may use."""

    @property
    def usage(self) -> Usage:
        return Usage(len(self.prompt), len(self.sampled))


class Usage(NamedTuple):
    """A call's size in tokens. `cached` is the part of the prompt that an endpoint bills at less."""

    prompt: int = 0
    sampled: int = 0
    cached: int = 0


@dataclass(frozen=True)
class Call:
    messages: list[Message]
    reply: Message
    tokens: Tokens | None
    """None where the engine gives no ids, as with an endpoint."""
    side: bool = False
    """A summary or the like that the harness asked for. It is no step, and is not trained on."""
    delivered: bool = True
    """False if the harness hung up before the reply, which is then not trained on."""
    constrained: bool = False
    """The harness forced the reply's form, so its tokens are not the policy's own and are not trained on."""
    tools: list[Tool] = field(default_factory=list)
    usage: Usage = Usage()  # noqa: RUF009 - A tuple.


@dataclass(frozen=True)
class Grade:
    verdict: Verdict
    reason: str = ""
    """One line on why the verdict is not `resolved`."""
    log: str = ""
    failing_tests: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rollout:
    """What a harness and a policy did with a task, before grading."""

    ending: Ending
    patch: bytes
    calls: list[Call] = field(default_factory=list)
    log: str = ""
    seconds: float = 0.0
