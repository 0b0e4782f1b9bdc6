"""The episode browser and the exports, on large runs.

    python benchmarks/export.py

One run has 100,000 short episodes and one of 200 calls that average 30,000 tokens, at four characters each.
The other is a corpus of the paper's size, and needs 3 GB of disk. Each job has a process of its own.
"""

import itertools
import json
import random
import re
import shutil
import sqlite3
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from manifest import PAPER_EPISODES, fill
from replay_corpus import freeze_all

from mhrl.episode import Call, Ending, Grade, Rollout, Verdict
from mhrl.report.browser.pages import Pages
from mhrl.report.export.formats import export_run
from mhrl.store.ledger import FILE_NAME, Label, Planned, open_ledger
from mhrl.store.run import save_advantages

RANDOM = random.Random(0)
WORDS = ["".join(RANDOM.choices(string.ascii_lowercase, k=7)) for _ in range(5_000)]


def text(tokens: int) -> str:
    return "\n".join(" ".join(RANDOM.choices(WORDS, k=10)) for _ in range(tokens // 20))


def conversation(calls: int, prompt: int, reply: int, answer: int) -> list[Call]:
    """At each step the harness also cuts the sixth answer from the end, as SWE-agent can."""
    made, history = [], [{"role": "user", "content": text(prompt)}]
    for _ in range(calls):
        made.append(Call(history, {"role": "assistant", "content": text(reply)}, None))
        history = [*history, made[-1].reply, {"role": "user", "content": text(answer)}]
        if len(history) > 11:
            history[-11] = {"role": "user", "content": "Old output omitted."}
    return made


def fill_evaluation(folder: Path) -> None:
    places = itertools.product(range(5), range(5), range(500), range(8))
    plan = [
        Planned("evaluate", f"arm{arm}", None, f"harness{harness}", f"task{task}", attempt, f"{number:032}")
        for number, (arm, harness, task, attempt) in enumerate(places)
    ]
    long, short = conversation(200, 6_000, 200, 700), conversation(3, 100, 40, 40)
    with open_ledger(folder, write=True) as ledger:
        ledger._database.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
        ledger.set_plan(plan)
        for each in plan:
            label = Label(each.episode, each.stage, each.arm, each.harness, "1", each.task, each.attempt)
            ledger.add_rollout(
                label, Rollout(Ending.FINISHED, b"+" * 2_000, long if each is plan[0] else short)
            )
            verdict = RANDOM.choice([Verdict.RESOLVED, Verdict.UNRESOLVED])
            ledger.set_grade(label.key, "", verdict, Grade(verdict))


def fill_corpus(folder: Path) -> None:
    fill(folder, PAPER_EPISODES)
    with open_ledger(folder, write=True) as ledger:
        manifest, arms = freeze_all(ledger, folder / "manifests"), ("within", "cross")
        for arm in arms:
            save_advantages(ledger, arm, manifest.episodes.with_columns(advantage=1.0))
        shared = {"seed": 17, "round": None, "manifest": manifest.key}
        ledger.set_fact(
            "run", {"training": [dict.fromkeys(["arm", "rule", "checkpoint"], a) | shared for a in arms]}
        )


def seconds(work: Callable[..., object], *arguments: object, times: int = 5) -> float:
    taken = []
    for _ in range(times):
        started = time.perf_counter()
        work(*arguments)
        taken.append(time.perf_counter() - started)
    return round(statistics.median(taken), 3)


def peak_gb() -> float:
    """`getrusage` would count the parent's peak too."""
    return round(int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9, 2)


def browse(folder: Path) -> dict[str, Any]:
    pages, cell = Pages(folder), {"arm": "arm0", "harness": "harness0"}
    return {
        "open_s": seconds(Pages, folder),
        "matrix_s": seconds(pages.matrix, {}),
        "cell_s": seconds(pages.episodes, cell),
        "search_s": seconds(pages.episodes, {"find": "task4", "verdict": "resolved", "page": "50"}),
        "long_episode_s": seconds(pages.episode, cell),
        "long_episode_mb": round(len(pages.episode(cell)) / 1e6, 2),
        "last_call_s": seconds(pages.call, cell | {"call": "200"}),
        "peak_gb": peak_gb(),
    }


def export(folder: Path, format: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        out = Path(name, {"tokens": "out.parquet", "outcomes": "out.csv"}.get(format, "out"))
        started = time.perf_counter()
        rows = export_run(folder, format, out)["rows"]
        taken = round(time.perf_counter() - started, 1)
        size = sum(path.stat().st_size for path in Path(name).rglob("*") if path.is_file())
    return {"format": format, "rows": rows, "seconds": taken, "mb": round(size / 1e6), "peak_gb": peak_gb()}


def longest_wait(folder: Path, pool: ProcessPoolExecutor) -> dict[str, float]:
    """Of a driver that writes ten times a second while the browser reads."""
    reading, waits = pool.submit(browse, folder), []
    with closing(sqlite3.connect(folder / FILE_NAME, timeout=60, autocommit=True)) as database:
        while not reading.done():
            waits.append(seconds(database.execute, "INSERT INTO failures VALUES ('', '')", times=1))
            time.sleep(0.1)
    return {"longest_write_s": max(waits)}


def main() -> None:
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:

        def show(work: Callable[..., object], *arguments: object) -> None:
            print(json.dumps(pool.submit(work, folder, *arguments).result()), flush=True)

        (folder := Path(name, "run")).mkdir()
        pool.submit(fill_evaluation, folder).result()
        show(browse)
        for format in ("outcomes", "predictions", "atif"):
            show(export, format)
        print(json.dumps(longest_wait(folder, pool)), flush=True)
        shutil.rmtree(folder)
        folder.mkdir()
        pool.submit(fill_corpus, folder).result()
        show(export, "tokens")


if __name__ == "__main__":
    main()
