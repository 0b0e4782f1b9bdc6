"""The ledger: every episode of a run, in one SQLite file that only the driver writes.

It uses a rollback journal, because WAL is unsafe on NFS and Lustre. Token ids are kept as one prefix tree,
so a prompt that many calls share is stored once.
"""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from compression import zstd
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from mhrl import tree
from mhrl.episode import Call, Grade, Rollout, Tokens, Usage, Verdict
from mhrl.errors import HostError, InputError
from mhrl.store.columns import from_rows

FORMAT = 1
FILE_NAME = "ledger.sqlite"

_SCHEMA = f"""
BEGIN;
CREATE TABLE segments (
    id INTEGER PRIMARY KEY, parent INTEGER, start INTEGER, first_token INTEGER, tokens BLOB);
CREATE UNIQUE INDEX children ON segments (parent, start, first_token);
CREATE TABLE episodes (
    key TEXT PRIMARY KEY, stage TEXT, policy TEXT, harness TEXT, harness_version TEXT, task TEXT,
    attempt INTEGER, ending TEXT, seconds REAL, calls INTEGER, prompt_tokens INTEGER, sampled_tokens INTEGER,
    cached_tokens INTEGER, has_patch INTEGER, grading TEXT, grade TEXT, verdict TEXT, reason TEXT);
CREATE TABLE texts (episode TEXT PRIMARY KEY, patch BLOB, transcript BLOB, log TEXT);
CREATE TABLE calls (
    episode TEXT, number INTEGER, segment INTEGER, prompt_length INTEGER, length INTEGER, logprobs BLOB,
    cached INTEGER, side INTEGER, delivered INTEGER, constrained INTEGER, PRIMARY KEY (episode, number));
CREATE TABLE grades (key TEXT PRIMARY KEY, verdict TEXT, reason TEXT, log TEXT, failing_tests TEXT);
CREATE TABLE failures (episode TEXT, reason TEXT);
CREATE TABLE plan (
    stage TEXT, arm TEXT, seed INTEGER, harness TEXT, task TEXT, attempt INTEGER, episode TEXT);
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_PLANNED = {
    "stage": pl.String,
    "arm": pl.String,
    "seed": pl.Int64,
    "harness": pl.String,
    "task": pl.String,
    "attempt": pl.Int64,
    "episode": pl.String,
}
_RECORDED = {
    "verdict": pl.String,
    "reason": pl.String,
    "ending": pl.String,
    "has_patch": pl.Boolean,
    "calls": pl.Int64,
    "prompt_tokens": pl.Int64,
    "sampled_tokens": pl.Int64,
    "cached_tokens": pl.Int64,
    "seconds": pl.Float64,
}


class Planned(NamedTuple):
    """An episode that the study asks for. Its key is None while its policy is still to be trained."""

    stage: str
    arm: str
    seed: int | None
    harness: str
    task: str
    attempt: int
    episode: str | None


@dataclass(frozen=True)
class Label:
    """What an episode is, kept beside its key so that it can be read without the study."""

    key: str
    stage: str
    policy: str
    harness: str
    harness_version: str
    task: str
    attempt: int


class Notes(NamedTuple):
    """What the ledger holds of a rollout besides its outcome, its patch and its calls."""

    policy: str
    harness_version: str
    log: str
    grade: Grade | None


class _StoredSegments:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def get(self, segment: int) -> tree.Segment:
        query = "SELECT parent, start, tokens FROM segments WHERE id = ?"
        parent, start, tokens = self._database.execute(query, [segment]).fetchone()
        return tree.Segment(parent, start, np.frombuffer(tokens, "<i4"))

    def child(self, parent: int, start: int, first_token: int) -> int | None:
        query = "SELECT id FROM segments WHERE parent = ? AND start = ? AND first_token = ?"
        row = self._database.execute(query, [parent, start, first_token]).fetchone()
        return row[0] if row else None

    def add(self, segment: tree.Segment) -> int:
        values = segment.parent, segment.start, int(segment.tokens[0]), segment.tokens.astype("<i4").tobytes()
        query = "INSERT INTO segments VALUES (NULL, ?, ?, ?, ?)"
        return self._database.execute(query, values).lastrowid or 0


class Ledger:
    def __init__(self, database: sqlite3.Connection, writable: bool) -> None:
        self._database, self._segments, self.writable = database, _StoredSegments(database), writable
        self._writing = threading.Lock()
        """Threads share the connection, and so would commit halves of each other's transactions."""

    def add_rollout(self, label: Label, rollout: Rollout) -> None:
        """An episode gets one rollout, for good: it is stored before it is graded, and never replaced."""
        counts = (
            len(rollout.calls),
            *map(sum, zip(Usage(), *(call.usage for call in rollout.calls), strict=True)),
        )
        texts = label.key, rollout.patch, _pack_transcript(rollout.calls), rollout.log
        with self._writing, self._database:
            self._database.execute("INSERT INTO texts VALUES (?, ?, ?, ?)", texts)
            self._database.execute(
                f"REPLACE INTO episodes VALUES ({'?, ' * 14} NULL, NULL, NULL, NULL)",
                [*astuple(label), rollout.ending, rollout.seconds, *counts, bool(rollout.patch)],
            )
            rows = [
                (label.key, number, *stored, call.usage.cached, call.side, call.delivered, call.constrained)
                for number, (call, stored) in enumerate(self._add_tokens(rollout.calls))
            ]
            self._database.executemany(f"INSERT INTO calls VALUES ({'?, ' * 9}?)", rows)

    def _add_tokens(self, calls: list[Call]) -> Iterator[tuple[Call, tuple[object, ...]]]:
        """Each call with its segment, its two lengths and its log-probabilities."""
        last = None
        for call in calls:
            if (tokens := call.tokens) is None:
                yield call, (None, call.usage.prompt, call.usage.prompt + call.usage.sampled, None)
                continue
            whole = np.concatenate([tokens.prompt, tokens.sampled])
            logprobs = None if tokens.logprobs is None else tokens.logprobs.astype("<f4").tobytes()
            last = whole, tree.insert(self._segments, whole, last)
            yield call, (last[1], len(tokens.prompt), len(whole), logprobs)

    def set_grade(self, episode: str, grading: str, key: str, grade: Grade) -> None:
        """`grading` is the key of the oracle's settings, and `key` that of those, the task and the patch."""
        with self._writing, self._database:
            row = key, grade.verdict, grade.reason, grade.log, json.dumps(grade.failing_tests)
            self._database.execute("INSERT OR IGNORE INTO grades VALUES (?, ?, ?, ?, ?)", row)
            query = "UPDATE episodes SET grading = ?, grade = ?, verdict = ?, reason = ? WHERE key = ?"
            self._database.execute(query, [grading, key, grade.verdict, grade.reason, episode])

    def add_failure(self, label: Label, reason: str) -> None:
        """Until it is graded, the episode now stands as an `infra_error`."""
        with self._writing, self._database:
            self._database.execute("INSERT INTO failures VALUES (?, ?)", [label.key, reason])
            self._database.execute(
                f"INSERT OR IGNORE INTO episodes VALUES ({'?, ' * 7}{'NULL, ' * 10}NULL)", astuple(label)
            )
            query = "UPDATE episodes SET grading = NULL, grade = NULL, verdict = ?, reason = ? WHERE key = ?"
            self._database.execute(query, [Verdict.INFRA_ERROR, reason, label.key])

    def is_graded(self, episode: str, grading: str) -> bool:
        return bool(self._row("SELECT 1 FROM episodes WHERE key = ? AND grading = ?", episode, grading))

    def has_rollout(self, episode: str) -> bool:
        return bool(self._row("SELECT 1 FROM texts WHERE episode = ?", episode))

    def patch(self, episode: str) -> bytes:
        return bytes(self._row("SELECT patch FROM texts WHERE episode = ?", episode)[0])

    def grade(self, key: str) -> Grade | None:
        row = self._row("SELECT verdict, reason, log, failing_tests FROM grades WHERE key = ?", key)
        return Grade(Verdict(row[0]), row[1], row[2], json.loads(row[3])) if row else None

    def notes(self, episode: str) -> Notes:
        """Of an episode that has a rollout."""
        query = """SELECT policy, harness_version, log, grade FROM episodes JOIN texts ON episode = key
                   WHERE key = ?"""
        policy, harness_version, log, grade = self._row(query, episode)
        return Notes(policy, harness_version, log, self.grade(grade))

    def calls(self, episode: str) -> list[Call]:
        query = "SELECT segment, prompt_length, length, logprobs FROM calls WHERE episode = ? ORDER BY number"
        rows = self._database.execute(query, [episode]).fetchall()
        return [
            replace(call, tokens=self._tokens(*row))
            for call, row in zip(self.transcript(episode), rows, strict=True)
        ]

    def transcript(self, episode: str) -> list[Call]:
        """The calls without their token ids, which are slow to read. Equal messages are one object."""
        packed = self._row("SELECT transcript FROM texts WHERE episode = ?", episode)[0]
        transcript = msgspec.json.decode(zstd.decompress(packed))
        query = """SELECT prompt_length, length, cached, side, delivered, constrained
                   FROM calls WHERE episode = ? ORDER BY number"""
        rows, calls = self._database.execute(query, [episode]).fetchall(), []
        for numbers, (prompt, length, cached, *flags) in zip(transcript["calls"], rows, strict=True):
            tools, *messages, reply = (transcript["parts"][number] for number in numbers)
            usage = Usage(prompt, length - prompt, cached)
            side, delivered, constrained = map(bool, flags)
            calls.append(Call(messages, reply, None, side, delivered, constrained, tools, usage))
        return calls

    def trainable_tokens(self, episode: str) -> list[Tokens]:
        """The episode's steps whose replies were the policy's own, and delivered."""
        query = """SELECT segment, prompt_length, length, logprobs FROM calls
                   WHERE episode = ? AND delivered AND NOT side AND NOT constrained ORDER BY number"""
        found = [self._tokens(*row) for row in self._database.execute(query, [episode]).fetchall()]
        return [tokens for tokens in found if tokens]

    def _tokens(self, segment: int | None, prompt: int, length: int, logprobs: bytes | None) -> Tokens | None:
        if segment is None:
            return None
        whole = tree.read(self._segments, segment, length)
        return Tokens(
            whole[:prompt], whole[prompt:], None if logprobs is None else np.frombuffer(logprobs, "<f4")
        )

    def set_plan(self, planned: Iterable[Planned]) -> None:
        with self._writing, self._database:
            self._database.execute("DELETE FROM plan")
            self._database.executemany("INSERT INTO plan VALUES (?, ?, ?, ?, ?, ?, ?)", planned)

    def outcomes(self) -> pl.DataFrame:
        """One row per planned episode, in the plan's order. One that has not run has no verdict."""
        columns = [*(f"plan.{name}" for name in _PLANNED), *_RECORDED]
        query = (
            f"SELECT {', '.join(columns)} FROM plan LEFT JOIN episodes ON episode = key ORDER BY plan.rowid"
        )
        table = self._table(query, {**_PLANNED, **_RECORDED})
        rewards = {verdict.value: verdict.reward for verdict in Verdict}
        return table.with_columns(reward=pl.col("verdict").replace_strict(rewards, return_dtype=pl.Float64))

    def failures(self) -> pl.DataFrame:
        """The `episode` and `reason` of every infrastructure error, retried or not."""
        return self._table("SELECT * FROM failures", dict.fromkeys(["episode", "reason"], pl.String))

    def has_stage(self, stage: str) -> bool:
        return bool(self._row("SELECT 1 FROM episodes WHERE stage = ?", stage))

    def fact(self, name: str) -> Any:
        row = self._row("SELECT value FROM facts WHERE name = ?", name)
        return json.loads(row[0]) if row else None

    def set_fact(self, name: str, value: object) -> None:
        with self._writing, self._database:
            self._database.execute("REPLACE INTO facts VALUES (?, ?)", [name, json.dumps(value)])

    def _row(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()

    def _table(self, query: str, schema: Mapping[str, type[pl.DataType]]) -> pl.DataFrame:
        return from_rows(self._database.execute(query), schema)


def _pack_transcript(calls: Sequence[Call]) -> bytes:
    """Each distinct part once, and each call as the numbers of its tools, its messages and its reply."""
    numbers: dict[bytes, int] = {}
    seen: dict[int, int] = {}  # Calls share their messages, which need not be encoded again.

    def number(part: object) -> int:
        if id(part) not in seen:
            seen[id(part)] = numbers.setdefault(msgspec.json.encode(part), len(numbers))
        return seen[id(part)]

    listed = [[number(part) for part in (call.tools, *call.messages, call.reply)] for call in calls]
    transcript = {"parts": list(map(msgspec.Raw, numbers)), "calls": listed}
    return zstd.compress(msgspec.json.encode(transcript), 1)


@contextmanager
def open_ledger(folder: Path | None, *, write: bool) -> Iterator[Ledger]:
    """The ledger of a run folder, or with no folder an empty one in memory."""
    path = folder and folder.absolute() / FILE_NAME
    if path and not write and not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {FILE_NAME}.")
    # Even a reader opens it writable where it may, as only then can SQLite roll back a killed run's journal.
    address = f"{path.as_uri()}?mode={'rwc' if write else 'rw'}" if path else ":memory:"
    try:
        with closing(sqlite3.connect(address, uri=True, timeout=60, check_same_thread=False)) as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version == 0 and (write or not path):
                database.executescript(_SCHEMA)
            elif version != FORMAT:
                raise InputError(f"{path} has format {version}, and this mhrl reads format {FORMAT}.")
            database.execute(f"PRAGMA query_only = {not write}")
            yield Ledger(database, write)
    except sqlite3.DatabaseError as error:
        raise HostError(f"The ledger {path} cannot be used: {error}.") from error
