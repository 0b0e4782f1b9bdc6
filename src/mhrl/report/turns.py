"""An episode's calls as a conversation, in which each message is told once.

Every call carries the whole history, so only what it adds is kept. A harness echoes a reply in its own way,
with no reasoning or with other spacing, and that does not count as a change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mhrl.episode import Call, Message
from mhrl.tree import shared_length


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any] | str
    """Their text, if the model wrote no JSON object."""


class Said(NamedTuple):
    """A message, whichever of its forms the harness used."""

    role: str
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    answers: str
    """The id of the tool call whose result this is."""


@dataclass(frozen=True)
class Turn:
    number: int
    call: Call
    rewritten: bool
    """Whether the prompt does not continue the last step's prompt and reply."""
    edits: list[Said]
    """The messages of a rewritten history that no earlier call had."""
    new: list[Said]
    reply: Said
    actions: str | None


def read_turns(calls: Sequence[Call], action_labels: str | None) -> Iterator[Turn]:
    labels, numbers = iter((action_labels or "").split()), dict[bytes, int]()
    known: dict[int, int] = {}

    def identity(message: Message) -> int:
        if id(message) not in known:
            role, text, _, tool_calls, answers = read_message(message)
            gist = role, text.strip(), [each[1:] for each in tool_calls], answers
            known[id(message)] = numbers.setdefault(msgspec.json.encode(gist, order="sorted"), len(numbers))
        return known[id(message)]

    history: list[int] = []
    for number, call in enumerate(calls, 1):
        seen = len(numbers)
        prompt, reply = list(map(identity, call.messages)), identity(call.reply)
        start = shared_length(np.array(prompt), np.array(history))
        rewritten, edits = start < len(history) and not call.side, list[Said]()
        if rewritten or call.side:
            start = max(start, _after_last_reply(call.messages))
            edits = [read_message(call.messages[index]) for index in range(start) if prompt[index] >= seen]
        new = list(map(read_message, call.messages[start:]))
        if call.side:
            edits, new = [], edits + new
        else:
            history = [*prompt, reply] if call.delivered else prompt
        actions = next(labels, None) if call.delivered and not call.side else None
        yield Turn(number, call, rewritten, edits, new, read_message(call.reply), actions)


def _after_last_reply(messages: list[Message]) -> int:
    """What follows is told even if it repeats an earlier message, as a command's output often does."""
    replies = (index + 1 for index, message in enumerate(messages) if message.get("role") == "assistant")
    return max(replies, default=len(messages))


def read_message(message: Message) -> Said:
    return Said(
        message.get("role") or "assistant",
        _text(message.get("content") or message.get("refusal")),
        _text(message.get("reasoning_content") or message.get("reasoning")),
        list(map(_tool_call, message.get("tool_calls") or ())),
        _text(message.get("tool_call_id")),
    )


def _text(content: object) -> str:
    match content:
        case None | str():
            return content or ""
        case list():
            return "\n".join(map(_text, content))
        case {"text": str(text)}:
            return text
        case {"type": "image_url"}:
            return "[image]"
    return msgspec.json.encode(content).decode()


def _tool_call(call: dict[str, Any]) -> ToolCall:
    function = call.get("function") or {}
    arguments: dict[str, Any] | str
    text = _text(function.get("arguments"))
    try:
        arguments = msgspec.json.decode(text or "{}", type=dict[str, Any])
    except msgspec.DecodeError, RecursionError:
        arguments = text
    return ToolCall(_text(call.get("id")), _text(function.get("name")), arguments)
