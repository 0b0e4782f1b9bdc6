"""Before a policy's first episode: does it answer, and can it work under each harness at all?"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from mhrl.engines.engine import BadRequest, Chat, Completion, ContextOverflow, Request
from mhrl.engines.probe import Probe
from mhrl.episode import Usage
from mhrl.errors import InfraError, MhrlError
from mhrl.gateway.settings import EpisodeSettings
from mhrl.harnesses.harness import Harness
from mhrl.harnesses.script import DONE, say
from mhrl.loop import for_each
from mhrl.oracle.oracle import Admitted
from mhrl.rollout.episode import roll_out
from mhrl.rollout.policy import EngineFor, Policy
from mhrl.rollout.roster import cores
from mhrl.rollout.runner import TRIES, Slot
from mhrl.sandbox.workspace import Sandbox
from mhrl.store.run import COLLECT

_PROBE_TOKENS = 8


class _Heard(MhrlError):
    """Ends an episode at its first step."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat


@dataclass(frozen=True)
class _Listener:
    context_tokens: int
    is_side_call: Callable[[Chat], bool]

    async def complete(self, request: Request) -> Completion:
        if not self.is_side_call(request.chat):
            raise _Heard(request.chat)
        return Completion(say(DONE), "stop", None, Usage())


@dataclass
class Preflight:
    sandbox: Sandbox
    settings: EpisodeSettings
    _openings: dict[tuple[str, str, int], Chat | str] = field(default_factory=dict)

    async def unfit(
        self, policy: Policy, engines: EngineFor, slots: Sequence[Slot], proven: Container[str]
    ) -> dict[str, str]:
        """By harness, why `policy` cannot work under it. Raises if the policy cannot work at all.

        The harnesses in `proven` have made an episode with it, and so are not in doubt.
        """
        harnesses = {slot.harness.name: slot.harness for slot in slots}
        reasons = {
            name: "It has no `script` for the reference policy."
            for name, harness in harnesses.items()
            if policy.kind == "reference" and not harness.scripted
        }
        # The shortest issues give the shortest prompts, so a pair is ruled out only if no task can work.
        tasks = {slot.admitted.task.id: slot.admitted for slot in slots}.values()
        shortest = sorted(tasks, key=lambda admitted: len(admitted.task.statement))[:TRIES]
        fit = [harness for name, harness in harnesses.items() if name not in reasons]
        if not fit:
            return reasons
        # A hosted model that thinks may refuse a tight limit.
        tokens = self.settings.max_tokens if policy.kind == "endpoint" else _PROBE_TOKENS
        async with engines(fit[0], shortest[0]) as engine:
            probe = Probe(engine, self.settings.temperature, tokens)
            await probe.greet()
            if policy.kind == "weights" and any(slot.stage == COLLECT for slot in slots):
                await probe.require_true_logprobs()

            async def judge(harness: Harness) -> None:
                opening = await self._opening(harness, shortest, engine.context_tokens)
                if reason := opening if isinstance(opening, str) else await _objection(probe, opening):
                    reasons[harness.name] = reason

            await for_each([harness for harness in fit if harness.name not in proven], judge, cores())
        return dict(sorted(reasons.items()))

    async def _opening(self, harness: Harness, tasks: Sequence[Admitted], context_tokens: int) -> Chat | str:
        """The harness's first step as it really sends it, or why it sends none."""
        key = harness.key, tasks[0].task.key, context_tokens
        listener, mounts = _Listener(context_tokens, harness.is_side_call), harness.install(self.sandbox)
        for attempt in range(TRIES):
            if isinstance(self._openings.get(key), Chat):
                break
            try:
                task = tasks[attempt % len(tasks)]
                await roll_out(self.sandbox, harness, mounts, task, listener, self.settings, "preflight")
            except _Heard as heard:
                self._openings[key] = heard.chat
            except InfraError as error:
                self._openings[key] = str(error)
        return self._openings[key]


async def _objection(probe: Probe, opening: Chat) -> str | None:
    try:
        if opening.tools and await probe.drops_tools():
            return "The harness needs tools, and the model's chat template leaves them out of the prompt."
        await probe.ask(opening)
    except ContextOverflow:
        return (
            f"The harness's first prompt does not fit the context of {probe.engine.context_tokens:,} tokens."
        )
    except BadRequest as error:
        return f"The harness's first request is refused. {error}"
    return None
