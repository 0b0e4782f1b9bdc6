"""Running the episodes that a study trains on, and freezing them. None is a manifest yet to be made."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import polars as pl

from mhrl.analysis.coverage import enforce_gate
from mhrl.credit.assign import mark_kept
from mhrl.errors import IntegrityError
from mhrl.keys import content_key
from mhrl.oracle.oracle import Admitted
from mhrl.rollout.policy import Policy, reference_policy
from mhrl.rollout.runner import Slot
from mhrl.store.manifest import Manifest, freeze, load_manifest
from mhrl.store.run import COLLECT
from mhrl.study.campaign import Campaign
from mhrl.study.design import Design
from mhrl.weights import Weights

Keep = Literal["mixed", "resolved"]
"""What a manifest keeps: for RL the tasks with mixed outcomes, for SFT the resolved episodes."""


@dataclass(frozen=True)
class Corpora:
    design: Design
    campaign: Campaign
    roster: list[Admitted]

    def demonstrate(self) -> Manifest | None:
        study = self.design.study
        slots = self._slots("demonstrate", self.roster, study.harnesses.source, 1)
        policy = reference_policy(self.design.base, study.engine)
        return self._corpus("reference", None, policy, policy.key, slots, "resolved")

    def collect(self, arm: str, collector: Weights | None, keep: Keep) -> Manifest | None:
        study = self.design.study
        slots = self._slots(COLLECT, self._tasks(), study.harnesses.source, study.collect.attempts)
        policy = self.campaign.policy(collector) if collector else None
        return self._corpus(arm, None, policy, collector.key if collector else "", slots, keep)

    def collect_again(
        self, name: str, seed: int, collector: Weights | None, first: Manifest | None, harnesses: list[str]
    ) -> Manifest | None:
        """On the tasks that `first` kept. The result is empty if none of them is mixed any more."""
        kept = set(first.episodes.filter("kept")["task"]) if first else None
        tasks = [each for each in self._tasks() if kept is None or each.task.id in kept]
        slots = self._slots(COLLECT, tasks, harnesses, self.design.study.collect.attempts)
        if collector is None:  # It is counted but not planned, since the round may never come.
            self.campaign.count(f"{COLLECT} {name}, seed {seed}", "episodes", len(slots), len(slots))
            return None
        policy = self.campaign.policy(collector)
        return self._corpus(name, seed, policy, collector.key, slots, "mixed", required=False)

    def _tasks(self) -> list[Admitted]:
        ordered = sorted(self.roster, key=lambda admitted: content_key(admitted.task.id))
        return ordered[: self.design.study.collect.max_tasks]

    def _slots(
        self, stage: str, tasks: list[Admitted], harnesses: Collection[str], attempts: int
    ) -> list[Slot]:
        return self.campaign.slots(stage, tasks, [(self.design.harnesses[n], attempts) for n in harnesses])

    def _corpus(
        self,
        arm: str,
        seed: int | None,
        policy: Policy | None,
        collector: str,
        slots: list[Slot],
        keep: Keep,
        required: bool = True,
    ) -> Manifest | None:
        """Run `slots`, and freeze them. Once frozen they are closed: filling in a quarantined episode
        later would change the manifest, and so discard all that was trained on it.
        """
        campaign, stage = self.campaign, slots[0].stage
        runner, manifests = campaign.runner, campaign.folder / "manifests"
        keys = policy and sorted(runner.key(policy, slot) for slot in slots)
        fact = f"frozen/{content_key(keys, runner.oracle.key)}"
        frozen = runner.ledger.fact(fact) or {}
        campaign.episodes(arm, seed, policy, slots, closed=bool(frozen))
        if (key := frozen.get(keep)) and (manifests / key).exists():
            return load_manifest(manifests / key)
        if campaign.dry or policy is None:
            return None
        outcomes = runner.ledger.outcomes().filter(pl.col("seed").eq_missing(seed), stage=stage, arm=arm)
        enforce_gate(outcomes)
        graded = outcomes.drop_nulls("reward")
        graded = mark_kept(graded) if keep == "mixed" else graded.with_columns(kept=pl.col("reward") == 1)
        manifest = freeze(runner.ledger, graded, collector, self.design.study.episode.temperature, manifests)
        if required and manifest.calls.is_empty():
            needed = "no episode is resolved" if keep == "resolved" else "no task has mixed outcomes"
            raise IntegrityError(
                f"There is nothing to train on: {needed} ({stage}: {graded['reward'].sum():g} of "
                f"{len(graded)} episodes resolved). Add tasks or attempts, raise the limits in [episode], "
                'or for a weak model set source = "demonstrations" in [warm_start].'
            )
        runner.ledger.set_fact(fact, {**frozen, keep: manifest.key})
        return manifest
