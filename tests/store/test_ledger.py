import shutil
import sqlite3
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from helpers import manifest_of, random_episodes, tokens
from hypothesis import given
from hypothesis import strategies as st

from mhrl.episode import Call, Ending, Rollout
from mhrl.errors import HostError, InputError, IntegrityError
from mhrl.store import columns
from mhrl.store.ledger import FILE_NAME, Label, open_ledger
from mhrl.store.manifest import load_manifest

ids = st.lists(st.integers(0, 2), min_size=1, max_size=6)
EPISODES = [
    ("t", "a", 1, [tokens([1, 2], [3, 4], [-0.5, -0.25]), tokens([1, 2, 3, 4, 5], [6])]),
    ("t", "b", 0, [tokens([1, 9], [3])]),
    ("u", "a", 0, []),
]


def label(key):
    return Label(key, "collect", "policy", "react", "1", "task", 0)


@given(episodes=st.lists(st.lists(st.tuples(ids, ids, st.text()), max_size=4), max_size=5))
def test_calls_read_back_exactly_and_each_prefix_is_stored_once(tmp_path_factory, episodes):
    folder = tmp_path_factory.mktemp("run")
    with open_ledger(folder, write=True) as ledger:
        for number, calls in enumerate(episodes):
            made = [Call([{"content": "same"}], {"content": text}, tokens(p, s)) for p, s, text in calls]
            ledger.add_rollout(label(str(number)), Rollout(Ending.FINISHED, b"\xff", made))
    with open_ledger(folder, write=False) as ledger:
        for number, calls in enumerate(episodes):
            back = ledger.calls(str(number))
            assert [
                (c.tokens.prompt.tolist(), c.tokens.sampled.tolist(), c.reply["content"]) for c in back
            ] == calls
            assert ledger.patch(str(number)) == b"\xff"
    wholes = [prompt + sampled for calls in episodes for prompt, sampled, _ in calls]
    stored = sqlite3.connect(folder / FILE_NAME).execute("SELECT total(length(tokens)) / 4 FROM segments")
    assert stored.fetchone()[0] == len({tuple(w[: n + 1]) for w in wholes for n in range(len(w))})


def test_a_rollout_is_never_replaced(tmp_path):
    with pytest.raises(HostError, match="UNIQUE"), open_ledger(tmp_path, write=True) as ledger:
        for patch in (b"first", b"second"):
            ledger.add_rollout(label("e"), Rollout(Ending.FINISHED, patch))
    with open_ledger(tmp_path, write=False) as ledger:
        assert ledger.patch("e") == b"first"


def test_a_ledger_uses_no_wal_and_one_of_another_format_is_refused(tmp_path):
    with open_ledger(tmp_path, write=True):
        database = sqlite3.connect(tmp_path / FILE_NAME)
    assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)
    database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="has format 99"), open_ledger(tmp_path, write=True):
        pass


@pytest.mark.parametrize("block", [3, 1000])
def test_a_manifest_reads_back_whole_under_its_hash_in_blocks_of_any_size(tmp_path, monkeypatch, block):
    frozen = manifest_of(EPISODES)
    monkeypatch.setattr(columns, "_BLOCK", block)
    assert manifest_of(EPISODES).key == frozen.key
    manifest = load_manifest(shutil.copytree(frozen.folder, tmp_path / "[moved]*" / frozen.key))
    calls = [(sequence.tolist(), prompt) for sequence, prompt in map(manifest.tokens, range(3))]
    assert calls == [([1, 2, 3, 4], 2), ([1, 2, 3, 4, 5, 6], 5), ([1, 9, 3], 2)]
    assert manifest.recorded([2, 0]).tolist() == [-1, -0.5, -0.25]
    summary = manifest.summary()
    assert (summary["tokens"], summary["distinct_tokens"], summary["episodes_without_calls"]) == (13, 8, 1)


def test_the_hash_follows_every_part_of_the_content():
    first, *rest = EPISODES
    variants = [
        manifest_of(EPISODES),
        manifest_of(EPISODES, collector="another"),
        manifest_of(EPISODES, temperature=0.5),
        manifest_of([("t", "a", 0, first[3]), *rest]),
        manifest_of([("t", "a", 1, [tokens([1, 2], [3, 4], [-0.5, -0.3]), first[3][1]]), *rest]),
        manifest_of([("t", "a", 1, [first[3][0], tokens([1, 2, 3, 4, 5], [7])]), *rest]),
    ]
    assert len({manifest.key for manifest in variants}) == len(variants)
    assert manifest_of(EPISODES).key == variants[0].key


def test_the_hash_is_that_of_format_1():
    calls = [tokens([1, 2], [3, 4], [-0.5, -0.25]), tokens([1, 2, 3, 4, 5], [6])]
    forced = replace(tokens([1, 9], [3]), logprobs=None)
    assert (
        manifest_of([("t", "a", 1, calls), ("t", "b", 0, [forced])]).key == "d3d962437b684dd76492101d4201f539"
    )


@given(st.integers(0, 2**32))
def test_a_manifest_counts_the_distinct_tokens_of_any_calls(seed):
    random = np.random.default_rng(seed)
    manifest = manifest_of(random_episodes(random))
    calls = random.permutation(len(manifest.calls))[: random.integers(1, 9)].tolist()
    sequences = [manifest.tokens(call)[0].tolist() for call in calls]
    assert manifest.distinct_tokens(calls) == len(
        {tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))}
    )


def test_a_manifest_that_was_edited_is_refused():
    frozen = manifest_of(EPISODES)
    file = frozen.folder / "logprobs.parquet"
    file.unlink()
    pl.DataFrame({"logprob": np.zeros(4, np.float32)}).write_parquet(file)
    with pytest.raises(IntegrityError, match="has changed since it was frozen"):
        load_manifest(frozen.folder)


def test_side_calls_and_undelivered_replies_are_not_frozen():
    calls = [Call([], {}, tokens([1], [2]), side=True), Call([], {}, tokens([1], [3]), delivered=False)]
    manifest = manifest_of([("t", "a", 1, [*calls, tokens([1], [4])])])
    assert [manifest.tokens(call)[0].tolist() for call in range(len(manifest.calls))] == [[1, 4]]
