"""Appendix J's tables."""

from mhrl.episode import Action
from mhrl.report.tables.table import Table
from mhrl.report.text import ABSENT, Json, Number, bounds, number, pair, reading, signed

NAMES = {action.value: action.value.replace("_", " ").capitalize() for action in Action}


def _entries(document: Json, key: str) -> list[Json]:
    entries: list[Json] = (document["actions"] or {}).get(key, [])
    return entries


def divergences(document: Json) -> Table:
    rows = [
        [f"{shift['a']} vs {shift['b']}", f"{word} {shift[shared]}", *_bits(shift), number(shift["tasks"], 0)]
        for key, word, shared in (("between_arms", "under", "harness"), ("between_harnesses", "for", "arm"))
        for shift in _entries(document, key)
    ]
    header = ["Comparison", "Where", "JSD", "95% interval", "Tasks"]
    note = "Sampling noise alone puts a divergence and its interval above zero, so neither is a test."
    title = "Jensen–Shannon divergence between action distributions (bits)"
    return Table("table-10-divergences", title, header, rows, 2, note)


def _bits(shift: Json) -> list[str]:
    low, high = shift["low_bits"], shift["high_bits"]
    return [
        number(shift["jsd_bits"], 4),
        ABSENT if low is None else Number(f"[{low:.4f}, {high:.4f}]", low, high),
    ]


def shares(document: Json, *, primary: bool) -> Table:
    key = "primary_pct" if primary else "multi_label_pct"
    rows = [
        [
            cell["arm"],
            cell["harness"],
            *(number(cell[key][name], 1) for name in NAMES),
            number(cell["turns"], 0),
        ]
        for cell in _entries(document, "shares")
    ]
    header = ["Arm", "Harness", *NAMES.values(), "Turns"]
    if primary:
        return Table("action-shares", "Share of turns, by primary action (%)", header, rows, 2)
    title = "Share of turns, counting every action of a turn (%)"
    return Table("action-shares-multi-label", title, header, rows, 2)


def share_differences(document: Json) -> Table:
    rows = [
        [pair(shift), shift["harness"], NAMES[action], reading(gap), signed(gap["delta_pp"]), bounds(gap)]
        for shift in _entries(document, "between_arms")
        for action, gap in shift["differences"].items()
        if gap["low_pp"] is not None
    ]
    header = ["Contrast", "Harness", "Action", "Reading", "Δ", "95% interval"]
    note = (
        "These intervals are not corrected for their number. An action that differs on no task is left out."
    )
    return Table("action-differences", "Differences in primary share (pp)", header, rows, 4, note)
