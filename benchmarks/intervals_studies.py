"""Simulated two-arm studies. Each draws its tasks anew, so the truth is the difference over all tasks."""

import itertools
from typing import NamedTuple

import numpy as np

from mhrl.analysis.allocation import Prior, apportion
from mhrl.keys import seed_from

CONCENTRATION = 1.275
"""a + b of the paper's solve rates, Beta(0.055, 1.22): most tasks are all but never solved."""
EARLIER_ATTEMPTS = 24
DESIGNS = ("equal tasks", "unequal tasks", "4 harnesses", "allocated")
EFFECTS = {"none": 0.0, "both ways": 0.1, "halved": 0.5, "wiped out": 1.0}
"""What becomes of the first arm's rates in the second, and the share of its mean rate that is then lost."""


class Cell(NamedTuple):
    design: str
    effect: str
    tasks: int
    rate: float
    attempts: int

    @property
    def truth(self) -> float:
        return self.rate * EFFECTS[self.effect]


def grid() -> list[Cell]:
    sizes, rates = (20, 35, 50, 100, 200, 500), (0.02, 0.06, 0.2, 0.5)
    cells = itertools.starmap(Cell, itertools.product(DESIGNS, EFFECTS, sizes, rates, (1, 2, 4, 8)))
    return [cell for cell in cells if (cell.design, cell.attempts) != ("allocated", 1)]


def simulate(cell: Cell, studies: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Studies × tasks of differences, and each study's median attempts."""
    rng, shape = np.random.default_rng(seed_from(cell, seed)), (studies, cell.tasks)

    def unequal(mean: float) -> np.ndarray:
        return rng.beta(CONCENTRATION * mean, CONCENTRATION * (1 - mean), shape)

    first = np.full(shape, cell.rate) if cell.design == "equal tasks" else unequal(cell.rate)
    second = first * (1 - EFFECTS[cell.effect])
    if cell.effect == "both ways":
        second = np.where(rng.random(shape) < 0.5, unequal(0.8 * cell.rate), first)
    attempts = np.full(shape, cell.attempts)
    if cell.design == "allocated":
        # A fit for each study would take most of the time. benchmarks/allocation.py does make one.
        prior = Prior(CONCENTRATION * cell.rate, CONCENTRATION * (1 - cell.rate))
        variances = prior.variances(rng.binomial(EARLIER_ATTEMPTS, first), EARLIER_ATTEMPTS)
        attempts = np.array([apportion(each, cell.attempts * cell.tasks) for each in variances])
    # Harnesses that share a task's rate and its effect are the hard case: their mean averages neither away.
    episodes = attempts * (4 if cell.design == "4 harnesses" else 1)
    differences = (rng.binomial(episodes, first) - rng.binomial(episodes, second)) / episodes
    return differences, np.median(attempts, axis=1)
