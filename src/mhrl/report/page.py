"""Write the report as JSON and as one HTML page that needs no network and no script."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from mhrl.files import write_atomically
from mhrl.report import curves, prose, tables
from mhrl.report.text import Json, printable, reading


def write_report(document: dict[str, Any], out: Path) -> None:
    """Write `out`/report.json and `out`/report.html."""
    page = _render(document)
    write_atomically(out / "report.json", (json.dumps(document, indent=2, allow_nan=False) + "\n").encode())
    write_atomically(out / "report.html", page.encode())


def _render(document: Json) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.from_string((files("mhrl.report") / "page.html.jinja").read_text(encoding="utf-8"))
    run = document["run"] or {}
    ends = [abs(contrast[end] or 0) for contrast in document["contrasts"] for end in ("low_pp", "high_pp")]
    reach = max(ends, default=0) or 1
    return template.render(
        title=prose.title(document),
        scope=prose.scope(document),
        summary=document["summary"],
        notes=document["notes"],
        matrix=tables.matrix(document),
        shades=_shades(document),
        ratios=tables.ratios(document),
        side_matrices=list(tables.side_matrices(document)),
        contrasts=[
            (table, [_whisker(contrast, reach) for contrast in contrasts])
            for table, contrasts in tables.contrast_tables(document)
        ],
        reach=reach,
        run_tables=[*tables.usage_tables(document), *tables.run_tables(run)],
        panels=list(curves.panels(run)),
        omissions=tables.omission_tables(run),
    )


def _shades(document: Json) -> dict[tuple[int, int], float]:
    """By row and column of the matrix table: the level as a share of the highest."""
    measured = [level for level in document["levels"] if level["rate_pct"] is not None]
    highest = max((level["rate_pct"] for level in measured), default=0) or 1
    return {
        (document["arms"].index(level["arm"]), 1 + document["harnesses"].index(level["harness"])): (
            level["rate_pct"] / highest
        )
        for level in measured
    }


def _whisker(contrast: Json, reach: float) -> Json | None:
    """An interval in percent of the plot's width. All plots share one scale, with zero in the middle."""
    if not contrast["tasks"]:
        return None
    positions = {end: round(50 + 47 * contrast[f"{end}_pp"] / reach, 2) for end in ("low", "delta", "high")}
    return positions | {"reading": reading(contrast)}
