"""Training curves: each step's figures, for the report document."""

from typing import Any

import polars as pl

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
