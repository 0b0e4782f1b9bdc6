"""Tables of what made the numbers."""

import json
from collections.abc import Iterator

from mhrl.report.tables.table import Table
from mhrl.report.text import ABSENT, Json, count, dollars, number

_ROLES = {"train": "Training pool", "sft": "SFT corpus", "rl": "RL manifest", "eval": "Evaluation pool"}


def versions(document: Json) -> Table:
    run = document["run"] or {}
    rows = [[name, "harness", release] for name, release in run.get("harness_versions", {}).items()]
    rows += [[name, "software", ", then ".join(seen)] for name, seen in run.get("versions", {}).items()]
    return Table("table-6-versions", "Version pins", ["Component", "Kind", "Version"], rows, 3)


def task_sets(document: Json) -> Table:
    """Outcomes from elsewhere show only their sizes."""
    manifests = [{"role": "rl", **signal} for signal in document["signals"][:1]]
    evaluated = {"role": "eval", "tasks": document["tasks"]}
    rows = [
        [
            *(_ROLES[each["role"]], each.get("source", ABSENT)),
            *(number(each.get(size), 0) for size in ("tasks", "episodes", "calls")),
        ]
        for each in (document["run"] or {}).get("task_sets", [*manifests, evaluated])
    ]
    return Table("table-8-task-sets", "Task sets", ["Set", "Source", "Tasks", "Episodes", "Calls"], rows, 2)


def usage(document: Json) -> Table:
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
    return Table("usage", "Usage, summed over each cell's episodes", header, rows, 2)


def provenance(document: Json) -> Table:
    return Table("provenance", "Provenance", [], list(_provenance(document["run"] or {})), 2)


def _provenance(run: Json) -> Iterator[list[str]]:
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
    for harness, how in (run.get("allocation") or {}).items():
        yield [
            f"Attempts under {harness}",
            f"{how['least']} to {how['most']} per task, {how['mean']:g} on average, allocated from "
            f"{count(how['earlier_episodes'], 'earlier episode')} in {how['source']}",
        ]
