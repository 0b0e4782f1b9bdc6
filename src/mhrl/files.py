"""Files and folders that appear whole or not at all, and where the cache is."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_dir() -> Path:
    """Where programs, environments and admissions are kept between runs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mhrl"
    return Path(os.environ.get("MHRL_CACHE") or default).absolute()


def write_atomically(path: Path, data: bytes) -> None:
    with staged_file(path) as partial:
        partial.write_bytes(data)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a name for a file that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def staged_folder(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` if the block succeeds. The caller is the only writer.

    `durable` flushes its files first, so that it is whole after a power cut too.
    """
    partial = partial_folder(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if durable:
            for file in partial.iterdir():
                _sync(file)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def partial_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
