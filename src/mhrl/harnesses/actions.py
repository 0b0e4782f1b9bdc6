"""The action labeller: what each turn of an episode did (the paper's Appendix J)."""

from collections.abc import Sequence

from mhrl.episode import Action, Call
from mhrl.harnesses.harness import Harness
from mhrl.keys import content_key

REVISION = 1
"""Raise this when a rule changes, here or in any harness's file, since labels are cached under it."""


def labeller_key(harness: Harness) -> str:
    return content_key(REVISION, harness.program)


def label_calls(harness: Harness, calls: Sequence[Call]) -> str | None:
    return " ".join(Action.OTHER for call in calls if call.delivered and not call.side)
