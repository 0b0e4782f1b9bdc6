"""A run folder as its readers see it: the report, the exports and the episode browser."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from mhrl.episode import Verdict
from mhrl.errors import IntegrityError
from mhrl.store.ledger import Ledger, open_ledger

COLLECT, EVALUATE = "collect", "evaluate"
ACTIONS_FILE = "actions.parquet"
_ACTIONS = dict.fromkeys(["episode", "labeller", "action_labels"], pl.String)
_CHECKPOINT = {
    "arm": pl.String,
    "seed": pl.Int64,
    "round": pl.Int64,
    "rule": pl.String,
    "manifest": pl.String,
}


@dataclass(frozen=True)
class Credited:
    """The advantages that one checkpoint was trained on."""

    arm: str
    seed: int
    round: int | None
    rule: str
    manifest: str
    advantages: pl.DataFrame
    """`episode` and `advantage`, for each kept episode that the arm replayed."""


@dataclass(frozen=True)
class Run:
    folder: Path
    ledger: Ledger

    @cached_property
    def facts(self) -> dict[str, Any] | None:
        """What the report says of the run. None until the run has finished."""
        facts: dict[str, Any] | None = self.ledger.fact("run")
        return facts

    @cached_property
    def outcomes(self) -> pl.DataFrame:
        """The ledger's outcomes of every stage, with each episode's `retries` and `action_labels`."""
        failures = self.ledger.failures().group_by("episode").agg(retries=pl.len().cast(pl.Int64))
        given_up = pl.col("verdict").eq_missing(Verdict.INFRA_ERROR.value)  # Its last failure had no retry.
        return (
            self.ledger.outcomes()
            .join(failures, on="episode", how="left", maintain_order="left")
            .with_columns(retries=(pl.col("retries") - given_up).fill_null(0))
            .join(read_actions(self.folder).drop("labeller"), on="episode", how="left", maintain_order="left")
        )

    @cached_property
    def credited(self) -> list[Credited]:
        found = []
        for each in (self.facts or {}).get("training", []):
            if columns := self.ledger.fact(f"advantages/{each['checkpoint']}"):
                about = {name: each[name] for name in ("arm", "seed", "round", "rule", "manifest")}
                found.append(Credited(**about, advantages=pl.DataFrame(columns)))
        return found

    @cached_property
    def advantages(self) -> pl.DataFrame:
        """All of `credited` as one table."""
        tables = [
            each.advantages.with_columns(
                pl.lit(getattr(each, name), kind).alias(name) for name, kind in _CHECKPOINT.items()
            )
            for each in self.credited
        ]
        empty = pl.DataFrame(schema={"episode": pl.String, "advantage": pl.Float64, **_CHECKPOINT})
        return pl.concat([empty, *tables])


@contextmanager
def open_run(folder: Path) -> Iterator[Run]:
    with open_ledger(folder, write=False) as ledger:
        yield Run(folder, ledger)


def save_advantages(ledger: Ledger, checkpoint: str, episodes: pl.DataFrame) -> None:
    """They are kept, so that no reader has to run a user's rule."""
    columns = episodes.select("episode", "advantage").to_dict(as_series=False)
    ledger.set_fact(f"advantages/{checkpoint}", columns)


def read_actions(folder: Path) -> pl.DataFrame:
    """Per labelled `episode`: its `action_labels`, and the key of the `labeller` that gave them."""
    if not (path := folder / ACTIONS_FILE).exists():
        return pl.DataFrame(schema=_ACTIONS)
    try:
        return pl.read_parquet(path, glob=False)
    except pl.exceptions.PolarsError as error:
        raise IntegrityError(
            f"{path} cannot be read: {error}. Delete it, and run the study again."
        ) from error
