import asyncio

import pytest
from helpers import manifest_of
from training_jobs import TEMPERATURE

from mhrl.engines.embedded import EmbeddedEngine
from mhrl.engines.engine import Chat, Request
from mhrl.engines.settings import EngineSettings


@pytest.fixture(scope="session")
def episodes(tiny):
    """Two-call episodes that the real engine sampled: 4 tasks × 2 harnesses × 4 attempts."""

    async def episode(engine, number):
        task, harness = f"w{number // 8}", f"w{10 + number // 4 % 2}"
        messages, calls = [{"role": "user", "content": f"{harness} {task} w20 w21 w22 w23"}], []
        for turn in range(2):
            completion = await engine.complete(Request(Chat(messages), TEMPERATURE, 6, 2 * number + turn))
            messages = [*messages, completion.message, {"role": "user", "content": "w30"}]
            calls.append(completion.tokens)
        return task, harness, int(number % 8 in (0, 1, 2, 5)), calls

    async def collect(engine):
        return await asyncio.gather(*(episode(engine, number) for number in range(32)))

    with EmbeddedEngine(tiny, EngineSettings()).running() as engine:
        return asyncio.run(collect(engine))


@pytest.fixture(scope="session")
def manifest(tiny, episodes):
    return manifest_of(episodes, tiny.key, TEMPERATURE)
