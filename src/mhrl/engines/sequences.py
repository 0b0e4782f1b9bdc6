"""A call that the embedded engine is answering, and how its next token is drawn."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from mhrl.engines.blocks import Lease
from mhrl.models import log_probabilities


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then what has been sampled."""
    max_length: int
    temperature: float
    random: np.random.Generator
    abandoned: Callable[[], bool] = lambda: False
    stops: Callable[[list[int]], bool] = lambda sampled: False
    """Whether the sampled tokens end in a stop string."""
    logprobs: list[float] = field(default_factory=list)
    lease: Lease = field(default_factory=Lease)
    computed: int = 0
    """How many of the tokens have their keys and values in the cache."""


class Sampler(ABC):
    def __init__(self, model: PreTrainedModel, stop_ids: frozenset[int]) -> None:
        self._model, self.stop_ids = model, stop_ids
        self.waiting: deque[Sequence] = deque()

    @abstractmethod
    def step(self) -> list[Sequence]:
        """Advance the sequences, and return those that have ended."""

    def close(self) -> None:
        """Let go of the memory, whoever still holds the sampler."""
        del self._model

    def has_stopped(self, sequence: Sequence) -> bool:
        tokens = sequence.tokens
        return tokens[-1] in self.stop_ids or sequence.stops(tokens[-len(sequence.logprobs) :])


def sample(sequences: list[Sequence], logits_sv: Tensor) -> None:
    """Each sequence draws from its own generator, so its sample does not depend on its neighbours."""
    temperatures = logits_sv.new_tensor([[s.temperature] for s in sequences], dtype=torch.float32)
    logprobs_sv = log_probabilities(logits_sv, temperatures.where(temperatures > 0, 1.0))
    cumulative_sv = logprobs_sv.exp().cumsum(-1, dtype=torch.float64)
    totals = cumulative_sv[:, -1:]
    if not totals.isfinite().all():
        raise FloatingPointError("the logits are not finite")
    draws = totals.new_tensor([[1.0 - s.random.random()] for s in sequences]) * totals
    chosen = torch.searchsorted(cumulative_sv, draws)
    if not temperatures.all():
        chosen = chosen.where(temperatures > 0, logprobs_sv.argmax(-1, keepdim=True))
    logprobs = logprobs_sv.gather(1, chosen)[:, 0].tolist()
    for sequence, token, logprob in zip(sequences, chosen[:, 0].tolist(), logprobs, strict=True):
        sequence.tokens.append(token)
        sequence.logprobs.append(logprob)
