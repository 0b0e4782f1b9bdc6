"""The four things that the paper asks every multi-harness report to state."""

from mhrl.report.text import Json, bounds, listing, qualified, reading, signed

_MOST_GAINS = 8


def disclosures(document: Json) -> dict[str, list[str]]:
    """By heading, the lines of each."""
    unknown = (
        "No arm was trained in this run."
        if document["run"]
        else "The outcomes do not say. --corpus names those that were trained on."
    )
    if (document["run"] or {}).get("training"):
        unknown = "The ledger holds no arm's advantages. If one was trained, run the study again to add them."
    experience = ", ".join(document["experience_from"])
    differences = (document["run"] or {}).get("arm_differences", {})
    return {
        "Harnesses that made the experience": [
            f"{experience}." if experience else unknown,
            *(f"{arm} {how}." for arm, how in differences.items()),
        ],
        "Grouping boundary": _boundaries(document) or [unknown],
        "Source deltas": _gains(document, "source"),
        "Held-out deltas": _gains(document, "held_out")
        if document["held_out"]
        else ["No harness was held out, so nothing here shows what carries over to an unseen one."],
    }


def _boundaries(document: Json) -> list[str]:
    arms: dict[str, dict[str, None]] = {}
    for signal in document["signals"]:
        if signal["arm"] in document["arms"]:
            arms.setdefault(_boundary(signal["group"]), {})[signal["arm"]] = None
    return [f"{listing(list(names), len(names))}: {boundary}." for boundary, names in arms.items()]


def _boundary(group: list[str] | None) -> str:
    if group is None:
        return "a rule of the study's own, whose groups mhrl cannot see"
    return f"one group per {listing(group)}, so harnesses {'never ' * ('harness' in group)}compete"


def _gains(document: Json, profile: str) -> list[str]:
    gains = [gain for gain in document["gains"] if gain["profile"] == profile and gain["tasks"]]
    lines = [
        f"{qualified(gain)}: {signed(gain['delta_pp'])} pp {bounds(gain)}, {reading(gain)}."
        for gain in gains[:_MOST_GAINS]
    ]
    more = [f"The table of gains has {len(gains) - _MOST_GAINS} more."] * (len(gains) > _MOST_GAINS)
    return [*lines, *more] or [f"No other arm shares a graded task with {document['baseline']} there."]
