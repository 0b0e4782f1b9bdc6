from itertools import pairwise, product

import numpy as np
from helpers import random_episodes
from hypothesis import given
from hypothesis import strategies as st

from mhrl.training.packing import lay_out
from mhrl.training.schedule import Schedule

SEEDS = st.integers(0, 2**32)


def random_records(seed):
    calls = [call for *_, calls in random_episodes(np.random.default_rng(seed)) for call in calls]
    return {n: (np.concatenate([c.prompt, c.sampled]), len(c.prompt)) for n, c in enumerate(calls)}


def distinct(sequences):
    return len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})


@given(SEEDS)
def test_each_sampled_token_is_predicted_from_exactly_its_own_context(seed):
    records = random_records(seed)
    pack = lay_out(records)
    seen = np.zeros((len(pack.tokens),) * 2, int)
    for own in pack.branches:
        seen[own, own] += np.tri(own.stop - own.start, dtype=int)
    for queries, keys in pack.blocks:
        seen[queries, keys] += 1
    assert seen.max() == 1
    contexts = [
        (pack.tokens[seen[row] == 1].tolist(), pack.positions[seen[row] == 1].tolist()) for row in pack.rows
    ]
    sampled = [(ids, end) for ids, prompt in map(records.get, pack.calls) for end in range(prompt, len(ids))]
    assert contexts == [(ids[:end].tolist(), list(range(end))) for ids, end in sampled]
    assert pack.targets.tolist() == [ids[end] for ids, end in sampled]


@given(SEEDS, st.integers(0, 80), st.integers(1, 5))
def test_the_ranks_packs_hold_each_call_once_and_each_distinct_token_once(seed, budget, ranks):
    records, schedule = random_records(seed), Schedule(budget, ranks, crossover=10)
    shares = [schedule.packs(records, rank) for rank in range(ranks)]
    assert len(set(map(len, shares))) == 1
    packs = [pack for share in shares for pack in share if pack]
    assert sorted(call for pack in packs for call in pack.calls) == list(records)
    for pack in packs:
        inputs = [records[call][0][:-1].tolist() for call in pack.calls]
        assert len(pack.tokens) == distinct(inputs) <= max(budget, *map(len, inputs))
        assert budget or len(pack.branches) == 1


@given(SEEDS, st.integers(30, 50))
def test_no_other_cuts_of_the_lexical_order_repeat_fewer_tokens(seed, budget):
    records = dict(list(random_records(seed).items())[:8])
    inputs = sorted(ids[:-1].tolist() for ids, _ in records.values())
    budget, totals = max(budget // 2, *map(len, inputs)), []
    for chosen in product([False, True], repeat=len(inputs) - 1):
        cuts = [0, *(1 + np.flatnonzero(chosen)), len(inputs)]
        sizes = [distinct(inputs[start:end]) for start, end in pairwise(cuts)]
        totals += [sum(sizes)] * (max(sizes) <= budget)
    assert sum(len(pack.tokens) for pack in Schedule(budget).packs(records, 0)) == min(totals)


def test_ranks_are_balanced_by_work_and_not_by_tokens():
    """With attention, one call of 400 tokens is the work of eight of 100."""
    lengths = [401, *[101] * 8]
    records = {n: (np.full(length, n, np.int32), 1) for n, length in enumerate(lengths)}
    (wave,) = Schedule(10_000, ranks=2, crossover=100).waves(records)
    assert sorted(map(sorted, wave)) == [[0], [1, 2, 3, 4, 5, 6, 7, 8]]
