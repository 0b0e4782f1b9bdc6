"""The report's tables and figures, in the order of the page."""

from dataclasses import dataclass

from mhrl.report.figures import estimates
from mhrl.report.figures.actions import composition
from mhrl.report.figures.canvas import Canvas, drawing
from mhrl.report.figures.curves import curves
from mhrl.report.figures.matrix import matrix
from mhrl.report.tables import actions, checks, contrasts, levels, provenance, signal
from mhrl.report.tables.table import Table
from mhrl.report.text import Json


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    files: dict[str, bytes]
    """By suffix."""


def sections(document: Json) -> dict[str, list[Table | Figure]]:
    """By heading. What the data cannot fill is left out."""
    with drawing():
        filled = {
            heading: [
                Figure(part.name, part.caption, part.saved()) if isinstance(part, Canvas) else part
                for part in parts
                if isinstance(part, Canvas) or (part and part.rows)
            ]
            for heading, parts in _outline(document).items()
        }
    return {heading: parts for heading, parts in filled.items() if parts}


def _outline(document: Json) -> dict[str, list[Table | Canvas | None]]:
    return {
        "Solve rates": [
            matrix(document),
            levels.matrix(document),
            levels.full_roster(document),
            estimates.held_out_and_identity(document),
            levels.by_attempts(document),
        ],
        "Contrasts": [
            estimates.forest(document),
            contrasts.contrasts(document, "held_out"),
            contrasts.contrasts(document, "source"),
            contrasts.gains(document),
            contrasts.seeds(document),
            contrasts.doubled(document),
        ],
        "Harnesses": [contrasts.harness_gains(document), contrasts.by_harness(document)],
        "Training": [
            signal.audit(document),
            signal.identity(document),
            curves(document, warm_start=True),
            curves(document, warm_start=False),
        ],
        "Actions": [
            composition(document),
            actions.divergences(document),
            actions.shares(document, primary=True),
            actions.shares(document, primary=False),
            actions.share_differences(document),
        ],
        "Checks": [
            checks.coverage(document),
            contrasts.ungraded(document),
            checks.inline_reward(document),
            *checks.omissions(document),
        ],
        "Provenance": [
            provenance.versions(document),
            provenance.task_sets(document),
            provenance.provenance(document),
            provenance.usage(document),
        ],
    }
