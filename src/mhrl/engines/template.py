"""A model's chat template and tokenizer: the one place where text becomes ids."""

import json
import threading
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AutoTokenizer, GenerationConfig

from mhrl.engines.engine import BadRequest, Chat, ContextOverflow
from mhrl.engines.plain import plain_message, plain_tool
from mhrl.engines.replies import read_reply
from mhrl.engines.settings import EngineSettings
from mhrl.episode import Message, Tool
from mhrl.errors import InputError
from mhrl.models import load_config
from mhrl.tree import Ids
from mhrl.weights import tool_format


class Template:
    def __init__(self, folder: Path, settings: EngineSettings) -> None:
        config = load_config(folder).get_text_config()
        self.context_tokens = settings.context_of(folder)
        self._options: dict[str, Any] = settings.template_options
        self.tool_format = tool_format(folder)
        self._lock = threading.Lock()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder)
            roles = ("system", "user", "assistant", "user")
            self._render([{"role": role, "content": "text"} for role in roles], [], reply_follows=True)
        except (ValueError, OSError, BadRequest) as error:
            raise InputError(
                f"The model in {folder} has no usable tokenizer and chat template: {error}"
            ) from error
        stops = [self._tokenizer.eos_token_id, *np.ravel(config.eos_token_id).tolist()]
        if (folder / "generation_config.json").exists():
            stops += np.ravel(GenerationConfig.from_pretrained(folder).eos_token_id).tolist()
        self.stop_ids = frozenset(stop for stop in stops if stop is not None)

    def prompt(self, chat: Chat) -> Ids:
        text = self._render(chat.messages, chat.tools, reply_follows=True)
        # Tokenising megabytes would hold up every other episode, and their start shows that they cannot fit.
        start = text[: 16 * self.context_tokens]
        ids = self._encode(start)
        if len(start) < len(text) and len(ids) < 1.5 * self.context_tokens:
            ids = self._encode(text)
        if len(ids) >= self.context_tokens:
            raise ContextOverflow(self.context_tokens, len(ids))
        return ids

    def forced_reply(self, chat: Chat, reply: Message) -> Ids:
        """The ids that the model would have to sample to give `reply`, up to and with its stop token."""
        prompt = self._render(chat.messages, chat.tools, reply_follows=True)
        whole = self._render([*chat.messages, reply], chat.tools, reply_follows=False)
        if not whole.startswith(prompt):
            raise InputError("This chat template writes a reply unlike its prompt, so it cannot demonstrate.")
        ids = self._encode(whole[len(prompt) :])
        stops = np.flatnonzero(np.isin(ids, list(self.stop_ids)))
        return ids[: stops[-1] + 1] if len(stops) else ids

    def reply(self, chat: Chat, prompt: Ids, sampled: list[int], salt: int) -> Message:
        """A stop string is cut from the text, and its tokens stay in the ids."""
        text = self.decode(sampled[:-1] if sampled[-1] in self.stop_ids else sampled)
        text = text[: min((text.find(stop) for stop in chat.stops if stop in text), default=None)]
        tools = [] if chat.options.get("tool_choice") == "none" else chat.tools
        return read_reply(text, self.decode(prompt[-8:].tolist()), tools, self.tool_format, salt)

    def decode(self, ids: list[int]) -> str:
        with self._lock:
            return str(self._tokenizer.decode(ids))

    def _render(self, messages: list[Message], tools: list[Tool], reply_follows: bool) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                [_with_parsed_arguments(plain_message(message)) for message in messages],
                tools=[plain_tool(tool) for tool in tools] or None,
                tokenize=False,
                add_generation_prompt=reply_follows,
                **self._options,
            )
        except (TemplateError, TypeError, RecursionError) as error:
            raise BadRequest(f"The model's chat template refuses these messages: {error}") from error
        return str(text)

    def _encode(self, text: str) -> Ids:
        with self._lock:
            return np.array(self._tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32)


def _with_parsed_arguments(message: Message) -> Message:
    """Templates take a call's arguments as a mapping."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
