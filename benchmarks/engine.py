"""The embedded engine beside transformers' own batched `generate`, on the same model, calls and precision.

    python benchmarks/engine.py [MODEL]

Each workload is a set of episodes whose every turn samples a fixed number of tokens, so both sides do the
same job. `generate` takes each turn of all episodes as one padded batch. Neither side's loading is timed.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhrl.engines.embedded import EmbeddedEngine
from mhrl.engines.engine import Chat, Request
from mhrl.engines.settings import EngineSettings
from mhrl.episode import Message
from mhrl.models import compute_dtype
from mhrl.weights import Weights, find_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 32
WORKLOADS = {
    # tasks, attempts, turns, words in the prompt, words in each observation
    "one call": (1, 1, 1, 100, 0),
    "nothing shared": (32, 1, 1, 100, 0),
    "short episodes": (8, 4, 3, 100, 30),
    "long episodes": (2, 8, 4, 1000, 100),
}
Episodes = list[list[list[Message]]]


def make_episodes(tasks: int, attempts: int, turns: int, prompt: int, observed: int) -> Episodes:
    """Histories are fixed beforehand, so our engine can reuse the prompts but not its own replies."""
    random, vocabulary = np.random.default_rng(0), ["file", "test", "line", "error", "value", "name", "list"]

    def say(role: str, words: int) -> Message:
        return {"role": role, "content": " ".join(random.choice(vocabulary, words))}

    episodes = []
    for issue in [say("user", prompt) for _ in range(tasks)]:
        for _ in range(attempts):
            calls = [[issue]]
            for _ in range(turns - 1):
                calls.append([*calls[-1], say("assistant", REPLY_TOKENS), say("user", observed)])
            episodes.append(calls)
    return episodes


def time_ours(weights: Weights, episodes: Episodes) -> float:
    engine = EmbeddedEngine(weights, EngineSettings())
    engine.sampler.stop_ids = frozenset()

    async def episode(seed: int, calls: list[list[Message]]) -> None:
        for messages in calls:
            await engine.complete(Request(Chat(messages), 1.0, REPLY_TOKENS, seed))

    async def run() -> float:
        await episode(0, [[{"role": "system", "content": "Warm up."}]])
        started = time.perf_counter()
        await asyncio.gather(*(episode(seed, calls) for seed, calls in enumerate(episodes)))
        return time.perf_counter() - started

    with engine.running():
        return asyncio.run(run())


def time_generate(weights: Weights, episodes: Episodes) -> float:
    tokenizer = AutoTokenizer.from_pretrained(weights.folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(weights.folder, dtype=compute_dtype(weights.precision))
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    def turn(calls: list[list[Message]]) -> None:
        batch = tokenizer.apply_chat_template(
            calls, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        lengths = {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
        model.generate(**batch.to(model.device), **lengths, do_sample=True, top_k=0).cpu()

    turn([[{"role": "system", "content": "Warm up."}]])
    started = time.perf_counter()
    for calls in zip(*episodes, strict=True):
        turn(list(calls))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL, help="a folder, or a model on the hub")
    weights = find_weights(parser.parse_args().model, Path())
    for name, shape in WORKLOADS.items():
        episodes = make_episodes(*shape)
        ours, theirs = time_ours(weights, episodes), time_generate(weights, episodes)
        figures = {"ours_s": ours, "generate_s": theirs, "speed_up": theirs / ours}
        print(json.dumps({"workload": name} | {key: round(value, 2) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
