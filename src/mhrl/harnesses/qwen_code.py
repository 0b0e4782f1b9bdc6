"""Qwen Code, unmodified. The paper's 0.19.3 is not in the registry, so the default is the next release."""

import json

from pydantic import Field

from mhrl.engines.engine import Chat
from mhrl.episode import Action, Message
from mhrl.harnesses.harness import MODEL, PATIENCE_S, PREAMBLE, URL, Job, Launch, Packaged, Version
from mhrl.harnesses.meanings import NO_TOOL, Meanings, shell
from mhrl.harnesses.packages import NODE, NPM, npm_install
from mhrl.harnesses.script import DONE, next_of, say, use
from mhrl.harnesses.solution import Solution
from mhrl.sandbox.tools import Mount
from mhrl.sandbox.workspace import Sandbox


class QwenCode(Packaged):
    program = "qwen-code"
    gave_up_words = ("Loop detection halted the run", "Model stream ended with empty response text")

    version: Version = Field("0.20.1")

    def install_program(self, sandbox: Sandbox) -> list[Mount]:
        return npm_install(sandbox, [f"@qwen-code/qwen-code@{self.version}"])

    def launch_program(self, job: Job) -> Launch:
        settings = {
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False},
            "security": {"auth": {"selectedType": "openai"}},
            "memory": dict.fromkeys(
                ["enableManagedAutoMemory", "enableManagedAutoDream", "enableAutoSkill"], False
            ),
            "model": {"generationConfig": {"contextWindowSize": job.context_tokens}},
        }
        variables = {
            "QWEN_CODE_DISABLE_PRECONNECT": "1",
            "QWEN_CODE_SUPPRESS_YOLO_WARNING": "1",
            # Without a limit of its own, it throws away a reply that was cut short and asks again.
            "QWEN_CODE_MAX_OUTPUT_TOKENS": str(job.max_tokens),
            "QWEN_CODE_API_TIMEOUT_MS": str(1000 * PATIENCE_S),
            "QWEN_STREAM_IDLE_TIMEOUT_MS": str(1000 * PATIENCE_S),
        }
        connection = ["--openai-base-url", URL, "--openai-api-key", "unused"]
        return Launch(
            [NODE, f"{NPM}/node_modules/.bin/qwen", "--yolo", "--model", MODEL, *connection],
            {"stdin": PREAMBLE + job.statement, "~/.qwen/settings.json": json.dumps(settings)},
            variables,
        )

    def meanings(self) -> Meanings:
        return {
            "run_shell_command": shell,
            **dict.fromkeys(["edit", "replace", "notebook_edit"], Action.EDIT),
            "write_file": Action.WRITE,
            **dict.fromkeys(["glob", "grep_search", "search_file_content"], Action.SEARCH),
            **dict.fromkeys(["read_file", "list_directory"], Action.INSPECT),
            **dict.fromkeys(["todo_write", "enter_plan_mode", "exit_plan_mode"], Action.PLAN),
            NO_TOOL: Action.SUBMIT,
        }

    def reference(self, solution: Solution, chat: Chat) -> Message:
        return next_of([use("run_shell_command", command=solution.command()), say(DONE)], chat)
