"""OpenHands' SDK, unmodified, with its default agent. The default version is the paper's."""

import json
from pathlib import Path

from pydantic import Field

from mhrl.engines.engine import Chat
from mhrl.episode import Action, Message
from mhrl.harnesses.harness import MODEL, PATIENCE_S, URL, Job, Launch, Packaged, Version
from mhrl.harnesses.meanings import NO_TOOL, Arguments, Meanings, editor, shell
from mhrl.harnesses.packages import VENV, pip_install
from mhrl.harnesses.script import DONE, next_of, use
from mhrl.harnesses.solution import Solution
from mhrl.sandbox.tools import Mount
from mhrl.sandbox.workspace import Sandbox

_PAPERS = "1.0.0a6"


class OpenHands(Packaged):
    program = "openhands"
    gave_up_words = ("OpenHands ended with: stuck",)

    version: Version = Field(_PAPERS)

    def install_program(self, sandbox: Sandbox) -> list[Mount]:
        requirements = [f"openhands-{part}=={self.version}" for part in ("sdk", "tools")]
        # That release bounds few of its dependencies, so it gets those of its own day.
        dated = ["--exclude-newer", "2025-11-15"] if self.version == _PAPERS else []
        return pip_install(sandbox, requirements, options=dated, finish=_move_template_caches)

    def launch_program(self, job: Job) -> Launch:
        model = {
            "model": f"openai/{MODEL}",
            "base_url": URL,
            "timeout": PATIENCE_S,
            "max_input_tokens": job.context_tokens,
            "max_output_tokens": job.max_tokens,
        }
        return Launch(
            [f"{VENV}/bin/python", "-I", "/mhrl/guest/openhands_driver.py"],
            {
                "job.json": json.dumps({"statement": job.statement, "model": model}),
                "~/.inputrc": "set enable-bracketed-paste off\n",  # Or its codes are in every observation.
            },
            {
                "ANONYMIZED_TELEMETRY": "false",
                "OPENHANDS_SUPPRESS_BANNER": "1",
                "ALLOW_SHORT_CONTEXT_WINDOWS": "1",
            },
        )

    def meanings(self) -> Meanings:
        return {
            **dict.fromkeys(["bash", "terminal"], _terminal),
            "file_editor": editor,
            **dict.fromkeys(["task_tracker", "think"], Action.PLAN),
            **dict.fromkeys(["finish", NO_TOOL], Action.SUBMIT),
        }

    def reference(self, solution: Solution, chat: Chat) -> Message:
        shell = "terminal" if any(tool["function"]["name"] == "terminal" for tool in chat.tools) else "bash"
        return next_of([use(shell, command=solution.typed_command()), use("finish", message=DONE)], chat)


def _terminal(arguments: Arguments) -> set[Action]:
    """Keys sent to a running program are no command."""
    return set() if arguments.get("is_input") in (True, "true") else shell(arguments)


def _move_template_caches(venv: Path) -> None:
    """1.0.0a6 writes a cache beside its prompts, and crashes where it cannot."""
    for folder in {path.parent for path in venv.glob("lib/*/site-packages/openhands/**/*.j2")}:
        (folder / ".jinja_cache").symlink_to("/dev/shm")
