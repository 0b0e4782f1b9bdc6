"""Tables of differences."""

from mhrl.report.tables.table import Table
from mhrl.report.text import (
    ABSENT,
    Json,
    bounds,
    listing,
    number,
    pair,
    qualified,
    reading,
    signed,
)

CORRECTION = ["Bonferroni interval", "Comparisons"]
_ESTIMATE = ["Δ", "95% interval", "MDE", "Tasks"]
_PROFILES = {"held_out": "held-out", "source": "source"}


def _estimate(estimate: Json) -> list[str]:
    return [
        signed(estimate["delta_pp"]),
        bounds(estimate),
        number(estimate["mde_pp"]),
        number(estimate["tasks"], 0),
    ]


def _correction(contrast: Json) -> list[str]:
    return [bounds(contrast["bonferroni"]), number(contrast["bonferroni"]["comparisons"], 0)]


def profile_title(document: Json, profile: str) -> str:
    if profile == "held_out":
        return f"on the held-out harness, {document['held_out']}"
    return (
        "over all harnesses"
        if document["source_harnesses"] == document["harnesses"]
        else "on the source harnesses"
    )


def contrasts(document: Json, profile: str) -> Table:
    chosen = [contrast for contrast in document["contrasts"] if contrast["profile"] == profile]
    marked = any(not contrast["exploratory"] for contrast in chosen)
    rows = [
        [
            qualified(contrast, "exploratory" * (marked and contrast["exploratory"])),
            reading(contrast),
            *_estimate(contrast),
            *_correction(contrast),
        ]
        for contrast in chosen
    ]
    note = "All were declared in advance, but for those marked exploratory."
    if not marked:
        note = "All are exploratory: no ledger shows that they were chosen before training."
    elif not any(contrast["exploratory"] for contrast in chosen):
        note = "All were declared in advance."
    title = f"Contrasts {profile_title(document, profile)} (pp)"
    header = ["Contrast", "Reading", *_ESTIMATE, *CORRECTION]
    return Table(f"table-3-contrasts-{_PROFILES[profile]}", title, header, rows, 2, note)


def gains(document: Json) -> Table:
    kinds = {"source": "G_source", "held_out": "G_heldout"}
    rows = [
        [
            qualified(gain),
            kinds[gain["profile"]],
            reading(gain),
            *_estimate(gain),
            *_correction(gain),
        ]
        for gain in document["gains"]
    ]
    header = ["Contrast", "Gain", "Reading", *_ESTIMATE, *CORRECTION]
    note = "G_source can hold adaptation to the source harnesses. Only G_heldout tests what carries over."
    return Table("gains", f"Gains over {document['baseline']} (pp)", header, rows, 3, note)


def seeds(document: Json) -> Table:
    seeded = [contrast for contrast in _held_out_first(document) if contrast["seeds"]]
    every = sorted({each["seed"] for contrast in seeded for each in contrast["seeds"]["deltas"]})
    rows = []
    for contrast in seeded:
        across = contrast["seeds"]
        deltas = {each["seed"]: each["delta_pp"] for each in across["deltas"]}
        rows.append(
            [
                pair(contrast),
                _PROFILES[contrast["profile"]],
                *(signed(deltas.get(seed)) for seed in every),
                *_estimate(across["pooled"])[:3],
                *(number(across[key]) for key in ("a_range_pp", "b_range_pp")),
                *(number(across["pooled"][key], 0) for key in ("favouring_a", "favouring_b", "tied")),
            ]
        )
    header = ["A − B", "Profile", *(f"Seed {seed}" for seed in every), "Pooled", "95% interval", "MDE"]
    header += ["Seed range, A", "Seed range, B", "Tasks for A", "Tasks for B", "Tasks tied"]
    note = "Every seed has the same attempts here, on the tasks graded in all of them."
    return Table("table-3-seeds", "Contrasts by training seed (pp)", header, rows, 2, note)


def _held_out_first(document: Json) -> list[Json]:
    return sorted(document["contrasts"], key=lambda contrast: contrast["profile"] != "held_out")


def doubled(document: Json) -> Table:
    rows = [
        [
            pair(contrast) + _of_seeds(strict["seeds"]),
            _PROFILES[contrast["profile"]],
            number(k, 0),
            *_estimate(strict[part]),
        ]
        for contrast in document["contrasts"]
        if (strict := contrast["strict_pairs"])
        for part, k in (("half", strict["k"] // 2), ("whole", strict["k"]))
    ]
    header = ["Contrast", "Profile", "Attempts", *_ESTIMATE]
    note = "Both rows of a contrast use the same tasks: those with every attempt graded in both arms."
    return Table("table-4-strict-pairs", "Strict pairs, as the attempts double (pp)", header, rows, 2, note)


def _of_seeds(seeds: list[int]) -> str:
    return f" (seed{'s' * (len(seeds) > 1)} {listing(list(map(str, seeds)))})" if seeds else ""


def by_harness(document: Json) -> Table:
    absent = _absences(document)
    rows = [
        [
            pair(contrast),
            each["harness"],
            *_sides(each, absent, *((contrast[arm], each["harness"]) for arm in "ab")),
        ]
        for contrast in document["contrasts"]
        for each in contrast["by_harness"]
    ]
    header = ["A − B", "Harness", "Reading", "A (%)", "B (%)", *_ESTIMATE]
    rows = rows if len(document["harnesses"]) > 1 else []
    return Table("table-5-contrasts-by-harness", "Contrasts under each harness (pp)", header, rows, 3)


def harness_gains(document: Json) -> Table:
    absent, minimal = _absences(document), document["minimal"]
    rows = [
        [
            gain["arm"],
            gain["harness"],
            *_sides(gain, absent, (gain["arm"], gain["harness"]), (gain["arm"], minimal)),
        ]
        for gain in document["harness_gains"]
    ]
    header = ["Arm", "Harness", "Reading", "Solved (%)", f"Under {minimal} (%)", *_ESTIMATE]
    title = f"Gain of each harness over the same model under {minimal} (pp)"
    return Table("table-5-harness-gains", title, header, rows, 3)


def _absences(document: Json) -> dict[tuple[str, str], str]:
    unmeasurable = [level for level in document["levels"] if level["status"] == "not_measurable"]
    kinds = {"missing": document["missing_cells"], "not measurable": unmeasurable}
    return {(cell["arm"], cell["harness"]): kind for kind, cells in kinds.items() for cell in cells}


def _sides(estimate: Json, absent: dict[tuple[str, str], str], *cells: tuple[str, str]) -> list[str]:
    if why := [absent[cell] for cell in cells if cell in absent]:
        return [why[0], *[ABSENT] * (2 + len(_ESTIMATE))]
    return [reading(estimate), number(estimate["a_pct"]), number(estimate["b_pct"]), *_estimate(estimate)]


def ungraded(document: Json) -> Table:
    cases = {"zero_pp": "All 0", "one_pp": "All 1", "least_pp": "A 0, B 1", "most_pp": "A 1, B 0"}
    rows = [
        [
            *(pair(contrast), _PROFILES[contrast["profile"]], signed(contrast["delta_pp"])),
            *(signed(contrast["ungraded"][case]) for case in cases),
        ]
        for contrast in _held_out_first(document)
        if document["graded_episodes"] < document["planned_episodes"]
    ]
    header = ["A − B", "Profile", "Left out", *cases.values()]
    note = "The last two columns bound what grading those episodes could give."
    return Table(
        "ungraded-bounds", "Contrasts if the ungraded episodes had scored (pp)", header, rows, 2, note
    )
