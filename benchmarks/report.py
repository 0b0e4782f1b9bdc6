"""Time `mhrl report --out` on a simulated campaign of the paper's size and on ten times that.

Each figure is a whole command in a new process, with every table and figure written. The peer is
`scipy.stats.bootstrap` on the same per-task differences, for the report's 95% contrast intervals alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from report_campaign import collection, evaluation, write_run
from scipy import stats

from mhrl.analysis.contrasts import contrast, paired
from mhrl.analysis.levels import task_rates

PAIRS = [
    *("warm_start:base", "within:warm_start", "cross:warm_start", "cross:within", "coverage_matched:cross"),
    *("residualized:cross", "recollected:cross", "recollected:within", "recollected:warm_start"),
    "second-model:base",
]
"""Those of the paper's Tables 3 and 5."""
CONTRASTS = [f"--contrast={pair}" for pair in PAIRS]


def timed(*words: object) -> dict[str, float]:
    """The quickest of three."""
    runs = []
    for _ in range(3):
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "mhrl", *map(str, words)], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, words
        runs.append((time.perf_counter() - started, usage.ru_maxrss))
    return {"seconds": round(min(runs)[0], 2), "gb": round(max(kib for _, kib in runs) * 1024 / 1e9, 2)}


def against_scipy(outcomes: pl.DataFrame) -> float:
    rates = task_rates(outcomes).partition_by("arm", as_dict=True)
    pairs = [paired(rates[arm], rates["warm_start",]) for arm in rates if arm != ("warm_start",)]
    started = time.perf_counter()
    for each in pairs:
        contrast(each)
    ours = time.perf_counter() - started
    for each in pairs:
        differences = (each["a"] - each["b"]).to_numpy()
        stats.bootstrap((differences,), np.mean, n_resamples=10_000, method="percentile", batch=500, rng=0)
    return round((time.perf_counter() - started - ours) / ours, 1)


def generate(folder: Path, scale: int) -> None:
    rng = np.random.default_rng(scale)
    evaluated, collected = evaluation(scale, rng), collection(scale, rng)
    evaluated.write_csv(folder / "outcomes.csv")
    collected.write_csv(folder / "corpus.csv")
    write_run(folder / "run", evaluated, collected, rng)
    print(json.dumps({"scale": scale, "intervals_times_scipy": against_scipy(evaluated)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, action="append", help="default: 1 and 10")
    parser.add_argument("--keep", type=Path, help="only write the campaign, into this folder")
    arguments = parser.parse_args()
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
        generate(arguments.keep, (arguments.scale or [1])[0])
        return
    for scale in arguments.scale or [1, 10]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            # A child's peak memory starts from its parent's, so the campaign is made in another process.
            subprocess.run([sys.executable, __file__, "--scale", str(scale), "--keep", name], check=True)
            table = [folder / "outcomes.csv", "--corpus", folder / "corpus.csv", "--held-out", "react"]
            for source, words in (("run folder", [folder / "run"]), ("CSV", table)):
                figures = timed("report", *words, *CONTRASTS, "--out", folder / "out")
                report = json.loads((folder / "out/report.json").read_bytes())
                sizes = {"outcomes": report["planned_episodes"], "probed": report["signals"][0]["episodes"]}
                print(json.dumps({"source": source, **sizes, **figures}), flush=True)
    print(json.dumps({"command": "--help", "seconds": timed("--help")["seconds"]}))


if __name__ == "__main__":
    main()
