"""What mhrl needs to know about a harness. Each harness is one subclass, whose fields are its settings."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, ValidationInfo

from mhrl.engines.engine import Chat
from mhrl.episode import Message
from mhrl.harnesses.guest.relay import PORT
from mhrl.harnesses.meanings import Meanings
from mhrl.harnesses.solution import Solution
from mhrl.keys import content_key
from mhrl.sandbox import tools
from mhrl.sandbox.tools import GUEST_PYTHON, Mount
from mhrl.sandbox.workspace import Sandbox
from mhrl.settings import Settings

URL = f"http://127.0.0.1:{PORT}/v1"
MODEL = "policy"
"""A neutral name: harnesses change their prompts, or fetch a tokenizer, for names that they know."""
PATIENCE_S = 86_400
"""Given as each harness's own time-out, so that a slow engine cannot make it give up on a reply."""
PREAMBLE = "Fix this issue in the repository.\n\n"
"""For harnesses that would run a message that starts with / or ! as a command of their own."""

_GUEST = Mount(Path(__file__).parent / "guest", "/mhrl/guest")
OPENAI_VARIABLES = {"OPENAI_BASE_URL": URL, "OPENAI_API_BASE": URL, "OPENAI_API_KEY": "unused"}
"""Only for a harness with no other way, since a task's own code would find the policy through them."""
_UNATTENDED = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "DO_NOT_TRACK": "1",
    "PIP_NO_INDEX": "1",
    "npm_config_offline": "true",
    # In a terminal, `git diff` would wait for a key.
    **dict.fromkeys(["PAGER", "GIT_PAGER", "MANPAGER"], "cat"),
}


def matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} {advice}")
        return text

    return AfterValidator(check)


def _existing(text: str, info: ValidationInfo) -> str:
    path = Path(info.context or "", os.path.expanduser(text)).resolve()
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    return str(path)


Version = Annotated[str, matching(r"\d+\.\d+\.\d[\w.+-]*", "is not an exact version, such as 1.2.3.")]
HostPath = Annotated[str, AfterValidator(_existing)]
"""Relative to the file that names it."""
Text = Annotated[str, matching(r"[^\0]*", "holds a null character.")]
_Variable = Annotated[str, matching(r"[A-Za-z_]\w*", "cannot name a variable.")]
_FileName = Annotated[
    str, matching(r"~(/(?!\.\.?(/|$))[\w.@+-]+)+", "should be a file in the sandbox's home, as in ~/a.json.")
]


@dataclass(frozen=True)
class Job:
    """All that a harness is told."""

    statement: str
    workdir: str
    context_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class Launch:
    command: list[str]
    files: dict[str, str] = field(default_factory=dict)
    """They appear in the sandbox's inbox. The relay copies `~/NAME` to the home, and feeds in `stdin`."""
    variables: dict[str, str] = field(default_factory=dict)


class Harness(Settings):
    program: ClassVar[str]
    """The name under which it is built in."""
    own_litter: ClassVar[tuple[str, ...]] = ()
    """Patterns for the names of files and folders that it leaves in the repository."""
    gave_up_words: ClassVar[tuple[str, ...]] = ()
    """In its last line, these show that it failed because it gave up on the model, which is no crash."""
    least_patience_s: ClassVar[float] = 60
    """If it exits sooner than this into a call, it did not give up on us: it left a sub-agent behind."""
    memory_bytes: ClassVar[int] = 64 << 20
    """About what one episode needs, for the default concurrency."""
    revision: ClassVar[int] = 1
    """Raise this when a change to the launch or the prompts makes earlier episodes unlike new ones."""

    name: str
    max_steps: int | None = Field(None, ge=1)
    """In place of the study's."""
    litter: list[str] = Field([])
    """More patterns, for what it leaves under the user's settings."""

    @property
    def release(self) -> str:
        """The version, for the ledger and the report."""
        return str(self.revision)

    @property
    def family(self) -> object:
        """Equal for two harnesses that run the same program, whatever their settings."""
        return self.program

    @property
    def scripted(self) -> bool:
        """Whether the reference policy can drive it."""
        return True

    @cached_property
    def key(self) -> str:
        settings = self.model_dump(exclude={"path", "environment", "actions"})
        return content_key(self.program, self.revision, self.release, settings)

    def install(self, sandbox: Sandbox) -> list[Mount]:
        return [tools.python(GUEST_PYTHON), _GUEST]

    def launch(self, job: Job) -> Launch:
        """The default suits the light harnesses, each of which is a module of `guest/`."""
        return Launch(guest_command(self.program), {"job.json": json.dumps({"statement": job.statement})})

    def is_side_call(self, chat: Chat) -> bool:
        return False

    def meanings(self) -> Meanings:
        """What its tools mean as actions. With none, its turns are not labelled."""
        return {}

    def reference(self, solution: Solution, chat: Chat) -> Message:
        """The reference policy's reply to a call that is a step."""
        raise NotImplementedError


class External(Harness):
    """Someone else's program, which reaches the gateway by a URL."""

    memory_bytes = 1 << 30

    args: list[Text] = Field([])
    """Added to its command line."""
    env: dict[_Variable, Text] = Field({})
    files: dict[_FileName, str] = Field({})

    def install(self, sandbox: Sandbox) -> list[Mount]:
        return [*super().install(sandbox), *self.install_program(sandbox)]

    def launch(self, job: Job) -> Launch:
        own = self.launch_program(job)
        return Launch(
            guest_command("relay", *own.command, *(self.fill(argument, job) for argument in self.args)),
            own.files | {name: self.fill(text, job) for name, text in self.files.items()},
            _UNATTENDED | own.variables | {name: self.fill(text, job) for name, text in self.env.items()},
        )

    def fill(self, text: str, job: Job) -> str:
        """One pass, so that braces in a task's own text stay as they are."""
        values = self.placeholders(job)
        return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), text)

    def placeholders(self, job: Job) -> dict[str, str]:
        sizes = {"context_tokens": str(job.context_tokens), "max_tokens": str(job.max_tokens)}
        return {"url": URL, "model": MODEL, **sizes}

    def is_side_call(self, chat: Chat) -> bool:
        """A harness that acts through tools offers none when it asks for a summary or a title."""
        return not chat.tools

    def install_program(self, sandbox: Sandbox) -> Sequence[Mount]:
        raise NotImplementedError

    def launch_program(self, job: Job) -> Launch:
        raise NotImplementedError


class Packaged(External):
    """A program from a package registry."""

    version: Version

    @property
    def release(self) -> str:
        return self.version


def guest_command(module: str, *arguments: str) -> list[str]:
    """Runs a program of `guest/` out of reach of the repository's modules and the task's Python."""
    start = f"import sys; sys.path.append('/mhrl'); from guest.{module} import main; main()"
    return [f"/mhrl/python-{GUEST_PYTHON}/bin/python", "-ISB", "-X", "utf8", "-c", start, *arguments]
