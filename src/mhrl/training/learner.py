"""A model that is ready to train: fp32 weights and their optimizer, on one device or sharded over several."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
lazy from peft import LoraConfig, LoraModel
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from mhrl.errors import InputError
from mhrl.models import compute_dtype, load_model, round_weights, varies_with_length
from mhrl.training.group import Group
from mhrl.training.memory import estimate
from mhrl.training.packing import Pack, Record
from mhrl.training.replay import Scorer
from mhrl.training.schedule import Schedule
from mhrl.training.settings import OptimizerSettings
from mhrl.weights import Weights

_LORA_ALPHA = 32


class Learner:
    def __init__(
        self,
        start: Weights,
        settings: OptimizerSettings,
        seed: int,
        group: Group,
        longest_call: int,
        pack_tokens: int | None = None,
    ) -> None:
        # Each rank cuts every step for itself, so ranks on unlike machines must agree on what decides that.
        self.group, self._settings = group, settings
        rounded = group.least(int(compute_dtype(start.precision) == torch.bfloat16))
        self._dtype = torch.bfloat16 if rounded else torch.float32
        self.scorer = scorer = prepare(start, settings.lora_rank, seed, self._dtype)
        model = scorer.model
        memory = estimate(scorer, self._dtype, group.device, group.size)
        self.memory = memory = replace(memory, room=group.least(int(memory.room)))
        tokens = (pack_tokens or memory.pack_tokens(longest_call)) if scorer.trees else 0
        self.schedule = Schedule(tokens, group.size, scorer.layer_rows / 2, alone=varies_with_length(model))
        if group.size == 1:
            scorer.to(group.device)
        else:
            self._shard()
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self.weights.values(), settings.rate, weight_decay=settings.weight_decay, fused=True
        )
        for weight in self.weights.values():  # A resume point is read into these, so they must exist.
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[weight] = {"step": torch.zeros((), device=group.device), **moments}

    def state(self) -> dict[str, Any]:
        """All that a step changes."""
        moments = self._optimizer.state
        return {name: {"weight": each.detach(), **moments[each]} for name, each in self.weights.items()}

    def passes(self, records: Mapping[int, Record], temperature: float) -> Iterator[tuple[Pack, Tensor]]:
        """This rank's packs with their log-probabilities. Take each one's gradient before asking for more."""
        with self._computing():
            for pack in self.schedule.packs(records, self.group.rank):
                if pack:
                    # Another layout's own attention may keep far more than the estimate.
                    plan = self.memory.plan(len(pack.tokens)) if self.scorer.trees else (self.memory.layers,)
                    yield pack, self.scorer(pack, temperature, *plan)
                elif (nothing := 0 * self.scorer(self.scorer.trial_pack(), temperature).sum()).requires_grad:
                    nothing.backward()  # The other ranks need this one's shard of each layer.

    def update(self) -> float:
        """Apply the gradient if it is finite, and return its norm."""
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self._settings.max_gradient_norm)
        if (norm := whole(norm)).isfinite():
            self._optimizer.step()
        self._optimizer.zero_grad()
        return float(norm)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Round the weights for the arithmetic, and sum their gradients in fp32, as sharding does itself."""
        if self.group.size > 1:
            yield
            self._sharded.reshard()  # A pass with no gradient leaves a copy that would go stale.
            return
        exact = [(weight, weight.data) for weight in self.weights.values()]
        round_weights(self.weights.values(), self._dtype)
        for weight, _ in exact:
            weight.grad_dtype = torch.float32
        try:
            yield
        finally:
            for weight, data in exact:
                weight.data = data

    def _shard(self) -> None:
        mesh = init_device_mesh(self.group.device.type, (self.group.size,))
        policy = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        uses = Counter(weight for _, weight in self.scorer.named_parameters(remove_duplicate=False))
        for layer in reversed(self.scorer.layers):
            if all(uses[weight] == 1 for weight in layer.parameters()):  # Shared weights stay with the root.
                fully_shard(layer, mesh=mesh, mp_policy=policy)
        self._sharded = fully_shard(self.scorer, mesh=mesh, mp_policy=policy)


def prepare(start: Weights, lora_rank: int | None, seed: int, dtype: torch.dtype) -> Scorer:
    """On the CPU. What is not to be trained is frozen, and rounded for good."""
    scorer = Scorer(model := load_model(start.folder))
    if lora_rank:
        add_adapters(model, lora_rank, seed)
    for name, part in model.named_modules():
        if name.endswith(("visual", "_tower", "vision_model")):
            part.requires_grad_(False)
    round_weights((weight for weight in model.parameters() if not weight.requires_grad), dtype)
    return scorer


def add_adapters(model: PreTrainedModel, rank: int, seed: int) -> LoraModel:
    """Freeze `model`, and give each of its linear layers but the head an adapter that starts at zero."""
    config = LoraConfig(r=rank, lora_alpha=_LORA_ALPHA, target_modules="all-linear")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed % 2**64)
        try:
            return LoraModel(model, config, "default")
        except ValueError as error:
            raise InputError(f"LoRA cannot adapt this model, so remove lora_rank: {error}") from error


def whole(tensor: Tensor) -> Tensor:
    """Of a tensor that may be sharded. Every rank has to ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
