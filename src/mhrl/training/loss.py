"""The loss of each sampled token, and the check that a manifest may be replayed at all."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mhrl.errors import IntegrityError
from mhrl.training.settings import ReplaySettings

_MAX_LOG_RATIO = 20
_MAX_KL = 10


class Terms(NamedTuple):
    """One value per sampled token. SFT has only the loss."""

    loss: Tensor
    kl: Tensor | None = None
    ratio: Tensor | None = None
    clipped: Tensor | None = None
    """Whether a clip has stopped the token from pulling."""


def replay_loss(
    logprobs: Tensor, recorded: Tensor, reference: Tensor, advantages: Tensor, settings: ReplaySettings
) -> Terms:
    """The clipped importance-weighted policy gradient, plus the k3 estimate of KL to the starting model."""
    ratio = (logprobs - recorded).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    free = -advantages * ratio
    clipped = torch.maximum(free, -advantages * ratio.clamp(1 - settings.clip, 1 + settings.clip))
    policy = torch.where(advantages < 0, torch.minimum(clipped, -advantages * settings.dual_clip), clipped)
    drift = (reference - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    kl = (drift.expm1() - drift).clamp(max=_MAX_KL)
    return Terms(policy + settings.kl * kl, kl, ratio, policy != free)


def check_first_ratios(differences: Iterable[NDArray[np.floating]], own: bool) -> float:
    """The effective-sample-size share before any step, from log-probabilities less the recorded ones.

    `own` says that the weights to be trained are those that collected.
    """
    sums = np.zeros(4)
    for block in differences:
        log_ratios = np.clip(block.astype(np.float64), -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        ratios = np.exp(log_ratios)
        sums += len(block), ratios.sum(), (ratios**2).sum(), np.abs(log_ratios).sum()
    _, mean, square, gap = (sums / sums[0]).tolist()
    share: float = mean**2 / square
    # Written so that NaN fails. Rounding in bf16 stays several times under these bounds.
    if own and not (share >= 0.98 and gap <= 0.05):
        raise IntegrityError(
            f"The trainer and the sampler disagree about the same weights: the mean absolute log-ratio is "
            f'{gap:.3f} and the effective-sample-size share {share:.3f}. Try precision = "fp32" in the study.'
        )
    if not share >= 0.8:
        raise IntegrityError(
            f"The starting model is too far from the one that collected: the effective-sample-size share is "
            f"{share:.3f}, under 0.8. Lower the warm start's learning_rate or epochs."
        )
    return share
