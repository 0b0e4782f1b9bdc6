"""The browser's pages. Each takes the query of its address."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from mhrl.episode import Verdict
from mhrl.errors import InputError
from mhrl.report.browser.index import Index
from mhrl.report.browser.markup import render
from mhrl.report.turns import read_message, read_turns
from mhrl.store.ledger import open_ledger
from mhrl.store.run import EVALUATE

Query = Mapping[str, str]

PAGE_SIZE = 100
_PLACE = ("stage", "arm", "seed", "harness", "task", "attempt")


class Pages:
    def __init__(self, folder: Path) -> None:
        self.name, self._folder, self._index = folder.resolve().name, folder, Index.read(folder)

    def matrix(self, query: Query) -> bytes:
        self._index = index = self._index.refreshed()
        cells = index.outcomes.group_by(_PLACE[:4], maintain_order=True).agg(
            planned=pl.len(), graded=pl.col("reward").count(), resolved=(pl.col("reward") == 1).sum()
        )
        stages = [
            {
                "name": stage,
                "harnesses": part["harness"].unique(maintain_order=True).to_list(),
                "rows": part.select("arm", "seed").unique(maintain_order=True).rows(),
                "cells": part.rows_by_key(["arm", "seed", "harness"], named=True, unique=True),
                "unmeasurable": index.unmeasurable() if stage == EVALUATE else {},
            }
            for (stage,), part in cells.group_by("stage", maintain_order=True)
        ]
        stages.sort(key=lambda stage: stage["name"] != EVALUATE)
        return render("matrix", name=self.name, stages=stages, facts=index.facts, total=len(index.outcomes))

    def episodes(self, query: Query) -> bytes:
        place, rows = self._select(query)
        if find := query.get("find", "").strip():
            rows = rows.filter(pl.col("task").str.to_lowercase().str.contains(find.lower(), literal=True))
        counts = dict(rows["verdict"].value_counts().rows())
        verdicts = {name: counts[name] for name in (*Verdict, "pending") if name in counts}
        if verdict := query.get("verdict"):
            rows = rows.filter(verdict=verdict)
        last = max(1, -(-len(rows) // PAGE_SIZE))
        page = min(_number(query, "page"), last)
        return render(
            "episodes",
            name=self.name,
            place=place,
            find=find or None,
            verdict=verdict or None,
            verdicts=verdicts,
            rows=rows.slice((page - 1) * PAGE_SIZE, PAGE_SIZE).to_dicts(),
            page=page,
            last=last,
        )

    def episode(self, query: Query) -> bytes:
        place, row = self._find(query)
        key, played = row["episode"], row["ending"] is not None
        with open_ledger(self._folder, write=False) as ledger:
            return render(
                "episode",
                name=self.name,
                place=place,
                row=row,
                finished=self._index.facts is not None,
                advantages=self._index.advantages.filter(pl.col("episode").eq_missing(key)).to_dicts(),
                failures=ledger.failures().filter(pl.col("episode").eq_missing(key))["reason"].to_list(),
                notes=ledger.notes(key) if played else None,
                patch=ledger.patch(key).decode(errors="backslashreplace") if played else "",
                turns=list(read_turns(ledger.transcript(key), row["action_labels"])) if played else [],
            )

    def call(self, query: Query) -> bytes:
        """One call with nothing left out."""
        place, row = self._find(query, played=True)
        with open_ledger(self._folder, write=False) as ledger:
            calls = ledger.transcript(row["episode"])
        if (number := _number(query, "call")) > len(calls):
            raise InputError(f"This episode has no call {number}.")
        call = calls[number - 1]
        return render(
            "call",
            name=self.name,
            place=place,
            number=number,
            last=len(calls),
            call=call,
            prompt=list(map(read_message, call.messages)),
            reply=read_message(call.reply),
        )

    def text(self, query: Query) -> bytes:
        """A patch or a log, byte for byte."""
        key = self._find(query, played=True)[1]["episode"]
        with open_ledger(self._folder, write=False) as ledger:
            match query.get("part"), ledger.notes(key):
                case "patch", _:
                    return ledger.patch(key)
                case "harness", notes:
                    return notes.log.encode()
                case "tests", notes if notes.grade:
                    return notes.grade.log.encode()
        raise InputError("This episode has no such text.")

    def _select(self, query: Query) -> tuple[dict[str, str], pl.DataFrame]:
        self._index = self._index.refreshed()
        place = {name: query[name] for name in _PLACE if name in query}
        rows = self._index.outcomes.filter(True, *(pl.col(k).cast(pl.String) == v for k, v in place.items()))
        if rows.is_empty():
            raise InputError("This run has no such episode.")
        return place, rows

    def _find(self, query: Query, played: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        row = self._select(query)[1].row(0, named=True)
        if played and row["ending"] is None:
            raise InputError("This episode has not run.")
        return {name: row[name] for name in _PLACE}, row


def _number(query: Query, name: str) -> int:
    text = query.get(name, "1")
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise InputError(f"There is no {name} {text!r}.")
    return int(text)
