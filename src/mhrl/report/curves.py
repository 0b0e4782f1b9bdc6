"""Training curves: each step's figures for the report document, and their lines for the page."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from mhrl.report.text import Json

MOST_POINTS = 512
TITLES = {
    "loss": "Loss",
    "kl": "KL to the start",
    "gradient_norm": "Gradient norm",
    "mean_ratio": "Mean importance ratio",
    "ess": "Effective-sample-size share",
    "clipped_share": "Clipped share",
    "tokens_per_s": "Tokens per second",
}


def thinned(steps: pl.DataFrame) -> dict[str, list[Any]]:
    """Past `MOST_POINTS`, a point is the mean of a run of steps, and is numbered by the last of them."""
    span, figures = -(-len(steps) // MOST_POINTS), pl.col(list(TITLES))
    runs = steps.with_row_index("step", 1).group_by(run=(pl.col("step") - 1) // span, maintain_order=True)
    return (
        runs.agg(pl.col("step").max(), figures.mean().round_sig_figs(6)).drop("run").to_dict(as_series=False)
    )


def panels(run: Json) -> Iterator[Json]:
    """The warm start's charts, then the arms'. An arm has one colour, and a line for each seed."""
    traced = [each for each in run.get("training", []) if each.get("curves")]
    for title, imitates in (("The warm start, step by step", True), ("The arms, step by step", False)):
        if chosen := [each for each in traced if (each["rule"] is None) == imitates]:
            arms = list(dict.fromkeys(each["arm"] for each in chosen))
            charts = filter(None, (_chart(name, chosen, arms) for name in TITLES))
            yield {"title": title, "arms": arms, "charts": list(charts)}


def _chart(name: str, checkpoints: list[Json], arms: list[str]) -> Json | None:
    """Points are in percent of the chart's width and height, from its top left."""
    series = [
        [(step, value) for step, value in zip(curves["step"], curves[name], strict=True) if value is not None]
        for curves in (each["curves"] for each in checkpoints)
    ]
    if not (points := [point for line in series for point in line]):
        return None
    last, low, high = max(points)[0], min(v for _, v in points), max(v for _, v in points)

    def place(step: int, value: float) -> str:
        down = (high - value) / (high - low) if high > low else 0.5
        return f"{100 * (step - 1) / max(1, last - 1):.1f},{100 * down:.1f}"

    # A line's first point is doubled, so that a single step shows as a dot.
    lines = [
        {"colour": arms.index(each["arm"]), "points": " ".join(place(*point) for point in [*line[:1], *line])}
        for each, line in zip(checkpoints, series, strict=True)
    ]
    return {
        "title": TITLES[name],
        "low": _label(low),
        "high": _label(high),
        "last": f"{last:,}",
        "lines": lines,
    }


def _label(value: float) -> str:
    return (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}").replace("-", "−")
