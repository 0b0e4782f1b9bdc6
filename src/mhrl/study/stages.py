"""A study's stages, in order: collect, freeze, warm start, credit, train, evaluate.

Each result is keyed by the content of its inputs, and is made only if it is missing. On a dry walk, None
stands for a manifest or a model that does not exist yet.
"""

from collections.abc import Iterator
from typing import Any

from mhrl.store.manifest import Manifest
from mhrl.store.run import EVALUATE
from mhrl.study.allocation import allocate, allocation_facts
from mhrl.study.arms import Arms
from mhrl.study.campaign import Campaign
from mhrl.study.corpora import Corpora
from mhrl.study.design import Design
from mhrl.study.file import BASE, WARM_START
from mhrl.study.provenance import task_set
from mhrl.weights import Weights


class Stages:
    def __init__(self, design: Design, campaign: Campaign) -> None:
        self._design, self._study, self._campaign = design, design.study, campaign
        self._endpoints = {name: campaign.endpoint(name) for name in design.study.endpoints}
        self._corpora = Corpora(design, campaign, campaign.roster(design.train_tasks, "train"))
        self._eval = campaign.roster(design.eval_tasks, "eval")
        harnesses, settings = self._study.harnesses, self._study.evaluate
        self._means = dict.fromkeys(harnesses.source, settings.attempts)
        if harnesses.held_out:
            self._means[harnesses.held_out] = settings.held_out_attempts
        tasks, ledger = [each.task.id for each in self._eval], campaign.runner.ledger
        self._allocations = allocate(design.earlier, ledger, tasks, self._means) if design.earlier else {}

    def walk(self) -> dict[str, Any]:
        study, base, corpora = self._study, self._design.base, self._corpora
        arms, source = Arms(self._design, self._campaign, corpora), study.warm_start.source
        start: Weights | None = base
        collector: tuple[str, Weights | None] = BASE, base
        if source == "demonstrations":
            start = arms.warm_start(corpora.demonstrate())
            collector = WARM_START, start
        elif source == "collection":
            start = arms.warm_start(corpora.collect(*collector, "resolved"))
        corpus = corpora.collect(*collector, "mixed") if study.arms else None

        models: dict[tuple[str, int | None], Weights | None] = {(BASE, None): base}
        if source != "none":
            models[WARM_START, None] = start
        for arm in study.arms:
            for seed in study.seeds:
                models[arm, seed] = arms.replay(arm, seed, start, corpus)
        self._evaluate(models)
        return self._facts(arms, corpus, collector[0])

    def _evaluate(self, models: dict[tuple[str, int | None], Weights | None]) -> None:
        campaign, harnesses = self._campaign, self._design.harnesses
        attempts = [
            (harnesses[name], self._allocations.get(name, mean)) for name, mean in self._means.items()
        ]
        slots = campaign.slots(EVALUATE, self._eval, attempts)
        for (arm, seed), weights in models.items():
            campaign.episodes(arm, seed, campaign.policy(weights) if weights else None, slots)
        for name, policy in self._endpoints.items():
            campaign.episodes(name, None, policy, slots)

    def _facts(self, arms: Arms, corpus: Manifest | None, collector: str) -> dict[str, Any]:
        study = self._study
        differences = {name: ", and ".join(self._differences(name, arms)) for name in study.arms}
        return {
            "name": self._design.name,
            "model": study.model,
            "source_harnesses": study.harnesses.source if arms.trained else [],
            "held_out": study.harnesses.held_out,
            "arm_differences": {name: how for name, how in differences.items() if how},
            "manifest": corpus and {**corpus.summary(), "collector": collector},
            "task_sets": self._task_sets(arms, corpus),
            "training": arms.trained,
            "allocation": allocation_facts(self._allocations),
            "study": study.model_dump(),
        }

    def _task_sets(self, arms: Arms, corpus: Manifest | None) -> list[dict[str, Any]]:
        tasks = self._study.tasks
        sets = [task_set("train", self._corpora.roster, tasks.train)] * bool(arms.trained)
        for role, manifest in (("sft", arms.imitated), ("rl", corpus)):
            if summary := manifest and manifest.summary():
                sizes = {"tasks": summary["kept_tasks"], "episodes": summary["kept_episodes"]}
                sets.append({"role": role, "source": summary["key"], **sizes, "calls": summary["calls"]})
        return [*sets, task_set("eval", self._eval, tasks.eval)]

    def _differences(self, name: str, arms: Arms) -> Iterator[str]:
        arm = self._study.arms[name]
        if arm.harnesses and len(arm.harnesses) < len(self._study.harnesses.source):
            yield f"replays only {', '.join(arm.harnesses)}"
        if arm.rounds > 1:
            yield f"trains in {arm.rounds} rounds, collecting anew for each"
        if name in arms.cut_short:
            yield f"took fewer steps, as {', '.join(arms.cut_short[name])}"
