"""opencode, unmodified, with its default agent."""

import json
import platform

from pydantic import Field

from mhrl.engines.engine import Chat
from mhrl.episode import Action, Message
from mhrl.harnesses.harness import MODEL, URL, Job, Launch, Packaged, Version
from mhrl.harnesses.meanings import NO_TOOL, Meanings, shell
from mhrl.harnesses.packages import NPM, npm_install
from mhrl.harnesses.script import DONE, next_of, say, use
from mhrl.harnesses.solution import Solution
from mhrl.sandbox import tools
from mhrl.sandbox.tools import Mount
from mhrl.sandbox.workspace import Sandbox

_PACKAGE = "opencode-linux-" + ("arm64" if platform.machine() == "aarch64" else "x64")
_OFF = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")


class OpenCode(Packaged):
    program = "opencode"

    version: Version = Field("1.19.5")

    def install_program(self, sandbox: Sandbox) -> list[Mount]:
        """Its search tools would download ripgrep to this place."""
        ripgrep = Mount(tools.conda("ripgrep", "ripgrep").source / "bin/rg", "/root/.cache/opencode/bin/rg")
        return [*npm_install(sandbox, [f"{_PACKAGE}@{self.version}"]), ripgrep]

    def launch_program(self, job: Job) -> Launch:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": URL, "apiKey": "unused", "headerTimeout": False, "chunkTimeout": False},
            "models": {MODEL: {"limit": {"context": job.context_tokens, "output": job.max_tokens}}},
        }
        # With nobody to ask, a question about a permission would end the run.
        permission = dict.fromkeys(["external_directory", "doom_loop", "read"], "allow")
        config = {"provider": {"mhrl": provider}, "permission": permission, "snapshot": False}
        return Launch(
            [f"{NPM}/node_modules/{_PACKAGE}/bin/opencode", "run", "--model", f"mhrl/{MODEL}"],
            {"stdin": job.statement, "~/.config/opencode/opencode.json": json.dumps(config)},
            {f"OPENCODE_DISABLE_{feature}": "1" for feature in _OFF},
        )

    def meanings(self) -> Meanings:
        return {
            "bash": shell,
            **dict.fromkeys(["edit", "apply_patch"], Action.EDIT),
            "write": Action.WRITE,
            **dict.fromkeys(["glob", "grep"], Action.SEARCH),
            "read": Action.INSPECT,
            **dict.fromkeys(["todowrite", "plan_exit"], Action.PLAN),
            NO_TOOL: Action.SUBMIT,
        }

    def reference(self, solution: Solution, chat: Chat) -> Message:
        return next_of(
            [use("bash", command=solution.command(), description="Apply the fix"), say(DONE)], chat
        )
