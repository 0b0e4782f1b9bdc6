"""Success-only SFT and the RL replay. They are one loop with two losses, and every rank runs it."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mhrl.errors import HostError, IntegrityError
from mhrl.progress import Progress
from mhrl.store.manifest import Manifest
from mhrl.training.checkpoints import export, load_point, save_point
from mhrl.training.diagnostics import SUMS, Figures, open_board, pack_sums, step_figures, write_steps
from mhrl.training.group import Group
from mhrl.training.job import RECORD_FILE, STEPS_FILE, Job, checkpoint_folder, resume_folder
from mhrl.training.learner import Learner
from mhrl.training.loss import Terms, check_first_ratios, replay_loss
from mhrl.training.packing import Pack
from mhrl.training.reference import differences, reference_logprobs, score
from mhrl.training.settings import ReplaySettings
from mhrl.training.steps import Step, token_weights

Objective = Callable[[Pack, Tensor], Terms]
"""From a pack and the log-probabilities of its sampled tokens to the loss of each."""


def train(job: Job, group: Group, out: Path, progress: Progress) -> None:
    """The leader writes the checkpoint's files into `out`."""
    try:
        _train(job, group, out, progress)
    except torch.OutOfMemoryError as error:
        raise HostError(
            f"{job.label}: the GPU is out of memory. Use more GPUs, set lora_rank, or lower "
            f"machine.micro_batch_tokens or engine.context_tokens. {error}"
        ) from error


def _train(job: Job, group: Group, out: Path, progress: Progress) -> None:
    manifest, points = job.manifest, resume_folder(job.run, job.key)
    longest = int(manifest.calls["length"].to_numpy().max())
    learner = Learner(job.start, job.settings, job.seed, group, longest, job.placement.micro_batch_tokens)
    objective, before, share = (
        (imitation, [], None) if job.advantages is None else _begin(learner, job, progress)
    )
    history = load_point(learner, points) or list(before)
    saved, last_saved = time.monotonic(), len(history)
    with open_board(job.tensorboard if group.leads else None, history) as board:
        for step in job.steps[len(history) - len(before) :]:
            progress(job.label, len(history) - len(before), len(job.steps))
            if len(history) > last_saved and group.leaders(
                time.monotonic() - saved >= job.placement.resume_every_s
            ):
                save_point(learner, history, points)
                saved, last_saved = time.monotonic(), len(history)
            history.append(take_step(learner, manifest, step, objective))
            board.add(len(history), history[-1])
            if history[-1].gradient_norm is None:
                _check_skipped(job, history[len(before) :])
    if not job.is_last and len(history) > last_saved:
        save_point(learner, history, points)
    changed = export(learner, job, out)
    if group.leads:
        write_steps(history, out / STEPS_FILE)
        record = {
            "steps": sum(each.gradient_norm is not None for each in history[len(before) :]),
            "ess": share,
            "changed_in_bf16_pct": 100 * changed,
            "layout": "trees" if learner.scorer.trees else "rows",
        }
        (out / RECORD_FILE).write_text(json.dumps(record))
    progress(job.label, len(job.steps), len(job.steps))


def take_step(learner: Learner, manifest: Manifest, step: Step, objective: Objective) -> Figures:
    started = time.perf_counter()
    sums = accumulate_gradient(learner, manifest, step, objective)
    return step_figures(sums, learner.update(), time.perf_counter() - started)


def accumulate_gradient(
    learner: Learner, manifest: Manifest, step: Step, objective: Objective
) -> list[float]:
    group, by_call = learner.group, token_weights(manifest, step)
    sums = torch.zeros(SUMS, dtype=torch.float64, device=group.device)
    # Only a ratio to recorded probabilities needs the temperature that they were sampled at.
    temperature = 1.0 if objective is imitation else manifest.temperature
    for pack, logprobs in learner.passes(manifest.records(step), temperature):
        weights = _beside(logprobs, np.repeat([by_call[call] for call in pack.calls], pack.counts))
        terms = objective(pack, logprobs)
        # Sharding averages the ranks' gradients, and each of these is a part of a sum.
        (group.size * (terms.loss * weights).sum()).backward()
        sums += pack_sums(terms, weights, len(pack.tokens))
    return group.total(sums).tolist()


def imitation(pack: Pack, logprobs: Tensor) -> Terms:
    return Terms(-logprobs)


def replay(
    manifest: Manifest,
    reference: NDArray[np.float32],
    advantages: NDArray[np.float64],
    settings: ReplaySettings,
) -> Objective:
    by_call = advantages[manifest.calls["row"].to_numpy()]

    def objective(pack: Pack, logprobs: Tensor) -> Terms:
        recorded = _beside(logprobs, manifest.recorded(pack.calls))
        anchor = _beside(logprobs, reference[manifest.sampled(pack.calls)])
        credit = _beside(logprobs, np.repeat(by_call[pack.calls], pack.counts))
        return replay_loss(logprobs, recorded, anchor, credit, settings)

    return objective


def _begin(learner: Learner, job: Job, progress: Progress) -> tuple[Objective, list[Figures], float]:
    """The RL objective, the steps of earlier rounds, and the effective-sample-size share before this one."""
    manifest = job.manifest
    assert job.advantages is not None and isinstance(job.settings, ReplaySettings)
    if any(np.isnan(block).any() for block in manifest.logprobs.blocks()):
        raise IntegrityError("The manifest holds forced tokens, which only SFT may train on.")
    reference = reference_logprobs(learner, job, progress)
    objective = replay(manifest, reference, job.advantages, job.settings)
    if not job.earlier:
        own = manifest.collector == job.start.key
        return objective, [], check_first_ratios(differences(reference, manifest), own)
    if not (before := load_point(learner, resume_folder(job.run, job.earlier[-1]))):
        folders = " ".join(str(checkpoint_folder(job.run, key)) for key in job.earlier)
        raise IntegrityError(
            f"{job.label}: the optimizer's state from the round before is gone. To train the earlier rounds "
            f"again, remove {folders}"
        )
    calls = manifest.groups("task")["call"][0].to_list()
    return (
        objective,
        before,
        check_first_ratios([score(learner, manifest, calls) - manifest.recorded(calls)], True),
    )


def _check_skipped(job: Job, done: list[Figures]) -> None:
    if (skipped := sum(each.gradient_norm is None for each in done)) > len(job.steps) // 10:
        raise IntegrityError(f"{job.label}: {skipped} of {len(job.steps)} gradients were not finite.")


def _beside(tensor: Tensor, values: NDArray[np.floating]) -> Tensor:
    """The copy does not wait for the device, which is still busy with the forward pass."""
    return torch.tensor(values, dtype=tensor.dtype).to(tensor.device, non_blocking=True)
