"""Resume points, which any number of ranks can read, and the finished model in Hugging Face format."""

import shutil
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
from transformers import GenerationConfig
lazy from torch.distributed.checkpoint.api import CheckpointException
lazy from torch.distributed.checkpoint.state_dict_loader import load
lazy from torch.distributed.checkpoint.state_dict_saver import save

from mhrl.errors import IntegrityError
from mhrl.files import partial_folder, staged_folder
from mhrl.models import load_model
from mhrl.training.diagnostics import Figures, read_steps, write_steps
from mhrl.training.job import STEPS_FILE, Job
from mhrl.training.learner import Learner, add_adapters, whole
from mhrl.weights import companion_files

_ALONE = "torch.distributed is (disabled|unavailable)"


def save_point(learner: Learner, steps: list[Figures], folder: Path) -> None:
    """Add a point, named by its count of steps. Only when it is whole are the older ones removed."""
    group, point = learner.group, folder / str(len(steps))
    with staged_folder(point) if group.leads else nullcontext(partial_folder(point)) as partial:
        group.wait()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _ALONE)
            save(learner.state(), checkpoint_id=partial, no_dist=group.size == 1)
        if group.leads:
            write_steps(steps, partial / STEPS_FILE)
    for older in folder.iterdir() if group.leads else ():
        if older != point:
            shutil.rmtree(older)


def load_point(learner: Learner, folder: Path) -> list[Figures] | None:
    """Go to the newest point in `folder`, if it has one, and return the steps that led there."""
    group = learner.group
    newest = max((int(point.name) for point in folder.glob("[0-9]*")), default=0) if group.leads else 0
    if not (newest := group.leaders(newest)):
        return None
    point = folder / str(newest)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _ALONE)
            load(learner.state(), checkpoint_id=point, no_dist=group.size == 1)
    except CheckpointException as error:
        raise IntegrityError(f"The resume point {point} cannot be read. Remove it, and run again.") from error
    return read_steps(point / STEPS_FILE)


@torch.no_grad()
def export(learner: Learner, job: Job, out: Path) -> float:
    """The leader writes the model, adapters merged, and returns the share of it that has changed in bf16."""
    if not learner.group.leads:
        for weight in learner.weights.values():
            whole(weight)
        return 0.0
    model = load_model(job.start.folder)
    before = {name: weight.bfloat16() for name, weight in model.named_parameters()}
    adapters = add_adapters(model, rank, 0) if (rank := job.settings.lora_rank) else None
    for name, weight in learner.weights.items():
        model.get_parameter(name).copy_(whole(weight))
    if adapters:
        adapters.merge_and_unload()
    changed = sum(int((now.bfloat16() != before[name]).sum()) for name, now in model.named_parameters())
    model.generation_config = GenerationConfig()  # transformers refuses to save some that it loads.
    model.save_pretrained(out)
    (out / "generation_config.json").unlink(missing_ok=True)
    for file in companion_files(job.start.folder):
        shutil.copyfile(file, out / file.name)
    return changed / sum(weight.numel() for weight in before.values())
