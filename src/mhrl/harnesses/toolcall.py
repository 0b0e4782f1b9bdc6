"""`toolcall`: one JSON tool call per turn, written in the reply's text, so any chat template can drive it."""

import json
from collections.abc import Iterator

from mhrl.engines.engine import Chat
from mhrl.episode import Action, Message
from mhrl.harnesses.guest.toolcall import find_call
from mhrl.harnesses.harness import Harness
from mhrl.harnesses.meanings import NO_TOOL, Arguments, Meanings, opening
from mhrl.harnesses.script import next_of, say
from mhrl.harnesses.solution import Edit, Solution

_TOOLS = {"read": Action.INSPECT, "replace": Action.EDIT, "write": Action.WRITE, "done": Action.SUBMIT}


class ToolCall(Harness):
    program = "toolcall"

    def meanings(self) -> Meanings:
        return {NO_TOOL: _actions}

    def reference(self, solution: Solution, chat: Chat) -> Message:
        calls = [*(call for edit in solution.edits for call in _calls(edit)), {"tool": "done"}]
        return next_of([say(json.dumps(call, ensure_ascii=False)) for call in calls], chat)


def _actions(reply: Arguments) -> list[Action]:
    call = find_call(opening(reply, r'\{\s*"'))
    return [action for tool, action in _TOOLS.items() if isinstance(call, dict) and call["tool"] == tool]


def _calls(edit: Edit) -> Iterator[dict[str, str]]:
    if edit.after is None:
        yield {"tool": "delete", "path": edit.path}
    elif not edit.before:
        yield {"tool": "write", "path": edit.path, "text": edit.after}
    else:
        yield {"tool": "read", "path": edit.path}
        for old, new in edit.replacements():
            yield {"tool": "replace", "path": edit.path, "old": old, "new": new}
