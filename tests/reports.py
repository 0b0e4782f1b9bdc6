"""Small outcome tables, written cell by cell."""

import polars as pl

from mhrl.report.build import Choices, Training, build_report


def cell(arm, harness, rewards, **columns):
    """One reward, or a list of them, per task."""
    return [
        {"arm": arm, "harness": harness, "task": f"t{task}", "reward": reward, **columns}
        for task, attempts in enumerate(rewards)
        for reward in (attempts if isinstance(attempts, list) else [attempts])
    ]


def report(*cells, run=None, training=None, **choices):
    table = pl.DataFrame([row for rows in cells for row in rows], infer_schema_length=None)
    return build_report(table, Choices(**choices), training or Training(), run)


def column(document, section, key):
    return [entry[key] for entry in document[section]]
