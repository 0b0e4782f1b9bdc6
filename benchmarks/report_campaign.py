"""A simulated campaign in the paper's shape, as tables and as a run folder. No model made any of it."""

import sqlite3
from pathlib import Path

import numpy as np
import polars as pl

from mhrl.credit.assign import assign, mark_kept
from mhrl.credit.rules import load_rule
from mhrl.episode import Action
from mhrl.report.curves import TITLES, thinned
from mhrl.store.ledger import FILE_NAME, Planned, open_ledger
from mhrl.store.run import ACTIONS_FILE, save_advantages

STRENGTH = {"aider": 0.35, "openhands": 1.9, "qwen-code": 1.4, "swe-agent": 1.0, "react": 0.9}
SOURCES = list(STRENGTH)[:4]
RULES = ["within", "cross", "coverage_matched", "residualized"]
TURNS = 20


def evaluation(scale: int, rng: np.random.Generator) -> pl.DataFrame:
    """60,000 episodes for each unit of `scale`: the paper's cells, seeds and budgets, and a second model."""
    arms = ["base", "warm_start", *RULES]
    cells = [(arm, 17 if arm in RULES else None, harness, 2) for arm in arms for harness in SOURCES]
    doubled = ["warm_start", "within", "cross"]
    cells += [(arm, 17 if arm in RULES else None, "react", 8 if arm in doubled else 4) for arm in arms]
    cells += [(arm, seed, "react", 4) for arm in ("within", "cross") for seed in (29, 41)]
    cells += [("recollected", 17, "react", 8), ("second-model", None, "react", 4)]
    cells += [("second-model", None, harness, 2) for harness in SOURCES]
    solvable = rng.beta(0.055, 1.22, 500 * scale)
    habits = {harness: rng.dirichlet(np.full(len(Action) + 1, 0.8)) for harness in STRENGTH}
    parts = []
    for arm, seed, harness, attempts in cells:
        trained = 1.1 if arm in RULES and harness != "react" else 1
        part = _episodes(np.minimum(1, solvable * STRENGTH[harness] * trained), attempts, "eval", rng)
        words = pl.Series([*Action, "edit+test"], dtype=pl.String)
        turns = words.gather(rng.choice(len(words), len(part) * TURNS, p=habits[harness]))
        labels = turns.reshape((-1, TURNS)).arr.join(" ") if harness != "aider" else pl.lit(None, pl.String)
        named = {"arm": pl.lit(arm), "seed": pl.lit(seed, pl.Int64), "harness": pl.lit(harness)}
        parts.append(part.with_columns(**named, action_labels=labels))
    return pl.concat(parts)


def collection(scale: int, rng: np.random.Generator) -> pl.DataFrame:
    """For each unit of `scale`, 1,008 tasks, of which about 5,543 episodes are kept."""
    solvable = rng.beta(0.056, 1.22, 1008 * scale)
    return pl.concat(
        _episodes(np.minimum(1, solvable * STRENGTH[harness]), 8, "train", rng).with_columns(
            harness=pl.lit(harness)
        )
        for harness in SOURCES
    )


def _episodes(rates: np.ndarray, attempts: int, prefix: str, rng: np.random.Generator) -> pl.DataFrame:
    task, attempt = np.divmod(np.arange(len(rates) * attempts), attempts)
    reward = np.where(rng.random(len(task)) < 0.009, np.nan, rng.random(len(task)) < rates[task])
    table = pl.DataFrame({"task": task, "attempt": attempt, "reward": reward}, nan_to_null=True)
    return table.with_columns(task=pl.format(f"{prefix}__repository-{{}}", "task"))


def write_run(
    folder: Path, evaluated: pl.DataFrame, collected: pl.DataFrame, rng: np.random.Generator
) -> None:
    """All that a report reads. The episodes have no transcripts."""
    folder.mkdir()
    stages = [
        collected.with_columns(stage=pl.lit("collect"), arm=pl.lit("base")),
        evaluated.with_columns(stage=pl.lit("evaluate")),
    ]
    rows = pl.concat(stages, how="diagonal")
    verdict = pl.col("reward").replace_strict({1: "resolved", 0: "unresolved", None: "infra_error"})
    rows = rows.with_columns(
        episode=pl.Series([rng.bytes(16).hex() for _ in range(len(rows))]), verdict=verdict
    )
    rows.select("episode", "action_labels", labeller=pl.lit("")).write_parquet(folder / ACTIONS_FILE)
    corpus, training = mark_kept(rows.filter(stage="collect").drop_nulls("reward")), []
    with open_ledger(folder, write=True) as ledger:
        ledger.set_plan(rows.select(Planned._fields).iter_rows())
        for arm, seed in (
            evaluated.filter(pl.col("arm").is_in(RULES))
            .select("arm", "seed")
            .unique()
            .sort("arm", "seed")
            .rows()
        ):
            credit = assign(corpus, load_rule(arm, folder), seed)
            save_advantages(
                ledger, f"{arm}{seed}", corpus.with_columns(advantage=credit.advantages).filter("kept")
            )
            steps = pl.DataFrame({name: 1 + rng.normal(0, 1e-3, 81_200).cumsum() for name in TITLES})
            training.append(
                {
                    "arm": arm,
                    "seed": seed,
                    "rule": arm,
                    "round": None,
                    "checkpoint": f"{arm}{seed}",
                    "manifest": "",
                }
                | {"audit": credit.audit, "steps": len(steps), "ess": None, "changed_in_bf16_pct": None}
                | {"curves": thinned(steps)}
            )
        facts = {"name": "simulated", "source_harnesses": SOURCES, "held_out": "react", "study": {}}
        ledger.set_fact("run", facts | {"training": training})
    with sqlite3.connect(folder / FILE_NAME) as database:
        database.executemany(
            "INSERT INTO episodes VALUES (?, ?, ?1, ?, '1', ?, ?, 'finished', "
            "300, 20, 300000, 5000, 0, 1, ?1, ?1, ?, '')",
            rows.select("episode", "stage", "harness", "task", "attempt", "verdict").iter_rows(),
        )
    database.close()
