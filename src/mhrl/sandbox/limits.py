"""What one sandbox may use, and the measures that hold it to that."""

import os
import time
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from mhrl.sandbox.processes import family, resident_bytes
from mhrl.settings import Settings

GIB = 1 << 30
SHARED_MEMORY_BYTES = GIB
_SECOND_LOOK_S = 0.1
_BYTES_PER_INODE = 16 << 10
"""The least that a file counts for, so that empty files cannot use up the host's inodes."""


class Limits(Settings):
    memory_gib: float = Field(8, gt=0)
    """Resident memory, summed over the sandbox's processes."""
    disk_gib: float = Field(4, gt=0)
    """What the sandbox writes, anywhere."""
    processes: int = Field(512, ge=16)
    """Processes alive at one time."""
    output_mib: float = Field(64, gt=0)
    """What the sandbox prints."""


def exceeded(limits: Limits, first_process: int, folder: Path, other_bytes: int) -> str | None:
    """The limit that a sandbox has passed. It has written what `folder` holds, plus `other_bytes`."""
    processes = list(family(first_process))
    if len(processes) > limits.processes:
        return f"more than {limits.processes} processes"
    if _holds_more(processes, limits.memory_gib * GIB):
        return f"more than {limits.memory_gib:g} GiB of memory"
    if disk_use(folder, room := limits.disk_gib * GIB - other_bytes) > room:
        return f"more than {limits.disk_gib:g} GiB of disk"
    return None


def _holds_more(processes: list[int], most: float) -> bool:
    """Until a new process starts its own program, it shows its parent's memory too. So we look twice."""
    sizes = list(map(resident_bytes, processes))
    if sum(sizes) <= most:
        return False
    time.sleep(_SECOND_LOOK_S)
    return sum(map(min, sizes, map(resident_bytes, processes), strict=True)) > most


def disk_use(folder: Path, enough: float = float("inf")) -> int:
    """Counting stops once it has passed `enough`."""
    used, pending = 0, [str(folder)]
    while pending and used <= enough:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    used += max(entry.stat(follow_symlinks=False).st_blocks * 512, _BYTES_PER_INODE)
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
    return used
