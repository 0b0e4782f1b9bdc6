"""Questions to an engine that show, before any episode, what it can be trusted with."""

from dataclasses import dataclass

import numpy as np

from mhrl.engines.engine import BadRequest, Chat, Completion, Engine, Request
from mhrl.engines.remote import HELLO
from mhrl.engines.vllm import VllmEngine
from mhrl.errors import HostError

_FILLER = " ".join(["This sentence only takes up room."] * 8)
_FUNCTION = {"name": "wait", "description": _FILLER, "parameters": {"type": "object", "properties": {}}}
_WITH_TOOL = Chat(HELLO.messages, [{"type": "function", "function": _FUNCTION}])
_LONGER = Chat([{"role": "user", "content": f"{_FILLER} {HELLO.messages[0]['content']}"}])


@dataclass(frozen=True)
class Probe:
    engine: Engine
    temperature: float
    max_tokens: int

    async def ask(self, chat: Chat) -> Completion:
        return await self.engine.complete(Request(chat, self.temperature, self.max_tokens, 0))

    async def greet(self) -> None:
        try:
            await self.ask(HELLO)
        except BadRequest as error:
            raise HostError(f"The model does not answer a greeting: {error}") from error

    async def require_true_logprobs(self) -> None:
        chat = Chat([{"role": "user", "content": "Name any five animals."}])
        tokens = (await self.ask(chat)).tokens
        if tokens is None or tokens.logprobs is None:
            raise HostError(
                "The server returns no token ids, so it cannot collect. Use vLLM 0.10.2 or later."
            )
        engine, tempered = self.engine, self.temperature != 1
        # A server can give zeros for what it did not compute. From our own engine they mean certainty.
        blank = isinstance(engine, VllmEngine) and not tokens.logprobs.any()
        if blank or not np.isfinite(tokens.logprobs).all() or tokens.logprobs.max() > 1e-4:
            raise HostError(
                f"The server's log-probabilities cannot be the policy's: {tokens.logprobs.tolist()}."
            )
        if tempered and isinstance(engine, VllmEngine) and not await engine.tempers_logprobs():
            raise HostError(
                "The server's log-probabilities ignore the temperature, so training would weigh tokens "
                "wrongly. Start it with --logprobs-mode processed_logprobs, or set episode.temperature to 1."
            )

    async def drops_tools(self) -> bool:
        """A template with no place for tools drops them in silence, which shows only in the prompt's size.

        That size means nothing if it does not grow with the text either.
        """
        least = (await self.ask(HELLO)).usage.prompt + 10
        return (await self.ask(_WITH_TOOL)).usage.prompt <= least < (await self.ask(_LONGER)).usage.prompt
