"""The action labeller: what each turn of an episode tried to do (the paper's Appendix J)."""

import json
from collections.abc import Iterator, Sequence

from mhrl.episode import Action, Call, Message
from mhrl.harnesses.harness import Harness
from mhrl.harnesses.meanings import NO_TOOL, Arguments, Meanings
from mhrl.keys import content_key

REVISION = 2
"""Raise this when a rule changes, in any file, since labels are cached under it."""


def labeller_key(harness: Harness) -> str:
    return content_key(REVISION, harness.program, harness.model_dump(include={"actions"}))


def label_calls(harness: Harness, calls: Sequence[Call]) -> str | None:
    """A word per turn, as in "search edit+test submit". None if the harness has no tools to label."""
    if not (meanings := harness.meanings()):
        return None
    return " ".join(_label(meanings, call.reply) for call in calls if call.delivered and not call.side)


def _label(meanings: Meanings, reply: Message) -> str:
    found: set[Action] = set()
    for tool, arguments in _uses(reply):
        meaning = meanings.get(tool, Action.OTHER)
        found.update([meaning] if isinstance(meaning, Action) else meaning(arguments))
    found.discard(Action.OTHER)
    return "+".join(action for action in Action if action in found) or Action.OTHER


def _uses(reply: Message) -> Iterator[tuple[str, Arguments]]:
    match reply:
        case {"tool_calls": [_, *_] as calls}:
            for call in calls:
                match call:
                    case {"function": {"name": str(name), **function}}:
                        yield name, _decoded(function.get("arguments"))
        case {"content": str(text)} if text.strip():
            yield NO_TOOL, {"text": text}


def _decoded(arguments: object) -> Arguments:
    try:
        decoded = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except ValueError, RecursionError:
        return {}
    return decoded if isinstance(decoded, dict) else {}
