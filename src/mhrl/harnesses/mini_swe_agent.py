"""mini-swe-agent, unmodified, with its own default configuration."""

from functools import partial

import yaml
from pydantic import Field

from mhrl.engines.engine import Chat
from mhrl.episode import Action, Message
from mhrl.harnesses.harness import MODEL, PATIENCE_S, URL, Job, Launch, Packaged, Version
from mhrl.harnesses.meanings import Meanings, shell
from mhrl.harnesses.packages import VENV, pip_install
from mhrl.harnesses.script import next_of, use
from mhrl.harnesses.solution import Solution
from mhrl.sandbox.tools import Mount
from mhrl.sandbox.workspace import INBOX, Sandbox

_SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class MiniSweAgent(Packaged):
    program = "mini-swe-agent"

    version: Version = Field("2.4.6")

    def install_program(self, sandbox: Sandbox) -> list[Mount]:
        return pip_install(sandbox, [f"mini-swe-agent=={self.version}"])

    def launch_program(self, job: Job) -> Launch:
        connection = {"api_base": URL, "api_key": "unused", "timeout": PATIENCE_S}
        config = {"run": {"task": job.statement}, "model": {"model_kwargs": connection}}
        return Launch(
            [
                *(f"{VENV}/bin/mini", "--model", f"openai/{MODEL}", "--yolo", "--exit-immediately"),
                *("--cost-limit", "0", "--config", "mini.yaml", "--config", f"{INBOX}/task.yaml"),
            ],
            {"task.yaml": yaml.safe_dump(config)},
            {"MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors", "MSWEA_SILENT_STARTUP": "1"},
        )

    def meanings(self) -> Meanings:
        return {"bash": partial(shell, own={_SUBMIT: Action.SUBMIT})}

    def reference(self, solution: Solution, chat: Chat) -> Message:
        commands = [solution.command(), _SUBMIT]
        return next_of([use("bash", command=command) for command in commands], chat)
