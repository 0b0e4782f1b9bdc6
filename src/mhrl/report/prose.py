"""The report's answer, in plain words."""

from collections.abc import Iterator

from mhrl.analysis.noise import INLINE_TOLERANCE_PCT
from mhrl.report.pairs import is_main
from mhrl.report.text import Json, bounds, count, declared_differences, listing, number, pair, reading, signed

SMALL_STUDY_TASKS = 100


def summary(document: Json) -> list[str]:
    contrasts = [contrast for contrast in document["contrasts"] if contrast["tasks"]]
    lead = _lead(document["contrasts"])
    return [
        *(_answer(contrast, document) for contrast in lead),
        *([] if any(contrast["tasks"] for contrast in lead) else [_levels(document)]),
        *_other_contrasts([contrast for contrast in contrasts if contrast not in lead], document),
        *_in_no_profile(document),
        *_unsubmitted(document),
        *_unsolved_columns(document),
        *_power(contrasts, document),
        *_ratios(document),
        *_inline_rewards(document),
    ]


def title(document: Json) -> str:
    return f"Report: {document['run']['name']}" if document["run"] else "Report"


def scope(document: Json) -> str:
    model = (document["run"] or {}).get("model")
    parts = [
        *([model] if model else []),
        count(len(document["arms"]), "arm"),
        count(len(document["harnesses"]), "harness"),
        count(document["tasks"], "task"),
        f"{document['graded_episodes']:,} of {count(document['planned_episodes'], 'episode')} graded",
    ]
    return " · ".join(parts)


def _lead(contrasts: list[Json]) -> list[Json]:
    """The first declared contrast, else cross against within, else the first. Never chosen by its result."""
    pairs = [(contrast["a"], contrast["b"]) for contrast in contrasts]
    declared = [(contrast["a"], contrast["b"]) for contrast in contrasts if not contrast["exploratory"]]
    measured = [(contrast["a"], contrast["b"]) for contrast in contrasts if contrast["tasks"]]
    chosen = declared or list(filter(is_main, pairs)) or measured
    lead = [contrast for contrast, arms in zip(contrasts, pairs, strict=True) if arms in chosen[:1]]
    return sorted(lead, key=lambda contrast: contrast["profile"] != "held_out")


def _answer(contrast: Json, document: Json) -> str:
    names = contrast["harnesses"] or [each["harness"] for each in contrast["by_harness"]]
    a, b, harnesses = contrast["a"], contrast["b"], listing(names)
    where = f"Under {harnesses}"
    if contrast["profile"] == "held_out":
        where = f"On the held-out harness, {harnesses}"
    elif document["held_out"]:
        where = f"On the source {'harness' if len(names) == 1 else 'harnesses'}, {harnesses}"
    if not contrast["tasks"]:
        return f"{where}, {a} cannot be compared with {b}: no task is graded in a measurable cell of both."
    finding = {
        "higher": f"{a} solves more than {b}",
        "lower": f"{a} solves less than {b}",
        "unclear": f"these data cannot tell {a} from {b}",
    }[reading(contrast)]
    sentence = (
        f"{where}, {finding}: {signed(contrast['delta_pp'])} percentage points (pp), with a 95% interval "
        f"from {signed(contrast['low_pp'])} to {signed(contrast['high_pp'])} on "
        f"{count(contrast['tasks'], 'task')}."
    )
    if reading(contrast) == "unclear":
        sentence += (
            f" That does not show them to be equal: a true difference under {number(contrast['mde_pp'], 1)} "
            "pp could easily be missed."
        )
    return " ".join([sentence, *_caveats(contrast)])


def _caveats(contrast: Json) -> Iterator[str]:
    if reading(contrast) != "unclear":
        if reading(corrected := contrast["bonferroni"]) == "unclear":
            yield f"Corrected for {count(corrected['comparisons'], 'comparison')}, the interval holds zero."
        if contrast["ungraded"]["least_pp"] <= 0 <= contrast["ungraded"]["most_pp"]:
            yield "The ungraded episodes could be enough to undo the difference."
    if seeds := contrast["seeds"]:
        deltas = [each["delta_pp"] for each in seeds["deltas"] if each["delta_pp"] is not None]
        if deltas and min(deltas) < 0 < max(deltas):
            low, high = signed(min(deltas)), signed(max(deltas))
            yield f"Its sign changes between training seeds, from {low} to {high} pp."
        elif (widest := max(seeds["a_range_pp"] or 0, seeds["b_range_pp"] or 0)) > abs(contrast["delta_pp"]):
            yield f"The seeds of one arm lie {number(widest)} pp apart, which is more than the arms do."
        if seeds["evened"]:
            yield (
                "Some seeds had more attempts, and weigh more. With equal attempts the difference is "
                f"{signed(seeds['pooled']['delta_pp'])} pp {bounds(seeds['pooled'])}."
            )
    if contrast["arm_differences"]:
        yield f"Note that {declared_differences(contrast)}."


