"""Training the warm start and the arms, each only if it is missing. None is a model yet to be trained."""

import json
import shutil
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from mhrl.credit.assign import assign
from mhrl.errors import InputError, IntegrityError
from mhrl.keys import bytes_key, content_key
from mhrl.report.curves import thinned
from mhrl.store.manifest import Manifest
from mhrl.store.run import save_advantages
from mhrl.study.campaign import Campaign
from mhrl.study.corpora import Corpora
from mhrl.study.design import Design
from mhrl.study.file import WARM_START
from mhrl.study.provenance import MODEL_PACKAGES, note_packages
from mhrl.training.job import RECORD_FILE, STEPS_FILE, Job, checkpoint_folder, job_label, resume_folder
from mhrl.training.settings import OptimizerSettings
from mhrl.training.steps import plan_steps, round_shares
from mhrl.weights import Weights
lazy from mhrl.training.launch import run_job
lazy from mhrl.training.preflight import require_trainable


@dataclass
class Arms:
    design: Design
    campaign: Campaign
    corpora: Corpora
    trained: list[dict[str, Any]] = field(default_factory=list)
    """What the report says of each checkpoint."""
    cut_short: dict[str, list[str]] = field(default_factory=dict)
    """By arm: where a seed ended before its last round."""
    imitated: Manifest | None = None
    """The warm start's corpus."""
    _vetted: bool = False

    def warm_start(self, corpus: Manifest | None) -> Weights | None:
        study, base = self.design.study, self.design.base
        if corpus is None:
            self._pending(job_label(WARM_START))
            return None
        self.imitated = corpus
        # The order is fixed, so that one warm start serves every seed.
        steps = plan_steps(corpus, study.warm_start, 0, study.harnesses.source)
        key = content_key(base.key, corpus.key, study.warm_start.model_dump())
        job = self._job(WARM_START, key, base, corpus, study.warm_start, steps)
        return self._checkpoint(job, {"arm": WARM_START, "seed": None, "rule": None, "audit": None})

    def replay(self, arm: str, seed: int, start: Weights | None, first: Manifest | None) -> Weights | None:
        study, rule = self.design.study, self.design.rules[arm]
        name, rounds = f"{arm}, seed {seed}", study.arms[arm].rounds
        harnesses = sorted(study.arms[arm].harnesses or study.harnesses.source)
        weights, corpus, earlier = start, first, list[str]()
        shares = self._shares(arm, first, seed, harnesses) if first else []
        for number in range(1, rounds + 1):
            if number > 1:
                corpus = self.corpora.collect_again(f"{arm}, round {number}", seed, weights, first, harnesses)
            if start is None or weights is None or corpus is None:
                self._pending(job_label(name, number, rounds))
                weights = None
                continue
            if corpus.calls.is_empty():
                self.cut_short.setdefault(arm, []).append(f"seed {seed} had no mixed task in round {number}")
                break
            replayed = corpus.episodes["harness"].is_in(harnesses)
            credit = assign(corpus.episodes.filter(replayed), rule, seed)
            if not credit.audit["groups"]:
                raise IntegrityError(
                    f"The arm {arm} has nothing to train on: no task has mixed outcomes in it."
                )
            advantages = np.zeros(len(corpus.episodes))
            advantages[replayed.to_numpy()] = credit.advantages
            # They are keyed as the loss sees them, in fp32: float64's last digit can vary between machines.
            credited = rule.key, bytes_key(advantages.astype("<f4").tobytes())
            key = content_key(
                weights.key, corpus.key, study.train.model_dump(), seed, harnesses, rounds, credited
            )
            if not self.campaign.dry:
                episodes = corpus.episodes.with_columns(advantage=advantages).filter(replayed, "kept")
                save_advantages(self.campaign.runner.ledger, key, episodes)
            steps = plan_steps(corpus, study.train, seed, harnesses, shares[number - 1])
            job = self._job(name, key, start, corpus, study.train, steps)
            job = replace(job, seed=seed, advantages=advantages, earlier=tuple(earlier), rounds=rounds)
            weights = self._checkpoint(
                job, {"arm": arm, "seed": seed, "rule": rule.name, "audit": credit.audit}
            )
            earlier.append(key)
        self._prune(earlier)
        return weights

    def _shares(self, arm: str, first: Manifest, seed: int, harnesses: list[str]) -> list[int]:
        study = self.design.study
        total, rounds = len(plan_steps(first, study.train, seed, harnesses)), study.arms[arm].rounds
        if 0 < total < rounds:
            raise InputError(
                f"arms.{arm}.rounds: {rounds} rounds cannot share {total} steps. Raise train.epochs, or "
                "lower train.step_tokens."
            )
        return round_shares(total, rounds)

    def _job(
        self,
        name: str,
        key: str,
        start: Weights,
        corpus: Manifest,
        settings: OptimizerSettings,
        steps: list[list[int]],
    ) -> Job:
        return Job(name, key, self.campaign.folder, self.design.study.machine, start, corpus, settings, steps)

    def _checkpoint(self, job: Job, about: dict[str, Any]) -> Weights | None:
        campaign, out = self.campaign, checkpoint_folder(job.run, job.key)
        if not out.exists():
            if campaign.dry:
                self._pending(job.label)
                return None
            note_packages(campaign.runner.ledger, *MODEL_PACKAGES, *["peft"] * bool(job.settings.lora_rank))
            run_job(job, self.design.study.machine.gpus, campaign.progress)
        campaign.count(job.label, "checkpoint", 1, 0)
        self._prune([*job.earlier, job.key] if job.is_last else list(job.earlier))
        if job.earlier:  # This round's curves begin with those of the earlier ones.
            self.trained[-1]["curves"] = None
        self.trained.append(
            about
            | json.loads((out / RECORD_FILE).read_bytes())
            | {"checkpoint": job.key, "manifest": job.manifest.key, "learning_rate": job.settings.rate}
            | {"round": len(job.earlier) + 1 if job.rounds > 1 else None}
            | {"curves": thinned(pl.read_parquet(out / STEPS_FILE, glob=False))}
        )
        return Weights(job.key, out, job.start.precision, f"{about['arm']} ({job.key})")

    def _prune(self, keys: list[str]) -> None:
        for key in () if self.campaign.dry else keys:
            shutil.rmtree(resume_folder(self.campaign.folder, key), ignore_errors=True)

    def _pending(self, label: str) -> None:
        if not self._vetted:
            study, self._vetted = self.design.study, True
            stages = [study.warm_start] * (study.warm_start.source != "none") + [study.train] * bool(
                study.arms
            )
            require_trainable(self.design.base, stages, study.machine, study.machine.gpus)
        self.campaign.count(label, "checkpoint", 1, 1)
