"""The parts from which a harness says what its tools mean as actions."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from mhrl.episode import Action
from mhrl.harnesses.guest.react import find_command
from mhrl.harnesses.programs import shell_actions

Arguments = Mapping[str, object]
Meaning = Action | Callable[[Arguments], Iterable[Action]]
Meanings = Mapping[str, Meaning]
"""By the name of the tool."""
NO_TOOL = "no tool"
"""Stands for a reply that calls no tool. Its one argument is `text`."""
EDITOR = {
    "view": Action.INSPECT,
    "create": Action.WRITE,
    **dict.fromkeys(["str_replace", "insert", "undo_edit"], Action.EDIT),
}
"""The commands of the file editor that several harnesses share."""


def editor(arguments: Arguments) -> list[Action]:
    return [action for command, action in EDITOR.items() if arguments.get("command") == command]


def shell(arguments: Arguments, own: Mapping[str, Action] = {}) -> set[Action]:
    command = arguments.get("command", arguments.get("cmd"))
    return shell_actions(command, own) if isinstance(command, str) else set()


def shell_block(arguments: Arguments) -> str:
    """The command in a reply's text."""
    return find_command(opening(arguments, "```")) or ""


def opening(arguments: Arguments, start: str) -> str:
    """A reply's text, up to its 65th `start`. The light harnesses' readers rescan the rest from each one."""
    text = str(arguments.get("text", ""))
    return next((text[: match.start()] for match in islice(re.finditer(start, text), 64, None)), text)
