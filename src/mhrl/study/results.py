"""A run's report, from its folder alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mhrl.episode import Verdict
from mhrl.errors import IntegrityError
from mhrl.report.build import Choices, Training, build_report
from mhrl.report.credit import arm_signal
from mhrl.store.run import EVALUATE, Run


def report_of(run: Run, choices: Choices) -> dict[str, Any]:
    if run.facts is None:
        raise IntegrityError("This run has not finished. `mhrl status` shows where it is.")
    facts = dict(run.facts)
    failed = run.outcomes.filter(verdict=Verdict.INFRA_ERROR.value)
    facts["quarantined"] = failed.select("arm", "harness", "task", "attempt", "reason").to_dicts()
    facts["versions"] = run.ledger.fact("versions") or {}
    held_out, later = facts.pop("held_out"), facts["study"].get("contrasts", [])
    choices = replace(choices, held_out=choices.held_out or held_out, contrasts=choices.contrasts or later)
    declared = [(a, b) for a, b in run.ledger.fact("contrasts") or []]
    training = Training(facts["source_harnesses"], list(_signals(run)), declared)
    return build_report(run.outcomes.filter(stage=EVALUATE), choices, training, facts)


def _signals(run: Run) -> Iterator[dict[str, Any]]:
    """Seeds share a row, unless the rule gave them other advantages."""
    episodes = run.outcomes.select("episode", "task", "harness", "reward").unique("episode")
    for each in run.credited:
        twins = [
            other
            for other in run.credited
            if (other.arm, other.round) == (each.arm, each.round) and other.advantages.equals(each.advantages)
        ]
        if twins[0] is each:
            about = {"arm": each.arm, "seeds": [twin.seed for twin in twins], "round": each.round}
            credited = each.advantages.join(episodes, on="episode", maintain_order="left")
            yield about | arm_signal(credited, each.rule)
