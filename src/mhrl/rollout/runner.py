"""Many episodes on this machine: do those that the ledger lacks, retry our own failures, never resample."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mhrl.errors import HostError, InfraError
from mhrl.gateway.settings import EpisodeSettings
from mhrl.harnesses.harness import Harness
from mhrl.keys import bytes_key, content_key
from mhrl.loop import block_on, for_each
from mhrl.oracle.oracle import Admitted, Oracle
from mhrl.rollout.episode import roll_out
from mhrl.rollout.policy import EngineFor, Policy
from mhrl.rollout.roster import cores
from mhrl.sandbox.workspace import Sandbox
from mhrl.store.ledger import Label, Ledger
from mhrl.store.run import COLLECT

TRIES = 3
_MOST_QUARANTINED_IN_A_ROW = 20


@dataclass(frozen=True)
class Slot:
    """An episode, but for its policy."""

    stage: str
    harness: Harness
    admitted: Admitted
    attempt: int
    series: str | None = None
    """Slots that differ only in this are independent samples."""


@dataclass(frozen=True)
class Runner:
    ledger: Ledger
    sandbox: Sandbox
    oracle: Oracle
    settings: EpisodeSettings
    concurrency: int | None

    @cached_property
    def _settings_key(self) -> str:
        return content_key(self.settings.model_dump(), self.sandbox.limits.model_dump())

    def key(self, policy: Policy, slot: Slot) -> str:
        parts = policy.key, slot.harness.key, slot.admitted.key, self._settings_key, slot.stage, slot.attempt
        return content_key(*parts) if slot.series is None else content_key(*parts, slot.series)

    def missing(self, policy: Policy, slots: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in slots if not self.ledger.is_graded(self.key(policy, slot), self.oracle.key)]

    def run(
        self,
        policy: Policy,
        slots: Sequence[Slot],
        advance: Callable[[], None],
        screen: Callable[[EngineFor], Awaitable[Container[str]]],
    ) -> None:
        """Run and grade `slots`, which are missing. The engine starts only if one of them has no rollout.

        `screen` then names the harnesses to pass over.
        """
        sampling = not all(self.ledger.has_rollout(self.key(policy, slot)) for slot in slots)
        with policy.start() if sampling else nullcontext() as engines:
            batch = _Batch(self, policy, engines, slots)

            async def run_all() -> None:
                unfit = await screen(engines) if engines else ()

                async def work(slot: Slot) -> None:
                    if slot.harness.name not in unfit:
                        await batch.complete(slot)
                    advance()

                await for_each(slots, work, self.concurrency or default_concurrency(slots))

            block_on(run_all())


def default_concurrency(slots: Sequence[Slot]) -> int:
    """Four per core, but no more than memory holds: a harness that the kernel killed would score 0."""
    free = re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]
    return max(1, min(4 * cores(), 64, 1024 * int(free) // max(slot.harness.memory_bytes for slot in slots)))


class _Batch:
    def __init__(
        self, runner: Runner, policy: Policy, engines: EngineFor | None, slots: Sequence[Slot]
    ) -> None:
        self._runner, self._ledger, self._policy, self._engines = runner, runner.ledger, policy, engines
        harnesses = {slot.harness.name: slot.harness for slot in slots}
        self._mounts = {name: harness.install(runner.sandbox) for name, harness in harnesses.items()}
        self._graders = asyncio.Semaphore(cores())
        self._same_patch: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._quarantined_in_a_row = 0

    async def complete(self, slot: Slot) -> None:
        key, harness, task = self._runner.key(self._policy, slot), slot.harness, slot.admitted.task
        label = Label(key, slot.stage, self._policy.key, harness.name, harness.release, task.id, slot.attempt)
        sampled = self._ledger.has_rollout(key) or await self._retrying(self._sample, slot, label)
        if sampled and await self._retrying(self._grade, slot, label):
            self._quarantined_in_a_row = 0

    async def _retrying(
        self, step: Callable[[Slot, Label], Awaitable[None]], slot: Slot, label: Label
    ) -> bool:
        for _ in range(TRIES):
            try:
                await step(slot, label)
                return True
            except InfraError as error:
                self._ledger.add_failure(label, reason := str(error))
        self._quarantined_in_a_row += 1
        if self._quarantined_in_a_row >= _MOST_QUARANTINED_IN_A_ROW:
            raise HostError(
                f"{self._quarantined_in_a_row} episodes in a row could not run. The last: {reason}"
            )
        return False

    async def _sample(self, slot: Slot, label: Label) -> None:
        assert self._engines
        runner, mounts = self._runner, self._mounts[slot.harness.name]
        async with self._engines(slot.harness, slot.admitted) as engine:
            rollout = await roll_out(
                runner.sandbox, slot.harness, mounts, slot.admitted, engine, runner.settings, label.key
            )
        if slot.stage == COLLECT and not all(call.tokens for call in rollout.calls):
            raise InfraError("The engine gave a reply with no token ids, which cannot be trained on.")
        await asyncio.to_thread(self._ledger.add_rollout, label, rollout)

    async def _grade(self, slot: Slot, label: Label) -> None:
        """Identical patches are graded once."""
        oracle, admitted, patch = self._runner.oracle, slot.admitted, self._ledger.patch(label.key)
        key = content_key(oracle.key, admitted.key, bytes_key(patch))
        async with self._same_patch[key]:
            grade = self._ledger.grade(key)
            if grade is None:
                async with self._graders:
                    grade = await oracle.grade(admitted, patch)
            self._ledger.set_grade(label.key, oracle.key, key, grade)
