"""The jobs that need sandboxes: a study, its check, an evaluation with no training, and grading."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mhrl.errors import InputError
from mhrl.oracle.oracle import Oracle
from mhrl.progress import Progress
from mhrl.rollout.policy import Policy, reference_policy
from mhrl.rollout.predictions import grade_predictions
from mhrl.sandbox.host import open_sandbox
from mhrl.settings import read_toml
from mhrl.store.run import EVALUATE
from mhrl.study.campaign import open_campaign
from mhrl.study.design import resolve, resolve_harnesses
from mhrl.study.file import Evaluate, Study
from mhrl.study.provenance import task_set
from mhrl.study.setup import Setup, validated
from mhrl.study.stages import Stages
from mhrl.tasks.load import TaskSet, list_tasks, load_tasks
from mhrl.weights import find_weights

REFERENCE = "reference"
_USUAL_KEY = "OPENAI_API_KEY"


def run_study(name: str | Path, out: Path, max_cost: float | None, progress: Progress) -> dict[str, Any]:
    design = resolve(name, out)
    with open_campaign(out, progress, design.study, max_cost, write=True) as campaign:
        return campaign.carry_out("run", Stages(design, campaign).walk, design.study.pairs)


def check_study(name: str | Path, out: Path, progress: Progress) -> dict[str, Any]:
    design = resolve(name, out)
    with open_campaign(out, progress, design.study, None, write=False) as campaign:
        Stages(design, campaign).walk()
        campaign.probe(lambda policy: True)
        return {
            "out": str(out),
            "tasks": {"train": len(design.train_tasks), "eval": len(design.eval_tasks)},
            "excluded_tasks": campaign.excluded,
            "not_measurable": campaign.not_measurable(),
            "work": list(campaign.work.values()),
        }


def evaluation_setup(
    config: Path | None, models: Sequence[str], endpoint: str | None, options: dict[str, dict[str, Any]]
) -> Setup:
    """The file's tables, which may be a study's, with `options` laid over them."""
    tables = read_toml(config) if config else {}
    validated(Study if "model" in tables else Setup, tables, config)
    tables = {name: table for name, table in tables.items() if name in Setup.model_fields}
    for name, table in options.items():
        tables[name] = tables.get(name, {}) | {
            key: value for key, value in table.items() if value is not None
        }
    if endpoint is not None:
        usual = {"key_variable": _USUAL_KEY} if os.environ.get(_USUAL_KEY, "").strip() else {}
        endpoints = tables.setdefault("endpoints", {})
        for name in set(models) - {REFERENCE}:
            endpoints[name] = endpoints.get(name, usual) | {"url": endpoint}
    return validated(Setup, tables)


def run_grading(predictions: Path, tasks: TaskSet, setup: Setup, progress: Progress) -> dict[str, Any]:
    listings = list_tasks(tasks, Path())
    with open_sandbox(setup.sandbox, setup.machine) as sandbox:
        return grade_predictions(predictions, listings, Oracle(sandbox, setup.oracle), progress)


def run_evaluation(
    tasks: TaskSet,
    harnesses: Sequence[str],
    models: Sequence[str],
    attempts: int,
    setup: Setup,
    config: Path | None,
    out: Path,
    max_cost: float | None,
    progress: Progress,
) -> dict[str, Any]:
    validated(Evaluate, {"attempts": attempts})
    if not harnesses or not models:
        raise InputError("Name at least one harness and one model.")
    chosen = resolve_harnesses(dict.fromkeys(harnesses, ""), setup, config, [Path(tasks.source), out])
    rows = load_tasks([tasks], Path())
    local = [name for name in models if name != REFERENCE and name not in setup.endpoints]
    weights = {name: find_weights(name, Path(), setup.precision) for name in local}
    setup = setup.model_copy(update={"endpoints": {n: e for n, e in setup.endpoints.items() if n in models}})
    with open_campaign(out, progress, setup, max_cost, write=True) as campaign:

        def policy(name: str) -> Policy:
            if name in setup.endpoints:
                return campaign.endpoint(name)
            return campaign.policy(weights[name]) if name in weights else reference_policy(None, setup.engine)

        policies = {name: policy(name) for name in models}
        roster = campaign.roster(rows, "eval")
        slots = campaign.slots(EVALUATE, roster, [(harness, attempts) for harness in chosen.values()])

        def walk() -> dict[str, Any]:
            for name, each in policies.items():
                campaign.episodes(name, None, each, slots)
            return {
                "name": Path(tasks.source).stem,
                "model": None,
                "study": setup.model_dump(),
                "source_harnesses": [],
                "held_out": None,
                "arm_differences": {},
                "manifest": None,
                "task_sets": [task_set("eval", roster, [tasks])],
                "training": [],
            }

        return campaign.carry_out("eval", walk)
