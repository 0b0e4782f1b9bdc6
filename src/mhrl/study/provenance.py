"""What a run notes about itself: the contrasts that it declared, its task sets and its software."""

import platform
from collections.abc import Sequence, Sized
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mhrl.store.ledger import Ledger
from mhrl.store.run import EVALUATE
from mhrl.tasks.load import TaskSet

MODEL_PACKAGES = ("torch", "transformers")


def declare_contrasts(folder: Path, ledger: Ledger, pairs: Sequence[tuple[str, str]]) -> None:
    """They can change until anything is trained or evaluated. From then on they stand."""
    if not ((folder / "checkpoints").exists() or ledger.has_stage(EVALUATE)):
        ledger.set_fact("contrasts", pairs)


def task_set(role: str, roster: Sized, sets: Sequence[TaskSet]) -> dict[str, Any]:
    """A row of Table 8."""
    source = ", ".join(each.source + (f" ({each.split})" if each.split else "") for each in sets)
    return {"role": role, "source": source, "tasks": len(roster), "episodes": None, "calls": None}


def note_version(ledger: Ledger, component: str, release: str) -> None:
    """A run that is resumed after an upgrade lists both versions."""
    versions = ledger.fact("versions") or {}
    if ledger.writable and release not in versions.setdefault(component, []):
        versions[component].append(release)
        ledger.set_fact("versions", versions)


def note_packages(ledger: Ledger, *packages: str) -> None:
    note_version(ledger, "Python", platform.python_version())
    for package in ("mhrl", *packages):
        note_version(ledger, package, version(package))
