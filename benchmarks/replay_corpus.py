"""Attempts at tasks under four kinds of harness, as random ids.

The prompts' sizes are the harnesses' own. The rest is assumed, to give the paper's 14.7 calls per episode.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from mhrl import tree
from mhrl.episode import Call, Ending, Grade, Rollout, Tokens, Verdict
from mhrl.store.ledger import Label, Ledger, Planned, open_ledger
from mhrl.store.manifest import Manifest, freeze

Episode = tuple[str, str, list[Tokens]]
"""A task, a harness and the calls."""


class Shape(NamedTuple):
    prompt: int
    calls: int
    sampled: int
    observed: int
    history: Literal["rewritten", "thinking dropped", "appended"]


HARNESSES = {
    "aider": Shape(2_900, 3, 600, 1_500, "rewritten"),
    "openhands": Shape(6_000, 22, 300, 700, "thinking dropped"),
    "qwen-code": Shape(16_500, 14, 300, 700, "appended"),
    "swe-agent": Shape(1_500, 20, 300, 700, "thinking dropped"),
}


def episodes(tasks: int, attempts: int, words: int, shorten: int) -> Iterator[Episode]:
    """Every length is divided by `shorten`. A reply or an observation is 0.5 to 1.5 times its mean."""
    random = np.random.default_rng(0)

    def text(length: float) -> tree.Ids:
        return random.integers(words, size=max(1, round(length)), dtype=np.int32)

    def calls(shape: Shape, prompt: tree.Ids) -> Iterator[Tokens]:
        history = prompt
        for _ in range(shape.calls):
            reply, observation = (
                text(mean * random.uniform(0.5, 1.5) / shorten) for mean in (shape.sampled, shape.observed)
            )
            yield Tokens(history, reply, -random.random(len(reply), np.float32))
            kept = reply[2 * len(reply) // 3 :] if shape.history == "thinking dropped" else reply
            history = np.concatenate([history, kept, observation])
            if shape.history == "rewritten":
                history[len(prompt) // 2 :] = text(len(history) - len(prompt) // 2)

    for task in range(tasks):
        for harness, shape in HARNESSES.items():
            prompt = text(shape.prompt / shorten)
            for _ in range(attempts):
                yield f"task{task}", harness, list(calls(shape, prompt))


def unshared(words: int, shorten: int) -> Iterator[Episode]:
    """Single calls of 2,000 to 30,000 tokens, no two of which start alike."""
    random = np.random.default_rng(0)
    for number, length in enumerate(random.integers(2_000, 30_000, 16) // shorten):
        prompt, reply = np.split(random.integers(words, size=length, dtype=np.int32), [-300 // shorten])
        prompt[0] = number
        yield f"task{number}", "any", [Tokens(prompt, reply, np.zeros(len(reply), np.float32))]


def record(ledger: Ledger, corpus: Iterable[Episode]) -> None:
    plan = []
    for number, (task, harness, tokens) in enumerate(corpus):
        label = Label(str(number), "collect", "nobody", harness, "1", task, number)
        calls = [Call([], {}, each, usage=each.usage) for each in tokens]
        ledger.add_rollout(label, Rollout(Ending.FINISHED, b"", calls))
        ledger.set_grade(label.key, "", label.key, Grade(Verdict.UNRESOLVED))
        plan.append(Planned("collect", "base", None, harness, task, number, label.key))
    ledger.set_plan(plan)


def freeze_all(ledger: Ledger, folder: Path) -> Manifest:
    return freeze(ledger, ledger.outcomes().with_columns(kept=pl.lit(True)), "nobody", 1.0, folder)


def manifest_of(corpus: Iterable[Episode], folder: Path) -> Manifest:
    with open_ledger(None, write=True) as ledger:
        record(ledger, corpus)
        return freeze_all(ledger, folder)
