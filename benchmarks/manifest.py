"""Freezing a ledger of the paper's size, then planning and packing one epoch of it for eight ranks.

    python benchmarks/manifest.py --scale 1 --scale 10

Each size is timed in a process of its own, and every pack of every rank is laid out, which in training is
shared between the ranks. Ten times the paper's size needs 15 GB of disk.
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from replay_corpus import HARNESSES, episodes, freeze_all, record

from mhrl.store.ledger import open_ledger
from mhrl.training.packing import lay_out
from mhrl.training.schedule import Schedule
from mhrl.training.settings import ReplaySettings
from mhrl.training.steps import plan_steps

PAPER_EPISODES = 5_543
QWEN3_8B = Schedule(tokens=40_960, ranks=8, crossover=23_552)


def fill(folder: Path, count: int) -> None:
    with open_ledger(folder, write=True) as ledger:
        record(ledger, islice(episodes(count, 8, 151_936, 1), count))


def measure(folder: Path) -> dict[str, float]:
    started = time.perf_counter()
    with open_ledger(folder, write=False) as ledger:
        manifest = freeze_all(ledger, folder)
    frozen, packed = time.perf_counter(), 0
    steps = plan_steps(manifest, ReplaySettings(), 17, HARNESSES)
    for step in steps:
        records = manifest.records(step)
        for wave in QWEN3_8B.waves(records):
            packed += sum(len(lay_out({call: records[call] for call in calls}).tokens) for calls in wave)
    summary = manifest.summary()
    return {
        **{name: summary[name] for name in ("episodes", "calls", "distinct_tokens")},
        "steps": len(steps),
        "packed_tokens": packed,
        "freeze_s": round(frozen - started, 1),
        "pack_s": round(time.perf_counter() - frozen, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, action="append", help="times the paper's episodes")
    for scale in parser.parse_args().scale or [1]:
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            pool.submit(fill, Path(name), round(scale * PAPER_EPISODES)).result()
            print(json.dumps(pool.submit(measure, Path(name)).result()), flush=True)


if __name__ == "__main__":
    main()
