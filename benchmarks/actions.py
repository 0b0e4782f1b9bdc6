"""The action labeller's error rate and speed on public trajectories.

    MHRL_TEST_DATA=FOLDER python benchmarks/actions.py

`actions_labels.csv` is model-labelled: the model that wrote the rules labelled `draw`'s turns before it saw
the labeller's output. The OpenHands categories are those of the authors of arXiv 2506.18824.
"""

import csv
import os
import random
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from actions_sources import Trajectory, trajectories

from mhrl.episode import Call
from mhrl.harnesses.actions import label_calls

DEVELOPED_ON = ("pydicom", "django-12209", "sphinx-9367", "django-12050", "jsonl:1", "jsonl:2")
"""With every third OpenHands trajectory."""
COMPATIBLE = {
    "Search": {"search"},
    "Explore": {"search", "inspect"},
    "Locate": {"search", "inspect"},
    "Reproduce": {"write", "edit", "run", "test"},
    "Generate Fix": {"edit", "write"},
    "Refactor": {"edit", "write"},
    "Run tests": {"test", "run"},
    "Explain": {"plan", "submit", "other"},
}
"""The authors' categories name a turn's purpose, and ours its means."""


def held_out(every: list[Trajectory]) -> list[Trajectory]:
    seen = (*DEVELOPED_ON, *[one.name for one in every if one.harness.name == "openhands"][::3])
    return [one for one in every if not any(name in one.name for name in seen)]


def draw(unseen: list[Trajectory]) -> list[tuple[str, int]]:
    """At most 80 turns per harness, or three in four would be OpenHands'. Turns count from 1."""
    pools, generator = defaultdict(list), random.Random(0)
    for one in unseen:
        pools[one.harness.name] += [(one.name, turn + 1) for turn in range(len(one.replies))]
    return [turn for pool in pools.values() for turn in sorted(generator.sample(pool, min(80, len(pool))))]


def label(one: Trajectory) -> list[str]:
    return (label_calls(one.harness, [Call([], reply, None) for reply in one.replies]) or "").split()


def expected() -> dict[tuple[str, int], str]:
    rows = csv.DictReader(Path(__file__).with_name("actions_labels.csv").read_text().splitlines())
    return {(row["trajectory"], int(row["turn"])): row["label"] for row in rows}


def disagreements(unseen: list[Trajectory]) -> list[tuple[str, int, str, str]]:
    """Each as trajectory, turn, the sample's label and the labeller's. All of a turn's labels must match."""
    ours = {(one.name, turn): word for one in unseen for turn, word in enumerate(label(one), 1)}
    return [(*turn, word, ours[turn]) for turn, word in expected().items() if word != ours[turn]]


def against_authors(folder: Path, unseen: list[Trajectory]) -> Counter[tuple[str, str]]:
    """Turns by the authors' category and our primary label."""
    pairs: Counter[tuple[str, str]] = Counter()
    for one in unseen:
        if one.harness.name == "openhands":
            rows = csv.DictReader((folder / one.name).with_suffix(".csv").read_text().splitlines())
            words = label(one)
            pairs.update((row["category"], words[int(row["iteration"])].partition("+")[0]) for row in rows)
    return pairs


def turns_per_second(some: list[Trajectory]) -> float:
    start = time.process_time()
    turns = sum(len(label(one)) for _ in range(20) for one in some)
    return turns / (time.process_time() - start)


def main() -> None:
    data = os.environ.get("MHRL_TEST_DATA") or sys.exit("Set MHRL_TEST_DATA to the folder of public data.")
    folder = Path(data, "trajectories")
    every = list(trajectories(folder))
    unseen = held_out(every)
    wrong = disagreements(unseen)
    print(f"Model-labelled sample: {len(wrong)} of {len(expected())} turns differ", *wrong, sep="\n  ")
    pairs = against_authors(folder, unseen)
    odd = Counter(
        {(theirs, ours): n for (theirs, ours), n in pairs.items() if ours not in COMPATIBLE[theirs]}
    )
    print(f"Authors' categories: {odd.total()} of {pairs.total()} conflict", *odd.most_common(), sep="\n  ")
    print(f"All trajectories: {turns_per_second(every):,.0f} turns per CPU second")
    shell_only = [one for one in every if one.harness.name == "mini-swe-agent"]
    print(f"Shell commands only: {turns_per_second(shell_only):,.0f} turns per CPU second")


if __name__ == "__main__":
    main()
