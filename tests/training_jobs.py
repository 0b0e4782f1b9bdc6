"""Training jobs as a study makes them, for the tests of the trainer."""

import json

import polars as pl
import torch
from safetensors.torch import load_file

from mhrl.credit.assign import assign
from mhrl.credit.rules import load_rule
from mhrl.progress import silent
from mhrl.training.job import Job
from mhrl.training.launch import run_job
from mhrl.training.settings import Placement, ReplaySettings
from mhrl.training.steps import plan_steps

TEMPERATURE = 0.6


def job_of(start, manifest, folder, name="out", rule="cross", machine=None, **settings):
    chosen = ReplaySettings(**{"step_tokens": None if "regime" in settings else 150} | settings)
    advantages = assign(manifest.episodes, load_rule(rule, folder)).advantages
    steps = plan_steps(manifest, chosen, 17, manifest.episodes["harness"].to_list())
    return Job(name, name, folder, Placement(**machine or {}), start, manifest, chosen, steps, 17, advantages)


def run(job, progress=silent):
    """The checkpoint's folder."""
    run_job(job, None, progress)
    return job.run / "checkpoints" / job.key


def record_of(folder):
    return json.loads((folder / "training.json").read_text())


def steps_of(folder):
    return pl.read_parquet(folder / "steps.parquet")


def weights_of(folder):
    return torch.cat([each.flatten() for _, each in sorted(load_file(folder / "model.safetensors").items())])
