import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import polars as pl
import pytest
from rich.console import Console

from mhrl.credit.rules import load_rule
from mhrl.report.build import Choices, Training, build_report
from mhrl.report.credit import credit_document
from mhrl.report.files import write_report
from mhrl.report.terminal import credit_view, report_view

ODD_NAME = "[/b]<script>\x1b[2J"
AUDIT = {"groups": 698, "nonzero_variance_pct": 44.8, "rms": 0.67, "zero_pct": 55.1}
RUN = {
    "name": "study",
    "model": "some/model",
    "source_harnesses": ["g", "h"],
    "harness_versions": {"g": "0.86.2"},
    "excluded_tasks": [{"task": f"gone{n}", "set": "eval", "reason": ODD_NAME} for n in range(8)],
    "arm_differences": {"cross": "2 rounds"},
    "manifest": {
        **dict.fromkeys(["episodes", "tasks", "kept_episodes", "kept_tasks", "calls", "tokens"], 5543),
        "key": "0123abcd",
        "collector": "base",
        "untrained_calls": 3,
        "longest_call_tokens": 900,
        "episodes_without_calls": 3,
        "distinct_tokens": 1200,
        "solve_pct": {"g": 6.9},
    },
    "training": [
        {"arm": arm, "seed": seed, "rule": rule, "audit": audit, "ess": ess}
        | {"checkpoint": "key", "steps": 81200, "changed_in_bf16_pct": 12.5}
        for arm, seed, rule, audit, ess in [
            ("warm", None, None, None, None),
            ("cross", 17, "cross", AUDIT, 0.996),
        ]
    ],
    "quarantined": [{"arm": "cross", "harness": "g", "task": "t1", "attempt": 0, "reason": "engine down"}],
}
RUN_FACTS = ["some/model", "0.86.2", "0123abcd", "3 episodes made none", "0.670", "0.996", "engine down"]


def outcomes(arms, harnesses):
    """Arm n solves the first 4n of 16 tasks."""
    return pl.DataFrame(
        {"arm": arm, "harness": harness, "task": f"t{task}", "reward": float(task < 4 * n)}
        for n, arm in enumerate(arms)
        for harness in harnesses
        for task in range(16)
    )


def shown(view):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    console.print(view)
    return console.file.getvalue()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def document():
    return build_report(
        outcomes([ODD_NAME, "within", "cross"], ["g", "h", "react"]),
        Choices("react"),
        Training(["g", "h"]),
        RUN,
    )


def test_the_terminal_shows_levels_contrasts_and_the_run(document):
    text = shown(report_view(document))
    assert re.search(r"^within +25\.00 +25\.00 +25\.00 +25\.00$", text, re.MULTILINE)
    assert re.search(r"^within +16\.67 ", text, re.MULTILINE), "4 solved of the full roster of 24"
    assert re.search(r"^cross − within \(cross also .* \+25\.00 .*\]\* ", text, re.MULTILINE)
    assert [fact for fact in [*RUN_FACTS, "and 3 more"] if fact not in text] == []


def test_names_stay_text_in_the_terminal(document):
    text = shown(report_view(document))
    assert r"[/b]<script>\x1b[2J" in text
    assert "\x1b" not in text


def test_a_wide_matrix_loses_no_figure_at_80_columns():
    harnesses = [f"a-harness-with-a-long-name-{n}" for n in range(9)]
    text = shown(report_view(build_report(outcomes(["base", "some-vendor/a-model-" * 4], harnesses))))
    assert len(re.findall(r" 25\.00\b", text)) == len(harnesses) + 1
    assert "…" not in text


def test_missing_and_unmeasurable_cells_are_words_and_not_zeros(tmp_path):
    table = outcomes(["a", "b"], ["g", "h"]).filter((pl.col("arm") + pl.col("harness")) != "ah")
    crashed = pl.when(arm="a").then(pl.lit("harness_error")).otherwise(pl.lit("finished"))
    document = build_report(table.with_columns(ending=crashed))
    write_report(document, tmp_path)
    for text in (shown(report_view(document)), Page(tmp_path / "report.html").text):
        assert re.search(r"\ba\s*not measurable\s*missing", text)
        assert "no pairs" in text


def test_the_page_is_self_contained_and_names_stay_text(document, tmp_path):
    write_report(document, tmp_path / "new")
    page = Page(tmp_path / "new" / "report.html")
    assert json.loads((tmp_path / "new" / "report.json").read_text()) == document
    assert [tag for tag, attrs in page.tags if tag == "script" or "src" in attrs] == []
    assert {link[0] for _, attrs in page.tags for name, link in attrs.items() if "href" in name} == {"#"}
    expected = [*RUN_FACTS, "gone7", r"[/b]<script>\x1b[2J", document["summary"][0]]
    assert [fact for fact in expected if fact not in page.text] == []


def test_the_credit_document_has_one_advantage_per_row():
    table = pl.DataFrame(
        {"task": list("xxxy"), "harness": ["g", ODD_NAME, "g", "g"], "reward": [1, 0, None, 1]}
    )
    document = json.loads(json.dumps(credit_document(table, load_rule("cross", Path())), allow_nan=False))
    assert document["advantages"] == pytest.approx([1, -1, None, 0], abs=1e-5)
    assert document["identity"]["excess_pp"] is None
    assert document["identity"]["slope"] == pytest.approx(2, abs=1e-5)
    text = shown(credit_view(document))
    assert "1 of 2 tasks" in text
    assert r"[/b]<script>\x1b[2J" in text


@pytest.mark.parametrize(
    ("arms", "words"),
    [("a", "No task has mixed outcomes"), ("abcd", "a, b, c and d were pooled(.|\n)*Excess")],
)
def test_the_credit_view_says_what_it_was_computed_on(arms, words):
    document = credit_document(outcomes(arms, "gh"), load_rule("within", Path()))
    assert re.search(words, shown(credit_view(document)))
