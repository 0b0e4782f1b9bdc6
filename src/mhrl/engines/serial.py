"""Sampling one sequence at a time through transformers' own cache, for a model that cannot take `attend`."""

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from mhrl.engines.sequences import Sampler, Sequence, sample


class SerialSampler(Sampler):
    def __init__(self, model: PreTrainedModel, stop_ids: frozenset[int]) -> None:
        super().__init__(model, stop_ids)
        model.generation_config = GenerationConfig()  # Its penalties and stop tokens would apply.

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        sequence = self.waiting.popleft()

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            """`generate` takes the likeliest token, so leave it only the one that was sampled."""
            sample([sequence], logits)
            chosen = torch.zeros_like(logits)
            chosen[0, sequence.tokens[-1]] = 1
            return chosen

        def is_over(ids: Tensor, *scores: object, **options: object) -> Tensor:
            return torch.tensor([self.has_stopped(sequence) or sequence.abandoned()], device=ids.device)

        prompt = torch.tensor([sequence.tokens], device=self._model.device)
        self._model.generate(  # type: ignore[operator]
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=sequence.max_length - len(sequence.tokens),
            logits_processor=[choose],
            stopping_criteria=[is_over],
        )
        return [sequence]
