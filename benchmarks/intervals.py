"""Coverage and width of the paired interval in simulated studies, and its gap to scipy on a real table.

    python benchmarks/intervals.py [--table outcomes.csv] [--cells cells.csv]

Each cell runs until its coverage is three standard errors from 93%, or for 32,000 studies.
Width is the mean over 3.92 true standard errors: what someone who knew the variance would need. Where few
tasks differ, no interval that holds everywhere can reach 1, as data with no effect look like data with a
rare one. So width is also set against the plain t interval, in the cells where that covers, and the margins
are cut by a tenth to see whether they had that much to spare.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import polars as pl
from intervals_studies import DESIGNS, EFFECTS, Cell, grid, simulate
from scipy import stats

from mhrl.analysis.intervals import paired_interval
from mhrl.analysis.levels import task_rates
from mhrl.store.outcomes import read_outcomes

TARGET = 0.93
BANDS = ["to 3", "3 to 10", "10 to 30", "30 to 60", "over 60"]
BATCH, MOST_BATCHES = 500, 64


def between_grid_points(count: int) -> list[Cell]:
    rng = np.random.default_rng(0)
    return [
        Cell(
            DESIGNS[rng.integers(len(DESIGNS))],
            list(EFFECTS)[rng.integers(len(EFFECTS))],
            round(20 * 25 ** rng.random()),
            round(0.02 * 25 ** rng.random(), 3),
            int(rng.integers(1, 9)),
        )
        for _ in range(count)
    ]


def batch(cell: Cell, seed: int) -> dict[str, np.ndarray]:
    differences, attempts = simulate(cell, BATCH, seed)
    intervals = list(map(paired_interval, differences, attempts, strict=True))
    low, high = np.array([(each.low, each.high) for each in intervals]).T
    mean, variance = differences.mean(axis=1), differences.var(axis=1, ddof=1) / cell.tasks
    plain = stats.t.ppf(0.975, cell.tasks - 1) * np.sqrt(variance)
    truth = round(cell.truth, 10)
    return {
        "coverage": (low <= truth) & (truth <= high),
        "cut_coverage": (0.9 * (low - mean) <= truth - mean) & (truth - mean <= 0.9 * (high - mean)),
        "t_coverage": abs(mean - truth) <= plain,
        "width": high - low,
        "t_width": 2 * plain,
        "variance": variance,
        "differing": np.count_nonzero(differences, axis=1),
    }


def measure(cell: Cell) -> dict[str, object]:
    batches = []
    for seed in range(MOST_BATCHES):
        batches.append(batch(cell, seed))
        covered = np.concatenate([each["coverage"] for each in batches])
        if abs(covered.mean() - TARGET) > 3 * np.sqrt(TARGET * (1 - TARGET) / len(covered)):
            break
    means = {name: float(np.mean([each[name] for each in batches])) for name in batches[0]}
    return cell._asdict() | means | {"studies": len(covered)}


def summarise(cells: pl.DataFrame) -> pl.DataFrame:
    ratio = pl.col("width") / (3.92 * pl.col("variance").sqrt())
    to_t = (pl.col("width") / pl.col("t_width")).filter(pl.col("t_coverage") >= TARGET)
    return (
        cells.sort("differing")
        .group_by(pl.col("differing").bin_intervals([3, 10, 30, 60], labels=BANDS), maintain_order=True)
        .agg(
            cells=pl.len(),
            lowest=pl.col("coverage").min(),
            under_93=(pl.col("coverage") < TARGET).sum(),
            cut_under_93=(pl.col("cut_coverage") < TARGET).sum(),
            t_lowest=pl.col("t_coverage").min(),
            width_median=ratio.median(),
            width_most=ratio.max(),
            to_t_median=to_t.median(),
            to_t_most=to_t.max(),
        )
    )


def gaps_to_scipy(table: Path) -> list[float]:
    """In pp, for every pair of cells of the table, whether or not they share a harness."""
    gaps = []
    for a, b in itertools.combinations(task_rates(read_outcomes(table)).partition_by("arm", "harness"), 2):
        pairs = a.join(b, on="task", maintain_order="left")
        differences = (pairs["rate"] - pairs["rate_right"]).to_numpy()
        ours = paired_interval(differences, float(pairs["attempts"].median()))
        theirs = stats.bootstrap((differences,), np.mean, n_resamples=10_000, method="percentile", rng=0)
        gaps += list(100 * abs(np.subtract((ours.low, ours.high), theirs.confidence_interval)))
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--table", type=Path, help="an outcome table to compare with scipy.stats.bootstrap")
    parser.add_argument("--cells", type=Path, help="where to write every cell's figures, as CSV")
    options = parser.parse_args()
    if options.table:
        gaps = gaps_to_scipy(options.table)
        print(f"{len(gaps)} bounds, {sum(gap < 1e-6 for gap in gaps)} equal to scipy's.", end=" ")
        print(f"Largest gap: {max(gaps):.2f} pp.")
    sets = {"grid": grid(), "between its points": between_grid_points(300)}
    results = {name: pl.DataFrame(map(measure, cells)) for name, cells in sets.items()}
    with pl.Config(tbl_cols=-1, tbl_width_chars=200, float_precision=3, tbl_hide_column_data_types=True):
        for name, cells in results.items():
            print(f"{name}: {len(cells):,} cells, {cells['studies'].sum():,} studies", summarise(cells))
            print(cells.sort("coverage").head(5).select(*Cell._fields, "differing", "coverage", "studies"))
    if options.cells:
        pl.concat(results.values()).write_csv(options.cells)
    raise SystemExit(any(cells["coverage"].min() < TARGET for cells in results.values()))


if __name__ == "__main__":
    main()
