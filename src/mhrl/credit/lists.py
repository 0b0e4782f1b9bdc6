"""Advantages for another trainer, which holds its batch in lists."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from mhrl.credit.assign import assign
from mhrl.credit.groups import Floats
from mhrl.credit.rules import load_rule
from mhrl.errors import InputError


def advantages(
    rule: str,
    tasks: Sequence[str | int],
    harnesses: Sequence[str],
    rewards: Sequence[float | None],
    *,
    seed: int = 0,
) -> Floats:
    """One advantage per episode. A reward of None or NaN is ungraded: it joins no group, and gets 0."""
    if not len(tasks) == len(harnesses) == len(rewards):
        raise InputError(
            f"Each episode needs a task, a harness and a reward, but the lists hold {len(tasks)}, "
            f"{len(harnesses)} and {len(rewards)}."
        )
    if np.isinf(values := np.array(rewards, np.float64)).any():
        raise InputError(f"rewards[{np.isinf(values).argmax()}] is infinite.")
    table = pl.DataFrame({"task": tasks, "harness": harnesses, "reward": values})
    return np.nan_to_num(assign(table, load_rule(rule, Path()), seed).advantages)
