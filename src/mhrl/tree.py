"""Prefix trees of token ids. Each distinct prefix is held once, and a segment never changes once added.

A segment is a run of tokens that continues the first `start` tokens of its parent's path. Inserting
[1 2 3 4], [1 2 5] and [1 2 3 4 6] gives

    0: parent ROOT, start 0, tokens [1 2 3 4]
    1: parent 0,    start 2, tokens [5]
    2: parent 0,    start 4, tokens [6]

A sequence is then named by its last segment and its length: (0, 4), (1, 3) and (2, 5).
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
ROOT = -1


class Segment(NamedTuple):
    parent: int
    start: int
    tokens: Ids


class Readable(Protocol):
    """Where a tree's segments are kept: in memory, in the ledger or in a manifest."""

    def get(self, segment: int) -> Segment: ...


class Segments(Readable, Protocol):
    def child(self, parent: int, start: int, first_token: int) -> int | None: ...

    def add(self, segment: Segment) -> int: ...


class PrefixTree:
    """Segments in memory, numbered in the order they were added."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.size = 0
        self._children: dict[tuple[int, int, int], int] = {}

    def get(self, segment: int) -> Segment:
        return self.segments[segment]

    def child(self, parent: int, start: int, first_token: int) -> int | None:
        return self._children.get((parent, start, first_token))

    def add(self, segment: Segment) -> int:
        self._children[segment.parent, segment.start, int(segment.tokens[0])] = len(self.segments)
        self.segments.append(segment)
        self.size += len(segment.tokens)
        return len(self.segments) - 1


def shared_length(a: NDArray[np.integer], b: NDArray[np.integer]) -> int:
    """The length of the longest common prefix."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    first = int(differs.argmax()) if length else 0
    return first if length and differs[first] else length


def insert(tree: Segments, tokens: Ids, after: tuple[Ids, int] | None = None) -> int:
    """Add what is new in `tokens`, and return the segment that holds its last token.

    `after` is a sequence that is in the tree, with its last segment. The search starts where the two part.
    """
    segment, depth = ROOT, 0
    if after:
        shared, segment = shared_length(after[0], tokens), after[1]
        while (found := tree.get(segment)).start >= max(shared, 1):
            segment = found.parent
        segment, depth = found.parent, found.start
    while depth < len(tokens):
        child = tree.child(segment, depth, int(tokens[depth]))
        if child is None:
            return tree.add(Segment(segment, depth, tokens[depth:].copy()))
        segment = child
        depth += shared_length(tree.get(child).tokens, tokens[depth:])
    return segment


def path(tree: Readable, segment: int, length: int) -> list[tuple[int, Ids]]:
    """The segments that spell a sequence, root first, each with those of its tokens that are used."""
    steps = []
    while segment != ROOT:
        parent, start, tokens = tree.get(segment)
        steps.append((segment, tokens[: length - start]))
        segment, length = parent, start
    return steps[::-1]


def read(tree: Readable, segment: int, length: int) -> Ids:
    return np.concatenate([tokens for _, tokens in path(tree, segment, length)])
