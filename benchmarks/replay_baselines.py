"""The two usual layouts of a step. Rows lie end to end with no padding, each under plain causal attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mhrl import tree
from mhrl.training.packing import Pack, Record


@dataclass(frozen=True)
class Rows:
    """Stands in for the trainer's `Schedule`."""

    tokens: int
    merge: bool

    def packs(self, records: Mapping[int, Record], rank: int) -> list[Pack]:
        groups: list[list[list[int]]] = []
        room = 0
        for row in rows_of(records, self.merge):
            size = len(records[row[-1]][0]) - 1
            if size > room:
                groups.append([])
                room = self.tokens
            groups[-1].append(row)
            room -= size
        return [_end_to_end(group, records) for group in groups]


def rows_of(records: Mapping[int, Record], merge: bool) -> list[list[int]]:
    """With `merge`, a call joins the row of the call before it if its prompt starts with all of that one."""
    rows: list[list[int]] = []
    previous = None
    for call, (tokens, prompt_length) in records.items():
        if previous is None or tree.shared_length(previous, tokens[:prompt_length]) < len(previous):
            rows.append([])
        rows[-1].append(call)
        previous = tokens if merge else None
    return rows


def _end_to_end(rows: list[list[int]], records: Mapping[int, Record]) -> Pack:
    inputs = [records[row[-1]][0][:-1] for row in rows]
    edges = np.cumsum([0, *map(len, inputs)]).tolist()
    placed = [(start, *records[call]) for start, row in zip(edges, rows, strict=False) for call in row]
    return Pack(
        tokens=np.concatenate(inputs),
        positions=np.concatenate([np.arange(len(tokens)) for tokens in inputs]),
        branches=[slice(*span) for span in pairwise(edges)],
        blocks=[],
        calls=[call for row in rows for call in row],
        counts=[len(tokens) - prompt for _, tokens, prompt in placed],
        rows=np.concatenate([start - 1 + np.arange(prompt, len(tokens)) for start, tokens, prompt in placed]),
        targets=np.concatenate([tokens[prompt:] for _, tokens, prompt in placed]),
    )