def _levels(document: Json) -> str:
    cells = [
        f"{level['arm']} solves {number(level['own_rate_pct'], 1)}% of {count(level['own_tasks'], 'task')} "
        f"under {level['harness']}"
        for level in document["levels"]
        if level["own_tasks"]
    ]
    return (
        f"Solve rates: {listing(cells)}." if cells else "No cell was measurable, so there is no solve rate."
    )


def _other_contrasts(others: list[Json], document: Json) -> Iterator[str]:
    if not others:
        return
    clear = []
    for contrast in others:
        if reading(contrast) != "unclear":
            corrected = "not after correction" * (reading(contrast["bonferroni"]) == "unclear")
            details = [f"{signed(contrast['delta_pp'])} pp", corrected, declared_differences(contrast)]
            profile = (
                f" on the {contrast['profile'].replace('_', '-')} profile" if document["held_out"] else ""
            )
            clear.append(f"{pair(contrast)}{profile} ({'; '.join(filter(None, details))})")
    if clear:
        yield f"Other intervals that exclude zero ({len(clear)} of {len(others)}): {listing(clear, most=4)}."
    else:
        yield "Every other contrast has an interval that holds zero."


def _in_no_profile(document: Json) -> Iterator[str]:
    profiled = [*document["source_harnesses"], document["held_out"]]
    if others := [name for name in document["harnesses"] if name not in profiled]:
        yield (
            f"No contrast or ratio uses {listing(others)}, which the corpus does not hold. To compare the "
            "arms there, name one with --held-out."
        )


def _unsubmitted(document: Json) -> Iterator[str]:
    for level in document["levels"]:
        if (absent := level["unsubmitted_tasks"]) and (tasks := level["own_tasks"]):
            yield (
                f"{level['arm']} under {level['harness']} had no prediction for {count(absent, 'task')} of "
                f"its data set. They are left out. Counted as unsolved, they would lower its rate to "
                f"{number(level['own_rate_pct'] * tasks / (tasks + absent), 1)}%."
            )


def _unsolved_columns(document: Json) -> Iterator[str]:
    solved = {level["harness"] for level in document["levels"] if level["own_rate_pct"]}
    unsolved = [
        name for name, mean in document["column_means_pct"].items() if mean == 0 and name not in solved
    ]
    if unsolved and len(document["arms"]) > 1:
        yield f"No arm solved any task under {listing(unsolved)}, so nothing there separates the arms."


def _power(contrasts: list[Json], document: Json) -> Iterator[str]:
    if not contrasts or document["tasks"] >= SMALL_STUDY_TASKS:
        return
    smallest = min(contrast["mde_pp"] for contrast in contrasts)
    reach = f"only a difference of about {number(smallest, 1)} pp or more" if smallest < 100 else "nothing"
    yield (
        f"This is a small study. With {count(document['tasks'], 'task')}, even its most precise contrast "
        f"would reliably detect {reach}."
    )


def _ratios(document: Json) -> Iterator[str]:
    if document["ragged"]:
        return
    effects = [
        f"{number(ratio)} between {what}"
        for what, ratio in (("harnesses", document["harness_ratio"]), ("arms", document["recipe_ratio"]))
        if ratio is not None
    ]
    if effects:
        where = (
            "In this matrix"
            if document["source_harnesses"] == document["harnesses"]
            else "On the source profile"
        )
        yield (
            f"{where}, the mean solve rate varies by a factor of {listing(effects)}. "
            "A ratio has no interval, and noise alone puts it above 1."
        )


def _inline_rewards(document: Json) -> Iterator[str]:
    if (inline := document["inline_reward"]) and not inline["within_tolerance"]:
        yield (
            f"The inline rewards disagree with the oracle on {number(inline['disagreement_pct'])}% of "
            f"episodes, over the tolerance of {INLINE_TOLERANCE_PCT}%, so they cannot stand in for it."
        )
