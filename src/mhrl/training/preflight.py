"""What can be known of training before days are spent on collecting for it."""

import shutil
from collections.abc import Sequence

import torch

from mhrl.errors import HostError, InputError
from mhrl.models import compute_dtype, release_memory, round_weights
from mhrl.training.launch import local_devices
from mhrl.training.learner import prepare
from mhrl.training.memory import estimate
from mhrl.training.settings import OptimizerSettings, Placement
from mhrl.weights import Weights


def require_trainable(
    start: Weights, stages: Sequence[OptimizerSettings], placement: Placement, gpus: list[int] | None
) -> None:
    if placement.launcher and not shutil.which(placement.launcher[0]):
        raise InputError(f"machine.launcher cannot start: there is no program {placement.launcher[0]!r}.")
    devices = local_devices(placement, gpus)
    for lora_rank in {settings.lora_rank for settings in stages}:
        _try(start, lora_rank, devices if torch.cuda.is_available() else [])
    release_memory()


@torch.no_grad()
def _try(start: Weights, lora_rank: int | None, gpus: list[int]) -> None:
    dtype = compute_dtype(start.precision)
    try:
        scorer = prepare(start, lora_rank, 0, dtype)
        round_weights(scorer.parameters(), dtype)
        scorer(scorer.trial_pack(), 1.0)
    except (RuntimeError, AttributeError, LookupError, TypeError) as error:
        remedies = ['precision = "fp32"'] * (dtype != torch.float32) + ["no lora_rank"] * bool(lora_rank)
        hint = f" Try {' or '.join(remedies)}." if remedies else ""
        raise InputError(f"{start.name} fails a trial pass in the trainer, with {error!r}.{hint}") from error
    if gpus and (room := estimate(scorer, dtype, torch.device("cuda", gpus[0]), len(gpus)).room) <= 0:
        raise HostError(
            f"Training {start.name} leaves no room for activations: each of {len(gpus)} GPUs is "
            f"{-room / 1e9:.0f} GB short. Use more GPUs, or set lora_rank."
        )
