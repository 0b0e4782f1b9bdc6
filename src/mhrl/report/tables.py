"""The documents as tables of plain text, which the terminal and the page both lay out."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from mhrl.report.text import (
    ABSENT,
    Json,
    bounds,
    count,
    declared_differences,
    dollars,
    number,
    pair,
    reading,
    signed,
)

STATUS = {"not_measurable": "not measurable", "no_common_tasks": "no common tasks"}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    """Empty for a list of facts."""
    rows: list[list[str]]
    text_columns: int = 1
    """How many columns on the left hold words. The rest hold numbers."""


def matrix(document: Json) -> Table:
    """Table 1: a row per arm, then the column means and the tasks of each column."""
    harnesses = document["harnesses"]
    header = _matrix_header(document)
    rows = [
        *_level_rows(document, "rate_pct"),
        ["Mean", *(number(document["column_means_pct"][harness]) for harness in harnesses)],
        ["Tasks", *(number(document["column_tasks"][harness], 0) for harness in harnesses)],
    ]
    if len(document["source_harnesses"]) > 1:
        header.append("Mean" if document["source_harnesses"] == harnesses else "Source mean")
        means = [*(number(document["row_means_pct"][arm]) for arm in document["arms"]), "", ""]
        rows = [[*row, mean] for row, mean in zip(rows, means, strict=True)]
    return Table("Solve rate (%)", header, rows)


def ratios(document: Json) -> str:
    harness, recipe = (
        "undefined" if document[key] is None else number(document[key])
        for key in ("harness_ratio", "recipe_ratio")
    )
    return f"Largest mean ÷ smallest: harness ratio {harness}, recipe ratio {recipe}."


def side_matrices(document: Json) -> Iterator[Table]:
    """The levels on the full roster, and the coverage, where they add something to the matrix."""
    if document["excluded_tasks"]:
        title = (
            f"Solve rate (%) with {count(document['excluded_tasks'], 'excluded task')} counted as unsolved"
        )
        yield Table(title, _matrix_header(document), _level_rows(document, "full_roster_pct"))
    if document["graded_episodes"] < document["planned_episodes"]:
        yield Table("Episodes graded (%)", _matrix_header(document), _level_rows(document, "coverage_pct"))


def _matrix_header(document: Json) -> list[str]:
    held_out = document["held_out"]
    return ["Arm", *(f"{name} (held-out)" if name == held_out else name for name in document["harnesses"])]


def _level_rows(document: Json, key: str) -> list[list[str]]:
    cells = {
        (level["arm"], level["harness"]): STATUS[level["status"]]
        if level[key] is None
        else number(level[key])
        for level in document["levels"]
    }
    return [
        [arm, *(cells.get((arm, harness), "missing") for harness in document["harnesses"])]
        for arm in document["arms"]
    ]


def contrast_tables(document: Json) -> Iterator[tuple[Table, list[Json]]]:
    """Table 3, the held-out profile first, each with the contrasts of its rows."""
    titles = {
        "held_out": f"Contrasts on the held-out harness, {document['held_out']} (pp)",
        "source": "Contrasts on the source harnesses (pp)" if document["held_out"] else "Contrasts (pp)",
    }
    header = ["Contrast", "Reading", "Δ", "95% interval", "MDE", "Tasks"]
    for profile, title in titles.items():
        if contrasts := [contrast for contrast in document["contrasts"] if contrast["profile"] == profile]:
            yield Table(title, header, [_contrast_row(row, document) for row in contrasts], 2), contrasts


def _contrast_row(contrast: Json, document: Json) -> list[str]:
    remarks = [declared_differences(contrast)] if contrast["arm_differences"] else []
    if contrast["profile"] == "source" and contrast["harnesses"] not in ([], document["source_harnesses"]):
        remarks.append(f"{', '.join(contrast['harnesses'])} only")
    return [
        pair(contrast) + (f" ({'; '.join(remarks)})" if remarks else ""),
        reading(contrast),
        signed(contrast["delta_pp"]),
        bounds(contrast) + ("*" if contrast["interval"] == "adjusted_t" else ""),
        number(contrast["mde_pp"]),
        number(contrast["tasks"], 0),
    ]


def usage_tables(document: Json) -> list[Table]:
    priced = any(cell["cost_usd"] is not None for cell in document["usage"])
    header = ["Arm", "Harness", "Calls", "Prompt tokens", "Sampled tokens", "Minutes", *["Cost"] * priced]
    rows = [
        [
            *(cell["arm"], cell["harness"]),
            *(number(cell[name], 0) for name in ("calls", "prompt_tokens", "sampled_tokens")),
            number(cell["seconds"] / 60, 1),
            *[dollars(cell["cost_usd"])] * priced,
        ]
        for cell in document["usage"]
    ]
    return [Table("Usage, summed over each cell's episodes", header, rows, 2)] if rows else []


def run_tables(run: Json) -> list[Table]:
    """What made the numbers: the corpus and the harnesses, and Table 7."""
    training = [_training_row(checkpoint) for checkpoint in run.get("training", [])]
    header = ["Arm", "Steps", "Groups", "Mixed %", "Adv. RMS", "Zero %", "ESS", "bf16 changed %"]
    tables = [Table("Provenance", [], list(_provenance(run)), 2), Table("Training", header, training)]
    return [table for table in tables if table.rows]


def _provenance(run: Json) -> Iterator[list[str]]:
    if run.get("source_harnesses"):
        yield ["Experience from", ", ".join(run["source_harnesses"])]
    if run.get("harness_versions"):
        yield [
            "Harness versions",
            ", ".join(f"{name} {pin}" for name, pin in run["harness_versions"].items()),
        ]
    if run.get("runtime"):
        images = len(run["image_digests"])
        pinned = f", on {count(images, 'image')} whose digests are in report.json" if images else ""
        yield ["Sandboxes", run["runtime"] + pinned]
    for arm, fields in run.get("endpoint_fields", {}).items():
        sent = [f"{name} = {json.dumps(value)}" for name, value in fields.items()]
        yield [
            f"{arm} samples by",
            ", with ".join(["its server's defaults", *[", ".join(sent)] * bool(sent)]),
        ]
    if run.get("spent_usd") is not None:
        yield ["Spent", f"at most {dollars(run['spent_usd'])}, with probes and episodes that were cut short"]
    if manifest := run.get("manifest"):
        yield ["Manifest", f"{manifest['key']}, collected by {manifest['collector']}"]
        for label, prefix in (("Collected", ""), ("Kept (mixed outcomes)", "kept_")):
            episodes, tasks = manifest[f"{prefix}episodes"], manifest[f"{prefix}tasks"]
            yield [label, f"{count(episodes, 'episode')} on {count(tasks, 'task')}"]
        yield [
            "Calls",
            f"{manifest['calls']:,}; {count(manifest['episodes_without_calls'], 'episode')} made none; "
            f"{manifest['untrained_calls']:,} more were side calls, constrained or undelivered",
        ]
        yield ["Longest call", f"{manifest['longest_call_tokens']:,} tokens, trained whole"]
        yield ["Tokens", f"{manifest['tokens']:,}, of which {manifest['distinct_tokens']:,} are distinct"]
        rates = ", ".join(f"{name} {number(rate, 1)}%" for name, rate in manifest["solve_pct"].items())
        yield ["Solved in collection", rates]
    if any(checkpoint.get("layout") == "rows" for checkpoint in run.get("training", [])):
        yield ["Replay", "in rows, which is slower: tree attention would be wrong for this model"]
    for arm, difference in run.get("arm_differences", {}).items():
        yield [f"{arm} also differs", difference]


def _training_row(checkpoint: Json) -> list[str]:
    details = [checkpoint["rule"] or "SFT"] if checkpoint["rule"] != checkpoint["arm"] else []
    if checkpoint["seed"] is not None:
        details.append(f"seed {checkpoint['seed']}")
    if checkpoint.get("round"):
        details.append(f"round {checkpoint['round']}")
    audit = checkpoint["audit"] or {}
    return [
        checkpoint["arm"] + (f" ({', '.join(details)})" if details else ""),
        number(checkpoint["steps"], 0),
        number(audit.get("groups"), 0),
        number(audit.get("nonzero_variance_pct"), 1),
        number(audit.get("rms"), 3),
        number(audit.get("zero_pct"), 1),
        number(checkpoint["ess"], 3),
        number(checkpoint["changed_in_bf16_pct"], 1),
    ]


def omission_tables(run: Json) -> list[Table]:
    """Every task and episode that the numbers leave out, with the reason."""
    tables = []
    for title, key, fields in (
        ("Excluded tasks", "excluded_tasks", ["task", "set", "reason"]),
        ("Quarantined episodes", "quarantined", ["arm", "harness", "task", "attempt", "reason"]),
    ):
        if entries := run.get(key):
            rows = [
                [ABSENT if entry[name] is None else str(entry[name]) for name in fields] for entry in entries
            ]
            tables.append(
                Table(f"{title} ({len(rows):,})", [name.title() for name in fields], rows, len(fields))
            )
    return tables


def credit_tables(document: Json) -> list[Table]:
    audit, identity = document["audit"], document["identity"]
    boundary = (
        " × ".join(document["group"]) if document["group"] else "task (the rule's own groups are unknown)"
    )
    signal = [
        ["Groups", f"{audit['groups']:,}, one per {boundary}"],
        ["Groups with mixed rewards (%)", number(audit["nonzero_variance_pct"], 1)],
        ["Advantage RMS", number(audit["rms"], 3)],
        ["Zero advantages (%)", number(audit["zero_pct"], 1)],
    ]
    probe = [["Probe", f"undefined: {identity['undefined']}"]]
    if identity["undefined"] is None:
        probe = [
            ["Out-of-fold accuracy (%)", number(identity["accuracy_pct"])],
            ["With shuffled labels (%)", number(identity["null_pct"])],
            ["Excess (pp)", signed(identity["excess_pp"])],
            [f"95% interval ({identity['interval']})", bounds(identity)],
        ]
    harnesses = [
        [
            row["harness"],
            number(row["episodes"], 0),
            number(row["solve_pct"], 1),
            signed(row["mean_advantage"]),
        ]
        for row in document["harnesses"]
    ]
    return [
        Table("Signal audit", [], signal, 2),
        Table(
            "Harness identity (linear probe)",
            [],
            [*probe, ["Slope on solve rate", signed(identity["slope"])]],
            2,
        ),
        Table("Kept episodes", ["Harness", "Episodes", "Solved %", "Mean advantage"], harnesses),
    ]
