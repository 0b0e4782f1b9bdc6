"""Allocated against uniform attempts in simulated studies at the paper's rates, and the time a plan takes.

    python benchmarks/allocation.py

Each study draws 500 tasks from Beta(0.055, 1.22), then six earlier checkpoints with four attempts each, makes
its plan from those alone, and evaluates two new ones. Each checkpoint has its own normal noise on each
task's log-odds. The realised MDE is 2.80 standard deviations of the estimate over studies, with no interval
and no forecast in it. Bias is measured in a second evaluation, in which one arm is really better.
"""

import argparse
import itertools
import time
from collections import defaultdict

import numpy as np
import polars as pl
from scipy.special import expit, logit

from mhrl.analysis.allocation import Forecast, apportion
from mhrl.analysis.intervals import paired_interval
from mhrl.report.plan import plan_document

TASKS = 500
SMALL_NOISE = 0.3
"""On the log-odds. It gives uniform attempts about the paper's MDEs."""
LEAD = 0.3
"""Of the better arm, on the log-odds."""
MEANS = (2.5, 3, 3.25, 3.5, 3.75, 4, 5, 6)


def log_odds(rng: np.random.Generator, tasks: int) -> np.ndarray:
    return logit(rng.beta(0.055, 1.22, tasks))


def rates(rng: np.random.Generator, tasks: np.ndarray, noise: float) -> np.ndarray:
    return expit(tasks + rng.normal(0, noise, len(tasks)))


def earlier(
    rng: np.random.Generator, tasks: np.ndarray, noise: float, checkpoints: int = 6, attempts: int = 4
) -> pl.DataFrame:
    names = pl.select(pl.int_range(len(tasks)).cast(pl.String).str.zfill(5)).to_series()
    rewards = [rng.random((attempts, len(tasks))) < rates(rng, tasks, noise) for _ in range(checkpoints)]
    return pl.DataFrame(
        {
            "task": pl.concat([names] * checkpoints * attempts, rechunk=True),
            "arm": np.repeat(np.arange(checkpoints), attempts * len(tasks)),
            "reward": np.ravel(rewards).astype(float),
        }
    ).with_columns(harness=pl.lit("h"))


def simulate(noise: float, studies: int) -> pl.DataFrame:
    rng, seen = np.random.default_rng(0), defaultdict(list)
    many = log_odds(rng, 4_000_000)
    truth = (expit(many + LEAD + (shared := rng.normal(0, noise, len(many)))) - expit(many + shared)).mean()
    for _ in range(studies):
        tasks = log_odds(rng, TASKS)
        table = earlier(rng, tasks, noise)
        forecast = Forecast.of(table, table["task"].head(TASKS).to_list())
        plans = {f"uniform {k}": np.full(TASKS, k) for k in (4, 8)}
        plans |= {f"allocated {k}": apportion(forecast.variances, round(k * TASKS)) for k in MEANS}
        a, b, better = (rates(rng, tasks + lead, noise) for lead in (0, 0, LEAD))
        for name, k in plans.items():
            baseline = rng.binomial(k, b)
            null, real = ((rng.binomial(k, arm) - baseline) / k for arm in (a, better))
            tied, apart = (paired_interval(each, np.median(k)) for each in (null, real))
            # This is the estimate's exact variance given the rates, which is far less noisy than its square.
            square = (a - b).mean() ** 2 + ((a * (1 - a) + b * (1 - b)) / k).mean() / TASKS
            covered = tied.low <= 0 <= tied.high, apart.low <= truth <= apart.high
            seen[name].append((null.mean(), square, forecast.mde(k), tied.mde, real.mean() - truth, *covered))
    rows = []
    for name, values in seen.items():
        estimate, square, predicted, reported, error, null_covered, covered = 100 * np.array(values).T
        rows.append(
            {
                "plan": name,
                "realised_mde": 2.80 * estimate.std(),
                "exact_mde": 2.80 * np.sqrt(100 * square.mean()),
                "forecast_mde": predicted.mean(),
                "forecast_sd": predicted.std(),
                "reported_mde": reported.mean(),
                "bias": error.mean(),
                "bias_se": error.std() / np.sqrt(studies),
                "coverage_null": null_covered.mean(),
                "coverage_real": covered.mean(),
            }
        )
    print(f"\nNoise {noise}, {studies:,} studies, a real effect of {100 * truth:.2f} pp. All in pp or %.")
    return pl.DataFrame(rows)


def forecasts_from_less(studies: int) -> pl.DataFrame:
    """`mde_pp` against the mean MDE that the report then gives, for a budget of 4 attempts."""
    rng, rows = np.random.default_rng(0), []
    for size, history, _ in itertools.product((20, 100, 500), ((1, 1), (2, 2), (6, 4)), range(studies)):
        tasks = log_odds(rng, size)
        plan = plan_document(earlier(rng, tasks, SMALL_NOISE, *history), 4)
        k = np.array(list(plan["attempts"].values()))
        a, b = (rng.binomial(k, rates(rng, tasks, SMALL_NOISE)) / k for _ in range(2))
        reported = 100 * paired_interval(a - b, np.median(k)).mde
        rows.append((size, np.prod(history), plan["recommended"] == "allocated", plan["mde_pp"], reported))
    columns = ["tasks", "earlier_attempts", "allocated", "forecast_mde", "reported_mde"]
    return pl.DataFrame(rows, columns, orient="row").group_by(columns[:2], maintain_order=True).mean()


def time_a_large_plan() -> None:
    rng = np.random.default_rng(0)
    table = earlier(rng, log_odds(rng, 50_000), SMALL_NOISE)
    started = time.perf_counter()
    plan_document(table, 1024)
    print(f"\n50,000 tasks, {len(table):,} outcomes, 1,024 attempts: {time.perf_counter() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--studies", type=int, default=4000, help="with small noise; a quarter with larger")
    studies = parser.parse_args().studies
    with pl.Config(tbl_cols=-1, tbl_width_chars=200, float_precision=3, tbl_hide_column_data_types=True):
        for noise, share in ((SMALL_NOISE, 1), (1.0, 4), (2.0, 4)):
            print(plans := simulate(noise, studies // share))
            target = plans.filter(plan="uniform 8")["exact_mde"].item()
            enough = plans.filter(pl.col("plan").str.starts_with("allocated"), pl.col("exact_mde") <= target)
            print("The smallest that reaches uniform 8:", enough["plan"].first())
        print(forecasts_from_less(studies // 20))
    time_a_large_plan()


if __name__ == "__main__":
    main()
