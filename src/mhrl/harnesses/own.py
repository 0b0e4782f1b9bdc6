"""A harness that the user declares in a study file."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from mhrl.engines.engine import Chat
from mhrl.episode import Action, Message
from mhrl.errors import suggest
from mhrl.harnesses.harness import OPENAI_VARIABLES, External, HostPath, Job, Launch, Text, matching
from mhrl.harnesses.meanings import NO_TOOL, Meaning, Meanings, editor, shell, shell_block
from mhrl.harnesses.packages import NODE, NPM, VENV, npm_install, pip_install
from mhrl.harnesses.script import next_of, say, use
from mhrl.harnesses.solution import Solution
from mhrl.keys import file_key, folder_key
from mhrl.sandbox import tools
from mhrl.sandbox.tools import GUEST_PYTHON, Mount
from mhrl.sandbox.workspace import INBOX, Sandbox
from mhrl.settings import Settings

_PIN = "should name a package with its exact version, as in"
_MEANINGS: dict[str, Meaning] = {action.value: action for action in Action}
_MEANINGS |= {"shell": shell, "editor": editor}


def _known(meaning: str) -> str:
    if meaning not in _MEANINGS:
        raise ValueError(f"{meaning!r} is not an action. {suggest(meaning, _MEANINGS)}")
    return meaning


class ToolUse(Settings):
    tool: str
    arguments: dict[str, JsonValue] = Field({})


class OwnHarness(External):
    program = "own"
    least_patience_s = 0

    command: Annotated[list[Text], Field(min_length=1)]
    pip: list[Annotated[str, matching(r"[\w.\[\],-]+==[\w.+!]+", f"{_PIN} name==1.2.3.")]] = Field([])
    npm: list[Annotated[str, matching(r"@?[\w./-]+@\d+\.\d+\.\d[\w.+-]*", f"{_PIN} name@1.2.3.")]] = Field([])
    python: Annotated[str, matching(r"3\.\d\d?", "should be a version such as 3.12.")] = GUEST_PYTHON
    path: HostPath | None = None
    """A file or folder of the user's, which the sandbox sees."""
    side_calls: list[Annotated[str, Field(min_length=1)]] = Field([])
    """Phrases, any of which in a call's first message marks it as a side call."""
    script: list[str | ToolUse] = Field([])
    """The reference policy's replies."""
    actions: dict[str, Annotated[str, AfterValidator(_known)]] = Field({})
    """What each tool means to the action labeller. It changes no episode, so it is not in the key."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        texts = "".join([*self.command, *self.args, *self.env.values(), *self.files.values()])
        for name, setting, given in (
            ("path", "path", self.path),
            ("bin", "pip", self.pip),
            ("npm", "npm", self.npm),
        ):
            if f"{{{name}}}" in texts and not given:
                raise ValueError(f"{{{name}}} is used, so `{setting}` must be set.")
        return self

    @cached_property
    def release(self) -> str:
        path = self.path and Path(self.path)
        files = [f"files-{(folder_key if path.is_dir() else file_key)(path)[:12]}"] if path else []
        return " ".join([*self.pip, *self.npm, *files]) or "unversioned"

    @property
    def family(self) -> object:
        packages = sorted(re.split(r"==|\[|(?<=.)@", spec)[0].lower() for spec in [*self.pip, *self.npm])
        return packages, self.path, self.command

    @property
    def scripted(self) -> bool:
        return bool(self.script)

    @property
    def _shown_at(self) -> str:
        """A file keeps its name, since interpreters go by the suffix."""
        path = Path(self.path or "")
        return "/mhrl/harness" if path.is_dir() else f"/mhrl/harness/{path.name}"

    def install_program(self, sandbox: Sandbox) -> list[Mount]:
        return [
            *(
                pip_install(sandbox, self.pip, python=self.python)
                if self.pip
                else [tools.python(self.python)]
            ),
            *(npm_install(sandbox, self.npm) if self.npm else []),
            *([Mount(Path(self.path), self._shown_at)] if self.path else []),
        ]

    def placeholders(self, job: Job) -> dict[str, str]:
        return super().placeholders(job) | {
            "task": job.statement.replace("\0", ""),
            "task_file": f"{INBOX}/stdin",
            "path": self._shown_at,
            "python": f"{VENV if self.pip else f'/mhrl/python-{self.python}'}/bin/python",
            "bin": f"{VENV}/bin",
            "node": NODE,
            "npm": f"{NPM}/node_modules/.bin",
        }

    def launch_program(self, job: Job) -> Launch:
        return Launch(
            [self.fill(word, job) for word in self.command], {"stdin": job.statement}, OPENAI_VARIABLES
        )

    def is_side_call(self, chat: Chat) -> bool:
        first = str(chat.messages[0].get("content"))
        return any(phrase in first for phrase in self.side_calls)

    def meanings(self) -> Meanings:
        declared = {tool: _MEANINGS[meaning] for tool, meaning in self.actions.items()}
        if declared.get(NO_TOOL) is shell:
            declared[NO_TOOL] = lambda reply: shell({"command": shell_block(reply)})
        return declared

    def reference(self, solution: Solution, chat: Chat) -> Message:
        def fill(value: JsonValue) -> JsonValue:
            return value.replace("{apply}", solution.command()) if isinstance(value, str) else value

        replies = [
            say(str(fill(reply)))
            if isinstance(reply, str)
            else use(reply.tool, **{name: fill(value) for name, value in reply.arguments.items()})
            for reply in self.script
        ]
        return next_of(replies, chat)
