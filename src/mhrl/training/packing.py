"""Lays calls out as a tree, so that each distinct token runs through the model once.

Take three calls, with the sampled tokens after the bar: [1 2 | 3 4 5], [1 2 | 3 6 7] and [1 2 3 4 5 8 | 9].
A call's last token predicts nothing, so it is not laid out. The pack is

    tokens     1 2 3 4 5 8 | 6        two branches, the longest call first
    positions  0 1 2 3 4 5 | 3

Each branch attends to itself causally, and one block lets [6] see all of [1 2 3]. Whatever grows from one
point of a branch lies together, so one block serves all of it, and no block needs a mask.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mhrl import tree

Record = tuple[tree.Ids, int]
"""A call's prompt and reply as one sequence, and the length of its prompt."""


class Block(NamedTuple):
    """Each of the queries sees all of the keys."""

    queries: slice
    keys: slice


@dataclass(frozen=True)
class Pack:
    tokens: tree.Ids
    positions: NDArray[np.int64]
    branches: list[slice]
    blocks: list[Block]
    calls: list[int]
    counts: list[int]
    """How many tokens each of `calls` sampled."""
    rows: NDArray[np.int64]
    """For each sampled token, call after call, the index in `tokens` of the token that predicts it."""
    targets: tree.Ids


def lay_out(records: Mapping[int, Record]) -> Pack:
    # Longest first, so that an episode's history is one branch, and few blocks cover each token.
    calls, prefixes = sorted(records, key=lambda call: -len(records[call][0])), tree.PrefixTree()
    ends = [tree.insert(prefixes, records[call][0][:-1]) for call in calls]
    places, blocks = _place(prefixes.segments)
    tokens, positions = np.empty(prefixes.size, np.int32), np.empty(prefixes.size, np.int64)
    for segment, place in zip(prefixes.segments, places, strict=True):
        tokens[place], positions[place] = segment.tokens, segment.start + np.arange(len(segment.tokens))
    rows, targets = [], []
    for call, end in zip(calls, ends, strict=True):
        whole, prompt_length = records[call]
        targets.append(whole[prompt_length:])
        for index, used in tree.path(prefixes, end, len(whole) - 1):
            unscored = max(0, prompt_length - 1 - prefixes.get(index).start)
            rows.append(places[index].start + np.arange(unscored, len(used)))
    counts = [len(sampled) for sampled in targets]
    return Pack(
        tokens, positions, places, blocks, calls, counts, np.concatenate(rows), np.concatenate(targets)
    )


def _place(segments: list[tree.Segment]) -> tuple[list[slice], list[Block]]:
    """Each segment is followed by its descendants, in the order of the points that they grow from."""
    children, sizes = defaultdict(list), [len(segment.tokens) for segment in segments]
    for index, segment in reversed(list(enumerate(segments))):  # A child comes after its parent.
        children[segment.parent].append(index)
        if segment.parent != tree.ROOT:
            sizes[segment.parent] += sizes[index]
    places, blocks = {tree.ROOT: slice(0, 0)}, []
    for parent in range(tree.ROOT, len(segments)):
        first, cursor = places[parent].start, places[parent].stop
        forks = sorted((segments[child].start, child) for child in children[parent])
        for point, siblings in groupby(forks, key=lambda fork: fork[0]):
            begin = cursor
            for _, child in siblings:
                places[child] = slice(cursor, cursor + len(segments[child].tokens))
                cursor += sizes[child]
            if parent != tree.ROOT:
                blocks.append(
                    Block(slice(begin, cursor), slice(first, first + point - segments[parent].start))
                )
    return [places[index] for index in range(len(segments))], blocks
