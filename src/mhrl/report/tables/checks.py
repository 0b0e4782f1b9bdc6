"""Appendix L's tables: what was graded, and what was left out."""

from mhrl.analysis.coverage import GATE_PCT
from mhrl.analysis.noise import INLINE_TOLERANCE_PCT
from mhrl.report.tables.table import Table
from mhrl.report.text import ABSENT, Json, number


def coverage(document: Json) -> Table:
    figures = {"planned": 0, "graded": 0, "coverage_pct": 2, "retries": 0, "flip_pct": 2}
    rows = [
        [
            *(level["arm"], level["harness"], "not measurable" if level["reason"] else "passed"),
            *(number(level[key], digits) for key, digits in figures.items()),
        ]
        for level in document["levels"]
    ]
    header = ["Arm", "Harness", "Gate", "Planned", "Graded", "Coverage (%)", "Retries", "Flips (%)"]
    note = (
        f"A cell passes the gate at {GATE_PCT}% graded. Flips is how often two attempts of one checkpoint at "
        "one task end differently."
    )
    return Table("coverage", "Coverage, retries and flips", header, rows, 3, note)


def inline_reward(document: Json) -> Table:
    header = ["Tolerance", "Episodes", "Optimistic", "Pessimistic", "Disagreement (%)"]
    rows = [
        [
            f"{'within' if inline['within_tolerance'] else 'over'} {INLINE_TOLERANCE_PCT}%",
            *(number(inline[key], 0) for key in ("episodes", "optimistic", "pessimistic")),
            number(inline["disagreement_pct"]),
        ]
        for inline in filter(None, [document["inline_reward"]])
    ]
    note = "An optimistic inline reward is a 1 that the oracle scored 0. No other figure uses inline rewards."
    return Table("inline-reward", "Inline rewards against the oracle", header, rows, 1, note)


def omissions(document: Json) -> list[Table]:
    """Every task and episode that the numbers leave out, with the reason."""
    tables = []
    for title, key, fields in (
        ("Excluded tasks", "excluded_tasks", ["task", "set", "reason"]),
        ("Quarantined episodes", "quarantined", ["arm", "harness", "task", "attempt", "reason"]),
    ):
        entries = (document["run"] or {}).get(key, [])
        rows = [[ABSENT if entry[name] is None else str(entry[name]) for name in fields] for entry in entries]
        header = [name.title() for name in fields]
        tables.append(Table(key.replace("_", "-"), f"{title} ({len(rows):,})", header, rows, len(fields)))
    return tables
