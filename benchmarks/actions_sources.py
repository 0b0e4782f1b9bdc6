"""Public trajectories as replies to our harnesses. SOURCES.md, beside them, gives their authors and licences.

They come from earlier releases, so tools get their present names, and commands in text become calls.
"""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from mhrl.episode import Message
from mhrl.harnesses.harness import Harness
from mhrl.harnesses.registry import get_harness
from mhrl.harnesses.script import say, use
from mhrl.harnesses.swe_agent import SweAgent

CLAUDE_CODE = {
    "Bash": "shell",
    "Edit": "edit",
    "Write": "write",
    "Glob": "search",
    "Grep": "search",
    "Read": "inspect",
    "TodoWrite": "plan",
    "no tool": "submit",
}
OPENHANDS_NAMES = {"execute_bash": "bash", "str_replace_editor": "file_editor"}


@dataclass(frozen=True)
class Trajectory:
    name: str
    """Its file, and its line if the file holds several."""
    harness: Harness
    replies: list[Message]


def trajectories(folder: Path) -> Iterator[Trajectory]:
    swe_agent = SweAgent.model_construct(name="swe-agent", path="")  # Labelling needs no installation.
    for pattern, harness, read in (
        ("swe_agent/*.traj", swe_agent, _swe_agent),
        ("mini_swe_agent/*/*.traj.json", get_harness("mini-swe-agent"), _mini),
        ("openhands_labelled/*.txt", get_harness("openhands"), _openhands),
    ):
        for path in sorted(folder.glob(pattern)):
            yield Trajectory(str(path.relative_to(folder)), harness, list(read(path.read_text())))
    tables = {"claude-code": {"command": ["claude"], "actions": CLAUDE_CODE}}
    for file, name in (("opencode.jsonl", "opencode"), ("claude_code.jsonl", "claude-code")):
        for number, line in enumerate((folder / file).read_text().splitlines(), 1):
            yield Trajectory(f"{file}:{number}", get_harness(name, tables), list(_responses(line)))


def _swe_agent(text: str) -> Iterator[Message]:
    for message in json.loads(text)["history"]:
        if message["role"] == "assistant" and message.get("tool_calls"):
            yield message
        elif message["role"] == "assistant":
            yield use("bash", command=message["action"].partition("\n")[0])


def _mini(text: str) -> Iterator[Message]:
    for message in json.loads(text)["messages"]:
        if message["role"] == "assistant":
            block = re.search(r"```bash\s*\n(.*?)\n```", message["content"], re.DOTALL)
            yield use("bash", command=block[1]) if block else say(message["content"])


def _openhands(text: str) -> Iterator[Message]:
    for step in re.split(r"^Iteration \d+: ", text, flags=re.MULTILINE)[1:]:
        thought, _, action = step.removesuffix("---\n").strip().rpartition("; Action=")
        if action.startswith("{"):
            call = ast.literal_eval(action)
            yield use(OPENHANDS_NAMES.get(call["name"], call["name"]), **json.loads(call["arguments"]))
        else:
            yield say(thought)


def _responses(line: str) -> Iterator[Message]:
    items = json.loads(line)["response"]["output"]
    for observed, turn in groupby(items, lambda item: item["type"] == "function_call_output"):
        if not observed:
            parts = list(turn)
            text = "".join(piece["text"] for part in parts for piece in part.get("content", ()))
            calls = [{"function": part} for part in parts if part["type"] == "function_call"]
            yield say(text) | {"tool_calls": calls}
