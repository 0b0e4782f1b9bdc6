"""Action labels for a run's evaluation episodes. They are kept beside the ledger, so a report is quick."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from mhrl.files import staged_file
from mhrl.harnesses.actions import label_calls, labeller_key
from mhrl.harnesses.harness import Harness
from mhrl.progress import Progress
from mhrl.store.ledger import Ledger
from mhrl.store.run import ACTIONS_FILE, EVALUATE, read_actions


def label_episodes(
    folder: Path, ledger: Ledger, harnesses: Mapping[str, Harness], progress: Progress
) -> None:
    """Label those that have no labels from today's rules."""
    keys = {name: labeller_key(harness) for name, harness in harnesses.items()}
    wanted = (
        ledger.outcomes()
        .filter(pl.col("ending").is_not_null(), stage=EVALUATE)
        .select("episode", "harness", labeller=pl.col("harness").replace_strict(keys, return_dtype=pl.String))
        .unique("episode", maintain_order=True)
    )
    known = read_actions(folder).join(wanted, on=["episode", "labeller"], how="semi")
    missing = wanted.join(known, on="episode", how="anti", maintain_order="left")
    if missing.is_empty():
        return
    labels = []
    for episode, harness, _ in missing.iter_rows():
        labels.append(label_calls(harnesses[harness], ledger.transcript(episode)))
        progress("label actions", len(labels), len(missing))
    labelled = missing.drop("harness").with_columns(action_labels=pl.Series(labels, dtype=pl.String))
    with staged_file(folder / ACTIONS_FILE) as partial:
        pl.concat([known, labelled]).write_parquet(partial)
