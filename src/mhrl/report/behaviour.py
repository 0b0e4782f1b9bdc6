"""The report's `actions`: each cell's shares, and how they shift between arms and between harnesses."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict

import polars as pl

from mhrl.analysis.actions import ACTIONS, Mix, action_mixes, shifts
from mhrl.analysis.intervals import Floats
from mhrl.report.pairs import Pair
from mhrl.report.text import Json


def action_document(
    outcomes: pl.DataFrame,
    arms: Sequence[str],
    harnesses: Sequence[str],
    pairs: Sequence[Pair],
    baseline: str,
) -> Json | None:
    if "action_labels" not in outcomes.columns or not (mixes := action_mixes(outcomes)):
        return None
    with_baseline = {arm for pair in pairs if baseline in pair for arm in pair} | {baseline}
    pairs = [*pairs, *((arm, baseline) for arm in arms if arm not in with_baseline)]
    wanted = [
        *(("arms", {"harness": h, "a": a, "b": b}, (a, h), (b, h)) for a, b in pairs for h in harnesses),
        *(
            ("harnesses", {"arm": arm, "a": a, "b": b}, (arm, a), (arm, b))
            for arm in arms
            for a, b in itertools.combinations(harnesses, 2)
        ),
    ]
    present = [each for each in wanted if each[2] in mixes and each[3] in mixes]
    between: dict[str, list[Json]] = {"arms": [], "harnesses": []}
    found = shifts([(mixes[a], mixes[b]) for _, _, a, b in present])
    for (kind, about, _, _), shift in zip(present, found, strict=True):
        between[kind] += [about | asdict(shift)] if shift else []
    return {
        "shares": [_shares(arm, h, mixes[arm, h]) for h in harnesses for arm in arms if (arm, h) in mixes],
        "between_arms": between["arms"],
        "between_harnesses": between["harnesses"],
    }


def _shares(arm: str, harness: str, mix: Mix) -> Json:
    def by_action(shares_ta: Floats) -> dict[str, float]:
        return dict(zip(ACTIONS, (100 * shares_ta.mean(axis=0)).round(8).tolist(), strict=True))

    return {
        "arm": arm,
        "harness": harness,
        "tasks": len(mix.tasks_t),
        "episodes": mix.episodes,
        "turns": mix.turns,
        "primary_pct": by_action(mix.primary_ta),
        "multi_label_pct": by_action(mix.multi_ta),
    }
