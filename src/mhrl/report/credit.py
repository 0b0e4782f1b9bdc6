"""What a credit rule does to a corpus: its advantages, their signal audit and their harness identity."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import polars as pl

from mhrl.analysis.identity import binned, harness_identity
from mhrl.credit.assign import assign, audit_signal, mark_kept
from mhrl.credit.rules import Rule, load_rule, rule_names


def credit_document(table: pl.DataFrame, rule: Rule, seed: int = 0) -> dict[str, Any]:
    credit = assign(table, rule, seed)
    episodes = mark_kept(table).with_columns(advantage=pl.Series(credit.advantages))
    graded = episodes.drop_nulls("reward")
    kept = graded.filter("kept")
    by_harness = kept.group_by("harness", maintain_order=True).agg(
        episodes=pl.len(),
        solve_pct=(100 * pl.col("reward").mean()).round(10),
        mean_advantage=pl.col("advantage").mean().round(10) + 0.0,
    )
    return {
        "rule": rule.name,
        "group": None if rule.group is None else list(rule.group),
        "seed": seed,
        "episodes": len(episodes),
        "graded_episodes": len(graded),
        "kept_episodes": len(kept),
        "tasks": episodes["task"].n_unique(),
        "kept_tasks": kept["task"].n_unique(),
        "pooled_arms": table["arm"].unique(maintain_order=True).to_list() if "arm" in table.columns else [],
        "audit": dict(credit.audit),
        "identity": _identity(kept, seed),
        "harnesses": by_harness.to_dicts(),
        "advantages": [None if math.isnan(value) else value for value in credit.advantages.tolist()],
    }


def arm_signal(episodes: pl.DataFrame, rule: str) -> dict[str, Any]:
    """An arm's rows of Tables 7 and 9, from graded episodes with the `advantage` that `rule` gave them."""
    kept = mark_kept(episodes).filter("kept")
    group = load_rule(rule, Path()).group if rule in rule_names() else None
    return {
        "rule": rule,
        "group": group and list(group),
        "tasks": kept["task"].n_unique(),
        "episodes": len(kept),
        "audit": dict(audit_signal(kept, kept["advantage"].to_numpy(), group)),
        "identity": _identity(kept, 0),
    }


def corpus_signals(corpus: pl.DataFrame, arms: Sequence[str]) -> Iterator[dict[str, Any]]:
    """What each built-in rule that names an arm makes of a corpus. If none does, what they all do."""
    named = {arm: arm.lower() for arm in arms if arm.lower() in rule_names()}
    for arm, rule in (named or {rule: rule for rule in rule_names()}).items():
        advantages = assign(corpus, load_rule(rule, Path())).advantages
        episodes = corpus.with_columns(advantage=advantages).drop_nulls("reward")
        yield {"arm": arm, "seeds": [], "round": None} | arm_signal(episodes, rule)


def _identity(kept: pl.DataFrame, seed: int) -> dict[str, Any]:
    return asdict(harness_identity(kept, seed)) | {"binned": asdict(harness_identity(kept, seed, binned))}
