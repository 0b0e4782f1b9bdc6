"""The four things that the paper asks every multi-harness report to state."""

from mhrl.report.text import Json, bounds, listing, reading, signed

_MOST_GAINS = 8
_BOUNDARIES = {
    ("task", "harness"): "one group per task and harness, so harnesses never compete",
    ("task",): "one group per task, so harnesses compete",
    (): "a rule of the study's own, whose groups mhrl cannot see",
}


def disclosures(document: Json) -> dict[str, list[str]]:
    """By heading, the lines of each."""
    unknown = "No arm was trained in this run." if document["run"] else "The outcomes do not say."
    experience = [f"{listing(names, len(names))}." for names in [document["experience_from"]] if names]
    differences = (document["run"] or {}).get("arm_differences", {})
    return {
        "Harnesses that made the experience": [
            *(experience or [unknown]),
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
        arms.setdefault(_BOUNDARIES[tuple(signal["group"] or ())], {})[signal["arm"]] = None
    return [f"{listing(list(names), len(names))}: {boundary}." for boundary, names in arms.items()]


def _gains(document: Json, profile: str) -> list[str]:
    gains = [gain for gain in document["gains"] if gain["profile"] == profile and gain["tasks"]]
    lines = [
        f"{gain['a']} − {gain['b']}: {signed(gain['delta_pp'])} pp {bounds(gain)}, {reading(gain)}."
        for gain in gains[:_MOST_GAINS]
    ]
    more = [f"The table of gains has {len(gains) - _MOST_GAINS} more."] * (len(gains) > _MOST_GAINS)
    return [*lines, *more] or [f"No other arm shares a graded task with {document['baseline']} there."]
