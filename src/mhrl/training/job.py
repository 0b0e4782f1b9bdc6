"""One checkpoint's training, as plain values. Nothing here needs torch."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mhrl.store.manifest import Manifest
from mhrl.training.settings import OptimizerSettings, Placement
from mhrl.training.steps import Step
from mhrl.weights import Weights

RECORD_FILE, STEPS_FILE = "training.json", "steps.parquet"
"""In each checkpoint: how its training went, in all and step by step."""


@dataclass(frozen=True)
class Job:
    name: str
    """The same in each round of an arm."""
    key: str
    run: Path
    placement: Placement
    start: Weights
    """What the first round starts from, and the KL term holds to."""
    manifest: Manifest
    settings: OptimizerSettings
    steps: list[Step]
    seed: int = 0
    advantages: NDArray[np.float64] | None = None
    """One per episode of the manifest. Without them the job is SFT."""
    earlier: tuple[str, ...] = ()
    """The keys of the rounds that this one carries on from."""
    rounds: int = 1

    @property
    def label(self) -> str:
        return job_label(self.name, len(self.earlier) + 1, self.rounds)

    @property
    def is_last(self) -> bool:
        return len(self.earlier) + 1 == self.rounds

    @property
    def tensorboard(self) -> Path:
        words = re.findall(r"\w+", self.name, re.ASCII)
        return self.run / "tensorboard" / f"{'-'.join(words)[:80]}-{(*self.earlier, self.key)[0][:8]}"


def job_label(name: str, number: int = 1, rounds: int = 1) -> str:
    return f"train {name}" + (f", round {number}" if rounds > 1 else "")


def checkpoint_folder(run: Path, key: str) -> Path:
    return run / "checkpoints" / key


def resume_folder(run: Path, key: str) -> Path:
    return run / "resume" / key
