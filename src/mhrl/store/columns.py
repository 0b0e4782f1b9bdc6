"""Columns that are too long to hold as Python objects: filled from rows, appended to, or read back."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
from numpy.typing import DTypeLike, NDArray

_BLOCK = 1 << 19
"""Values per Parquet row group, which is the least that can be read."""


def from_rows(rows: Iterable[Sequence[object]], schema: Mapping[str, type[pl.DataType]]) -> pl.DataFrame:
    """A batch at a time, since Python's rows take many times the memory of the table."""
    parts = [
        pl.DataFrame(dict(zip(schema, zip(*batch, strict=True), strict=True)), schema, strict=False)
        for batch in itertools.batched(rows, 5_000, strict=False)
    ]
    return pl.concat([pl.DataFrame(schema=schema), *parts], rechunk=True)


class Column:
    """The only column of a Parquet file. The last few blocks that were read stay in memory."""

    def __init__(self, path: Path) -> None:
        self._scan = pl.scan_parquet(path, glob=False)
        self._length: int = self._scan.select(pl.len()).collect().item()
        self._block = lru_cache(32)(self._decode)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        parts = [
            self._block(first)[max(0, start - first) : stop - first]
            for first in range(start - start % _BLOCK, stop, _BLOCK)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def blocks(self) -> Iterator[NDArray[Any]]:
        return map(self._decode, range(0, self._length, _BLOCK))

    def _decode(self, first: int) -> NDArray[Any]:
        return self._scan.slice(first, _BLOCK).collect().to_series().to_numpy()


class Spool:
    """A column that is being written, in a scratch file."""

    def __init__(self, file: IO[bytes], dtype: DTypeLike) -> None:
        self._file, self._dtype, self.length = file, np.dtype(dtype), 0

    def append(self, values: NDArray[Any]) -> None:
        self._file.write(values.astype(self._dtype).tobytes())
        self.length += len(values)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        self._file.flush()
        size = self._dtype.itemsize
        return np.frombuffer(os.pread(self._file.fileno(), size * (stop - start), size * start), self._dtype)

    def blocks(self) -> Iterator[NDArray[Any]]:
        return (self.read(first, first + _BLOCK) for first in range(0, self.length, _BLOCK))

    def write_parquet(self, path: Path, name: str) -> None:
        empty = pl.DataFrame({name: np.empty(0, self._dtype)})
        source = pl.io.plugins.register_io_source(
            lambda *hints: (pl.DataFrame({name: block}) for block in self.blocks()), schema=empty.schema
        )
        source.sink_parquet(path, row_group_size=_BLOCK)
