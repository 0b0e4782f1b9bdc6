"""Cuts a step's calls into packs, and deals the packs to the ranks.

In lexical order, neighbouring calls share the most, and a cut repeats only the prefix that its two sides
share. Sharded ranks run each layer together, so a wave of packs, one per rank, lasts as long as its heaviest.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import batched, pairwise

import numpy as np
from numpy.typing import NDArray

from mhrl import tree
from mhrl.training.packing import Pack, Record, lay_out

Wave = tuple[list[int], ...]
"""The calls of each rank's pack. The last wave can be short of packs."""
_TRIED_LIMITS = 32


@dataclass(frozen=True)
class Schedule:
    tokens: int
    """The most in a pack. A longer call is never cut: it gets a pack with the calls that it extends."""
    ranks: int = 1
    crossover: float = np.inf
    """The position at which a token's attention costs as much as the rest of its work."""
    alone: bool = False
    """Give every call a pack of its own."""

    def packs(self, records: Mapping[int, Record], rank: int) -> list[Pack | None]:
        """One rank's pack in each wave."""
        mine = [wave[rank] if rank < len(wave) else None for wave in self.waves(records)]
        return [lay_out({call: records[call] for call in calls}) if calls else None for calls in mine]

    def waves(self, records: Mapping[int, Record]) -> list[Wave]:
        # In reverse, a call comes after those that extend it.
        order = sorted(records, key=lambda call: records[call][0][:-1].tobytes(), reverse=True)
        inputs = [records[call][0][:-1] for call in order]
        lengths = np.array([len(tokens) for tokens in inputs])
        shared = np.array([0, *(tree.shared_length(*pair) for pair in pairwise(inputs))])
        if self.alone:
            shared[:] = 0
        whole, known = (sizes + sizes**2 / (2 * self.crossover) for sizes in (lengths, shared))
        before, reach = np.append(0, (whole - known).cumsum()), _reach(lengths, shared, self.tokens)

        def cut(limit: float) -> list[tuple[float, int, int]]:
            """Each pack's work, start and end, heaviest first."""
            cuts = _cheapest_cuts(np.minimum(reach, _reach(whole, known, limit)), shared)
            return sorted(((known[a] + before[b] - before[a], a, b) for a, b in pairwise(cuts)), reverse=True)

        packs = cut(np.inf)
        if self.ranks > 1:
            heaviest = packs[0][0]
            limits = np.geomspace(heaviest, min(heaviest / 2, before[-1] / self.ranks), _TRIED_LIMITS)
            packs = min(packs, *map(cut, limits), key=lambda some: sum(w for w, *_ in some[:: self.ranks]))
        return list(batched((order[a:b] for _, a, b in packs), self.ranks, strict=False))


def _reach(whole: NDArray[np.number], known: NDArray[np.number], limit: float) -> NDArray[np.intp]:
    """For a pack that starts at each call, the furthest end that keeps its cost within `limit`."""
    after = (whole - known).cumsum()
    return np.asarray(np.searchsorted(after, after + np.maximum(0, limit - whole), "right"))


def _cheapest_cuts(reach: NDArray[np.intp], shared: NDArray[np.integer]) -> list[int]:
    """Where each pack starts, and the last ends, so that the fewest tokens are repeated."""
    count = len(reach)
    cost, ends = np.zeros(count + 1), [0] * count
    for start, last in reversed(list(enumerate(reach.tolist()))):
        ends[start] = last - int(cost[last:start:-1].argmin())
        cost[start] = shared[start] + 1 / count + cost[ends[start]]  # The fraction prefers fewer packs.
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(ends[cuts[-1]])
    return cuts
