"""Which calls go into which step. Advantages play no part, so the arms of one seed get the same steps."""

from collections.abc import Collection, Iterator
from itertools import count, islice

import numpy as np
import polars as pl

from mhrl.store.manifest import Manifest
from mhrl.training.settings import OptimizerSettings

Step = list[int]
_FEWEST_STEPS = 256
"""The default rate needs a few hundred steps to change the weights that are served."""


def plan_steps(
    manifest: Manifest,
    settings: OptimizerSettings,
    seed: int,
    harnesses: Collection[str],
    total: int | None = None,
) -> list[Step]:
    """The steps of `settings.epochs`, or else the first `total` steps of as many epochs as that takes."""
    epochs = _epochs(manifest, settings, seed, harnesses)
    if total is None:
        return [step for epoch in islice(epochs, settings.epochs) for step in epoch]
    return list(islice((step for epoch in epochs for step in epoch), total))


def round_shares(total: int, rounds: int) -> list[int]:
    """How many of `total` steps each round takes."""
    return [total // rounds + (number < total % rounds) for number in range(rounds)]


def token_weights(manifest: Manifest, step: Step) -> dict[int, float]:
    """The weight of each token of each call: every episode weighs the same, and the step weighs 1."""
    calls = manifest.calls[step].with_columns(sampled=pl.col("length") - pl.col("prompt_length"))
    weights = calls.select(1 / (pl.col("sampled").sum().over("row") * pl.col("row").n_unique()))
    return dict(zip(step, weights.to_series(), strict=True))


def _epochs(
    manifest: Manifest, settings: OptimizerSettings, seed: int, harnesses: Collection[str]
) -> Iterator[list[Step]]:
    """A tree, which is all attempts at one task under one harness, is divided only in the paper's regime."""
    trees = manifest.groups("task", "harness").filter(pl.col("harness").is_in(list(harnesses)))
    units: list[Step] = trees["call"].to_list()
    if settings.regime == "records":
        units = [[call] for calls in units for call in calls]
        sizes, budget = [1] * len(units), 1
    else:
        sizes = [manifest.distinct_tokens(calls) for calls in units]
        budget = settings.step_tokens or min(settings.most_step_tokens, sum(sizes) // _FEWEST_STEPS)
    random = np.random.default_rng(seed)
    for _ in count() if units else ():
        steps: list[Step] = []
        room = 0
        for index in random.permutation(len(units)).tolist():
            if sizes[index] > room:
                steps.append([])
                room = budget
            steps[-1] += units[index]
            room -= sizes[index]
        yield steps
