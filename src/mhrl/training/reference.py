"""The starting model's log-probabilities on a manifest, computed once for all arms and seeds."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray

from mhrl.files import staged_file
from mhrl.progress import Progress
from mhrl.store.manifest import Manifest
from mhrl.training.job import Job
from mhrl.training.learner import Learner

_LABEL = "reference pass"


def reference_logprobs(learner: Learner, job: Job, progress: Progress) -> NDArray[np.float32]:
    """`learner` must still hold the starting weights. The result is mapped from a file, not read in.

    A later round's manifest serves one job, so only the calls of that job's steps are scored.
    """
    manifest, group = job.manifest, learner.group
    path = job.run / "references" / f"{manifest.key}-{job.key if job.earlier else job.start.key}.npy"
    if not group.leaders(group.leads and path.exists()):
        tasks = manifest.groups("task")["call"].to_list()
        if job.earlier:
            used = {call for step in job.steps for call in step}
            tasks = [some for calls in tasks if (some := [call for call in calls if call in used])]
        with ExitStack() as stack:
            if group.leads:
                partial, shape = stack.enter_context(staged_file(path)), (int(manifest.offsets[-1]),)
                values = np.lib.format.open_memmap(partial, "w+", np.float32, shape)
                stack.callback(values.flush)
            for done, calls in enumerate(tasks):
                progress(_LABEL, done, len(tasks))
                scores = score(learner, manifest, calls)
                if group.leads:
                    values[manifest.sampled(calls)] = scores
        progress(_LABEL, len(tasks), len(tasks))
        group.wait()
    return np.asarray(np.load(path, mmap_mode="r"))


@torch.no_grad()
def score(learner: Learner, manifest: Manifest, calls: list[int]) -> NDArray[np.float32]:
    """The log-probabilities of the sampled tokens of `calls`, which are in ascending order."""
    wanted = manifest.sampled(calls)
    scores = torch.zeros(len(wanted), device=learner.group.device)
    for pack, logprobs in learner.passes(manifest.records(calls), manifest.temperature):
        scores[np.searchsorted(wanted, manifest.sampled(pack.calls))] = logprobs
    return learner.group.total(scores).cpu().numpy()


def differences(logprobs: NDArray[np.float32], manifest: Manifest) -> Iterator[NDArray[np.float32]]:
    """From the recorded log-probabilities, a block at a time."""
    done = 0
    for recorded in manifest.logprobs.blocks():
        yield logprobs[done : done + len(recorded)] - recorded
        done += len(recorded)
