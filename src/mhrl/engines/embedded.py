"""The embedded engine: a transformers model in this process, sampling on a thread of its own."""

import asyncio
import ctypes
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress

import numpy as np
import torch

from mhrl.engines.batcher import Batcher
from mhrl.engines.engine import BadRequest, Completion, Request
from mhrl.engines.sequences import Sequence
from mhrl.engines.serial import SerialSampler
from mhrl.engines.settings import EngineSettings
from mhrl.engines.template import Template
from mhrl.episode import Tokens
from mhrl.errors import HostError
from mhrl.models import adopt_attend, compute_dtype, load_model, release_memory, round_weights
from mhrl.weights import Weights


class EmbeddedEngine:
    def __init__(self, weights: Weights, settings: EngineSettings) -> None:
        self._template = Template(weights.folder, settings)
        self.context_tokens = self._template.context_tokens
        model = load_model(weights.folder)
        kind = Batcher if adopt_attend(model) else SerialSampler
        round_weights(model.parameters(), compute_dtype(weights.precision))
        torch.nn.Module.to(model, "cuda" if torch.cuda.is_available() else "cpu")
        self.sampler = kind(model, self._template.stop_ids)
        self._arrivals: queue.SimpleQueue[tuple[Sequence, Future[None]] | None] = queue.SimpleQueue()
        self._failure: HostError | None = None

    async def complete(self, request: Request) -> Completion:
        chat, template = request.chat, self._template
        if chat.tools and not template.tool_format:
            raise BadRequest("The model's chat template has no tools that are called with <tool_call>.")
        prompt = await asyncio.to_thread(template.prompt, chat)
        ended: Future[None] = Future()
        max_length = min(len(prompt) + request.max_tokens, self.context_tokens)
        random = np.random.default_rng(request.seed)
        sequence = Sequence(prompt.tolist(), max_length, request.temperature, random, ended.cancelled)
        if stops := chat.stops:
            reach = 4 + max(len(stop.encode()) for stop in stops)
            sequence.stops = lambda sampled: any(map(template.decode(sampled[-reach:]).__contains__, stops))
        self._arrivals.put((sequence, ended))
        await asyncio.wrap_future(ended)
        if self._failure:
            raise self._failure
        sampled = sequence.tokens[len(prompt) :]
        message = await asyncio.to_thread(template.reply, chat, prompt, sampled, request.seed)
        stopped = "tool_calls" if "tool_calls" in message else "stop"
        tokens = Tokens(prompt, np.array(sampled, np.int32), np.array(sequence.logprobs, np.float32))
        return Completion(
            message, stopped if self.sampler.has_stopped(sequence) else "length", tokens, tokens.usage
        )

    @contextmanager
    def running(self) -> Iterator[EmbeddedEngine]:
        _release_openmp_threads()
        thread = threading.Thread(target=self._serve, name="engine")
        thread.start()
        try:
            yield self
        finally:
            self._arrivals.put(None)
            thread.join()
            self.sampler.close()
            release_memory()

    def _serve(self) -> None:
        live: dict[Sequence, Future[None]] = {}
        while True:
            while not live or not self._arrivals.empty():
                if (arrival := self._arrivals.get()) is None:
                    return
                live[arrival[0]] = arrival[1]
                self.sampler.waiting.append(arrival[0])
            for sequence in self._step() or (live if self._failure else ()):
                with suppress(KeyError, InvalidStateError):  # Its episode is over.
                    live[sequence].set_result(None)
            live = {sequence: ended for sequence, ended in live.items() if not ended.done()}

    def _step(self) -> list[Sequence]:
        """After a failed step the cache cannot be trusted, so every later call fails with its cause."""
        try:
            return [] if self._failure else self.sampler.step()
        except Exception as error:  # noqa: BLE001 - It is raised again in each waiting call.
            self._failure = HostError(f"The embedded engine failed: {error}")
            self._failure.__cause__ = error
            return []


def _release_openmp_threads() -> None:
    """While this thread's idle team exists, libgomp lets the engine's team sleep between operators, which
    slows decoding by half. A later operator on this thread simply starts a new team.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft
