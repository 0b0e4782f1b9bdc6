"""The manifest: a frozen corpus that every arm replays. Its folder is named by the hash of its content.

The hash covers values, not Parquet's bytes, so it is the same under any version of the library. Token ids
and log-probabilities stay on disk, and are read as they are needed.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mhrl import tree
from mhrl.errors import InputError, IntegrityError
from mhrl.files import staged_folder
from mhrl.store.columns import Column, Spool
from mhrl.store.ledger import Ledger

FORMAT = 1
_EPISODE_COLUMNS = [
    *("task", "harness", "attempt", "episode", "verdict", "reward", "ending"),
    *("calls", "prompt_tokens", "sampled_tokens", "kept"),
]
_CALL_COLUMNS = dict.fromkeys(["row", "segment", "prompt_length", "length"], pl.Int64)
_SEGMENT_COLUMNS = dict.fromkeys(["parent", "start", "size"], pl.Int64)
_TABLES = ("episodes", "calls", "segments")


@dataclass(frozen=True, eq=False)
class Manifest:
    folder: Path
    collector: str
    """The key of the weights that sampled it."""
    temperature: float
    episodes: pl.DataFrame
    """Every graded episode. Only those marked `kept` have their calls here."""
    calls: pl.DataFrame
    """`row` is the call's row in `episodes`. `segment` and `length` name its tokens in the prefix tree."""
    segments: pl.DataFrame
    ids: Column
    logprobs: Column
    """Of every sampled token, call after call. NaN where the token was forced."""

    def __reduce__(self) -> tuple[object, ...]:
        """Another process opens the folder for itself."""
        return load_manifest, (self.folder,)

    @property
    def key(self) -> str:
        return self.folder.name

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Where each call's sampled tokens start in `logprobs`, and where the last call's end."""
        return np.append(0, (self.calls["length"] - self.calls["prompt_length"]).to_numpy().cumsum())

    @cached_property
    def _links(self) -> NDArray[np.int64]:
        """Each segment's parent and start, and where its tokens begin and end in `ids`."""
        end = pl.col("size").cum_sum()
        return self.segments.select("parent", "start", begin=end - pl.col("size"), end=end).to_numpy()

    def get(self, segment: int) -> tree.Segment:
        parent, start, begin, end = self._links[segment].tolist()
        return tree.Segment(parent, start, self.ids.read(begin, end))

    def tokens(self, call: int) -> tuple[tree.Ids, int]:
        """A call's prompt and reply as one sequence, and the length of the prompt."""
        _, segment, prompt_length, length = self.calls.row(call)
        return tree.read(self, segment, length), prompt_length

    def records(self, calls: list[int]) -> dict[int, tuple[tree.Ids, int]]:
        return {call: self.tokens(call) for call in calls}

    def sampled(self, calls: list[int]) -> NDArray[np.int64]:
        """Where the sampled tokens of `calls` lie in `logprobs`."""
        return np.concatenate([np.arange(*self.offsets[call : call + 2]) for call in calls])

    def recorded(self, calls: list[int]) -> NDArray[np.float32]:
        return np.concatenate([self.logprobs.read(*self.offsets[call : call + 2].tolist()) for call in calls])

    def distinct_tokens(self, calls: list[int]) -> int:
        used: dict[int, int] = {}
        for segment, length in self.calls[calls].select("segment", "length").rows():
            while segment != tree.ROOT:
                parent, start = self._links[segment, :2].tolist()
                seen = used.get(segment, 0)
                used[segment] = max(seen, length - start)
                segment, length = tree.ROOT if seen else parent, start
        return sum(used.values())

    def groups(self, *columns: str) -> pl.DataFrame:
        """A row for each value of some columns of `episodes`, with the list of its calls as `call`."""
        owners = self.episodes.select(columns)[self.calls["row"]]
        return owners.with_row_index("call").group_by(columns, maintain_order=True).agg("call")

    def summary(self) -> dict[str, Any]:
        kept = self.episodes.filter("kept")
        solved = self.episodes.group_by("harness").agg(100 * pl.col("reward").mean()).sort("harness")
        return {
            "key": self.key,
            "collector": self.collector,
            "episodes": len(self.episodes),
            "tasks": self.episodes["task"].n_unique(),
            "kept_episodes": len(kept),
            "kept_tasks": kept["task"].n_unique(),
            "calls": len(self.calls),
            "untrained_calls": int(kept["calls"].sum()) - len(self.calls),
            "longest_call_tokens": self.calls["length"].max(),
            "episodes_without_calls": len(kept) - self.calls["row"].n_unique(),
            "tokens": self.calls["length"].sum(),
            "distinct_tokens": self.segments["size"].sum(),
            "solve_pct": dict(solved.rows()),
        }


class _SpooledTree:
    """The prefix tree of a manifest that is being frozen."""

    def __init__(self, ids: Spool) -> None:
        self._ids = ids
        self.links: list[tuple[int, int, int]] = []
        self._begins: list[int] = []
        self._children: dict[tuple[int, int, int], int] = {}

    def get(self, segment: int) -> tree.Segment:
        (parent, start, size), begin = self.links[segment], self._begins[segment]
        return tree.Segment(parent, start, self._ids.read(begin, begin + size))

    def child(self, parent: int, start: int, first_token: int) -> int | None:
        return self._children.get((parent, start, first_token))

    def add(self, segment: tree.Segment) -> int:
        self._children[segment.parent, segment.start, int(segment.tokens[0])] = len(self.links)
        self.links.append((segment.parent, segment.start, len(segment.tokens)))
        self._begins.append(self._ids.length)
        self._ids.append(segment.tokens)
        return len(self.links) - 1


def freeze(
    ledger: Ledger, graded: pl.DataFrame, collector: str, temperature: float, parent: Path
) -> Manifest:
    """`graded` holds rows of the ledger's outcomes and a `kept` column. Their order makes no difference."""
    episodes = graded.select(_EPISODE_COLUMNS).sort("task", "harness", "attempt")
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=parent) as first, tempfile.TemporaryFile(dir=parent) as second:
        ids, logprobs = Spool(first, "<i4"), Spool(second, "<f4")
        prefixes, calls, last = _SpooledTree(ids), [], None
        for row, (episode, kept) in enumerate(episodes.select("episode", "kept").rows()):
            for tokens in ledger.trainable_tokens(episode) if kept else ():
                whole = np.concatenate([tokens.prompt, tokens.sampled])
                last = whole, tree.insert(prefixes, whole, last)
                calls.append((row, last[1], len(tokens.prompt), len(whole)))
                forced = np.full(len(tokens.sampled), np.nan)
                logprobs.append(forced if tokens.logprobs is None else tokens.logprobs)
        tables = (
            episodes,
            pl.DataFrame(calls, _CALL_COLUMNS, orient="row"),
            pl.DataFrame(prefixes.links, _SEGMENT_COLUMNS, orient="row"),
        )
        head = {"format": FORMAT, "collector": collector, "temperature": temperature}
        if not (out := parent / _key(head, tables, ids, logprobs)).exists():
            with staged_folder(out) as folder:
                (folder / "manifest.json").write_text(json.dumps(head, indent=2))
                for name, table in zip(_TABLES, tables, strict=True):
                    table.write_parquet(folder / f"{name}.parquet")
                ids.write_parquet(folder / "tokens.parquet", "id")
                logprobs.write_parquet(folder / "logprobs.parquet", "logprob")
                for file in folder.iterdir():
                    file.chmod(0o444)
    return load_manifest(out)


def load_manifest(folder: Path) -> Manifest:
    try:
        head = json.loads((folder / "manifest.json").read_text())
        if head["format"] != FORMAT:
            raise InputError(f"{folder} has format {head['format']}, and this mhrl reads format {FORMAT}.")
        episodes, calls, segments = (pl.read_parquet(folder / f"{n}.parquet", glob=False) for n in _TABLES)
        ids, logprobs = Column(folder / "tokens.parquet"), Column(folder / "logprobs.parquet")
        key = _key(head, (episodes, calls, segments), ids, logprobs)
    except (OSError, ValueError, LookupError, pl.exceptions.PolarsError) as error:
        raise IntegrityError(f"The manifest {folder} cannot be read: {error}") from error
    if key != folder.name:
        raise IntegrityError(
            f"The manifest {folder} has changed since it was frozen. Restore it from a copy."
        )
    return Manifest(
        folder.absolute(), head["collector"], head["temperature"], episodes, calls, segments, ids, logprobs
    )


def _key(head: dict[str, Any], tables: Iterable[pl.DataFrame], *columns: Column | Spool) -> str:
    values = [head["format"], head["collector"], head["temperature"], *(table.rows() for table in tables)]
    digest = hashlib.sha256(json.dumps(values).encode())
    for column in columns:
        for block in column.blocks():
            digest.update(block)
    return digest.hexdigest()[:32]
