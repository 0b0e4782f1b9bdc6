"""What a study and an evaluation share: the roster, the plan, and running whatever the ledger lacks.

A job walks through its stages twice. The first walk is dry: it does nothing, and learns the plan and the
size of the work. That is all that `mhrl check` does, so it cannot disagree with `mhrl run`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from mhrl.engines.budget import Budget
from mhrl.errors import InputError, IntegrityError
from mhrl.harnesses.harness import Harness
from mhrl.keys import content_key
from mhrl.loop import block_on
from mhrl.oracle.oracle import Admitted, Oracle
from mhrl.progress import Progress
from mhrl.report.build import Choices
from mhrl.report.files import write_report
from mhrl.report.pairs import Pair
from mhrl.rollout.policy import EngineFor, Policy, endpoint_policy, model_policy
from mhrl.rollout.preflight import Preflight
from mhrl.rollout.roster import admit
from mhrl.rollout.runner import Runner, Slot
from mhrl.sandbox.host import open_sandbox
from mhrl.store.ledger import FILE_NAME, Ledger, Planned, open_ledger
from mhrl.store.run import EVALUATE, Run
from mhrl.study.allocation import Allocation
from mhrl.study.endpoints import open_budget, require_same_model
from mhrl.study.folder import drive
from mhrl.study.labels import label_episodes
from mhrl.study.provenance import MODEL_PACKAGES, declare_contrasts, note_packages, note_version
from mhrl.study.results import report_of
from mhrl.study.setup import Setup
from mhrl.tasks.task import Task
from mhrl.weights import Weights

_MOST_EXCLUDED_SHARE = 0.25


class Work(TypedDict):
    stage: str
    unit: str
    total: int
    to_do: int


@dataclass
class Campaign:
    folder: Path
    setup: Setup
    runner: Runner
    preflight: Preflight
    budget: Budget
    progress: Progress
    dry: bool = True
    work: dict[str, Work] = field(default_factory=dict)
    excluded: list[dict[str, str]] = field(default_factory=list)
    _plan: dict[str, list[Planned]] = field(default_factory=dict)
    _installed: dict[str, Harness] = field(default_factory=dict)
    _digests: dict[str, str] = field(default_factory=dict)
    _waiting: dict[str, tuple[str, Policy, list[Slot]]] = field(default_factory=dict)
    """By policy: its arm, and the slots of each stage that the dry walk found unfinished."""
    _unfit: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    """By arm and policy: why it cannot work under some harnesses."""

    def policy(self, weights: Weights) -> Policy:
        return model_policy(
            weights, self.setup.engine, self.setup.machine, partial(note_version, self.runner.ledger)
        )

    def endpoint(self, name: str) -> Policy:
        setup, settings = self.setup, self.setup.endpoints[name]
        policy = endpoint_policy(
            name, settings, frozenset(setup.sent_to(name)), self.budget, setup.machine.outage_s
        )
        require_same_model(self.runner.ledger, name, settings, policy.key)
        return policy

    def roster(self, tasks: Sequence[Task], which: str) -> list[Admitted]:
        """A run never reconsiders an exclusion, so a flaky task cannot change its roster on a resume."""
        ledger, oracle = self.runner.ledger, self.runner.oracle
        facts = {task.id: f"excluded/{content_key(task.key, oracle.key)}" for task in tasks}
        earlier = {name: reason for name, fact in facts.items() if (reason := ledger.fact(fact))}
        candidates = [task for task in tasks if task.id not in earlier]
        pinned = ledger.fact("image_digests") or {}
        roster = admit(candidates, oracle, self.progress, f"admit {which} tasks", pinned)
        new, self._digests = roster.excluded, self._digests | roster.digests
        reasons = dict(sorted({**earlier, **new}.items()))
        if len(reasons) > _MOST_EXCLUDED_SHARE * len(tasks):
            lines = "".join(f"\n  {name}: {reason}" for name, reason in list(reasons.items())[:5])
            raise IntegrityError(
                f"{len(reasons)} of {len(tasks)} {which} tasks cannot be admitted.{lines}\n"
                "If this machine was the cause, mend it and run `mhrl cache --prune admissions`."
            )
        if ledger.writable:
            ledger.set_fact("image_digests", pinned | roster.digests)
            for name, reason in new.items():
                ledger.set_fact(facts[name], reason)
        self.excluded += [{"task": name, "set": which, "reason": reason} for name, reason in reasons.items()]
        return roster.admitted

    def slots(
        self, stage: str, roster: Sequence[Admitted], attempts: Sequence[tuple[Harness, int | Allocation]]
    ) -> list[Slot]:
        """A task's attempts lie together, so the engine shares their prompt."""
        for harness, _ in attempts:
            if harness.name not in self._installed:
                self.progress(f"install {harness.name}", 0, 1)
                harness.install(self.runner.sandbox)
                self.progress(f"install {harness.name}", 1, 1)
                self._installed[harness.name] = harness
        slots = []
        for admitted, (harness, each) in itertools.product(roster, attempts):
            count, series = (
                (each, None) if isinstance(each, int) else (each.attempts[admitted.task.id], each.series)
            )
            slots += [Slot(stage, harness, admitted, attempt, series) for attempt in range(count)]
        return slots

    def episodes(
        self, arm: str, seed: int | None, policy: Policy | None, slots: Sequence[Slot], closed: bool = False
    ) -> None:
        """Plan `slots` and, unless `closed`, run those missing. Only a dry walk can lack the policy."""
        stage = slots[0].stage
        label = f"{stage} {arm}" + ("" if seed is None else f", seed {seed}")
        self._plan[label] = [
            Planned(
                stage,
                arm,
                seed,
                s.harness.name,
                s.admitted.task.id,
                s.attempt,
                self.runner.key(policy, s) if policy else None,
            )
            for s in slots
        ]
        missing = [] if closed else self.runner.missing(policy, slots) if policy else slots
        self.count(label, "episodes", len(slots), len(missing))
        if policy is None:
            return
        if self.dry:
            self._waiting.setdefault(policy.key, (arm, policy, []))[2].extend(slots if missing else ())
            return
        self._save_plan()
        if missing:
            embedded = policy.kind == "weights" and self.setup.engine.kind == "embedded"
            note_packages(self.runner.ledger, *MODEL_PACKAGES * embedded)
            done = itertools.count(1)
            self.progress(label, 0, len(missing))
            self.runner.run(
                policy,
                missing,
                lambda: self.progress(label, next(done), len(missing)),
                lambda engines: self._screen(arm, policy, engines, slots),
            )

    def probe(self, wanted: Callable[[Policy], bool]) -> None:
        """After a dry walk, probe the policies that exist and have episodes to run."""
        for arm, policy, slots in self._waiting.values():
            if slots and wanted(policy):
                self.progress(f"probe {arm}", 0, 1)
                with policy.start() as engines:
                    block_on(self._screen(arm, policy, engines, slots))
                self.progress(f"probe {arm}", 1, 1)

    async def _screen(
        self, arm: str, policy: Policy, engines: EngineFor, slots: Sequence[Slot]
    ) -> dict[str, str]:
        """An endpoint is probed once, as each probe costs money."""
        if policy.kind != "endpoint" or (arm, policy.key) not in self._unfit:
            runner = self.runner
            proven = {s.harness.name for s in slots if runner.ledger.has_rollout(runner.key(policy, s))}
            self._unfit[arm, policy.key] = await self.preflight.unfit(policy, engines, slots, proven)
        unfit = self._unfit[arm, policy.key]
        for slot in slots:
            if slot.stage != EVALUATE and (reason := unfit.get(slot.harness.name)):
                raise InputError(
                    f"{arm} cannot {slot.stage} through the harness {slot.harness.name}. {reason}"
                )
        return unfit

    def not_measurable(self) -> list[dict[str, str]]:
        cells = {(arm, name): why for (arm, _), unfit in self._unfit.items() for name, why in unfit.items()}
        return [{"arm": arm, "harness": name, "reason": why} for (arm, name), why in cells.items()]

    def count(self, stage: str, unit: str, total: int, to_do: int) -> None:
        self.work[stage] = Work(stage=stage, unit=unit, total=total, to_do=to_do)

    def carry_out(
        self, command: str, walk: Callable[[], dict[str, Any]], contrasts: Sequence[Pair] = ()
    ) -> dict[str, Any]:
        """Walk dry, then for real, and write the report. `walk` returns what the report says of the run."""
        ledger = self.runner.ledger
        if (earlier := ledger.fact("command") or command) != command:
            raise InputError(f"{self.folder} holds the results of `mhrl {earlier}`. Name another with --out.")
        walk()
        self.dry = False
        ledger.set_fact("command", command)
        ledger.set_fact("run", None)
        declare_contrasts(self.folder, ledger, contrasts)
        self._save_plan()
        self.probe(lambda policy: policy.kind == "endpoint")  # A bad key must not wait for days of training.
        facts = walk() | {
            "harness_versions": {name: harness.release for name, harness in self._installed.items()},
            "runtime": self.runner.sandbox.runtime.name,
            "image_digests": self._digests,
            "excluded_tasks": self.excluded,
            "not_measurable": self.not_measurable(),
            "endpoint_fields": {
                name: self.setup.sent_to(name) | table.extra for name, table in self.setup.endpoints.items()
            },
            "spent_usd": ledger.fact("spent"),
        }
        label_episodes(self.folder, ledger, self._installed, self.progress)
        ledger.set_fact("run", facts)
        document = report_of(Run(self.folder, ledger), Choices())
        write_report(document, self.folder)
        return document

    def _save_plan(self) -> None:
        self.runner.ledger.set_plan(itertools.chain(*self._plan.values()))


@contextmanager
def open_campaign(
    folder: Path, progress: Progress, setup: Setup, max_cost: float | None, *, write: bool
) -> Iterator[Campaign]:
    with open_sandbox(setup.sandbox, setup.machine) as sandbox:

        def campaign(ledger: Ledger, shown: Progress) -> Campaign:
            oracle = Oracle(sandbox, setup.oracle)
            runner = Runner(ledger, sandbox, oracle, setup.episode, setup.machine.concurrency)
            budget = open_budget(ledger, setup.endpoints, max_cost)
            return Campaign(folder, setup, runner, Preflight(sandbox, setup.episode), budget, shown)

        if not write:
            with open_ledger(folder if (folder / FILE_NAME).exists() else None, write=False) as ledger:
                yield campaign(ledger, progress)
            return
        with drive(folder) as (ledger, snapshot):

            def both(label: str, done: int, total: int) -> None:
                progress(label, done, total)
                snapshot.progress(label, done, total)

            yield campaign(ledger, both)
