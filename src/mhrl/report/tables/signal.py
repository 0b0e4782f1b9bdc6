"""Tables of what a credit rule gave the trainer."""

from mhrl.report.tables.table import Table
from mhrl.report.text import Json, bounds, number, signed


def audit(document: Json) -> Table:
    """A run has a row for each checkpoint, and a corpus from elsewhere one for each rule."""
    untrained = {"seed": None, "steps": None, "ess": None, "changed_in_bf16_pct": None}
    checkpoints = (document["run"] or {}).get("training") or [untrained | s for s in document["signals"]]
    header = ["Arm", "Steps", "Groups", "Mixed %", "Adv. RMS", "Zero %", "ESS", "bf16 changed %"]
    note = (
        "Mixed is the share of groups whose rewards differ, and zero the share of kept episodes with no "
        "advantage. ESS is the effective-sample-size share of the replay. bf16 changed is the share of "
        "weights that still differ from the start once rounded to bf16."
    )
    return Table(
        "table-7-signal-audit", "Training signal", header, list(map(_training_row, checkpoints)), 1, note
    )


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


def identity(document: Json) -> Table:
    return _identity(named_identities(document))


def named_identities(document: Json) -> list[tuple[str, Json]]:
    """A name has a seed only if the arm's other seeds had other advantages."""
    named, arms = [], [(signal["arm"], signal["round"]) for signal in document["signals"]]
    for signal in document["signals"]:
        apart = arms.count((signal["arm"], signal["round"])) > 1
        details = [f"seed {seed}" for seed in signal["seeds"] if apart]
        details += [f"round {signal['round']}"] * bool(signal["round"])
        named.append((", ".join([signal["arm"], *details]), signal["identity"]))
    return named


def _identity(identities: list[tuple[str, Json]]) -> Table:
    rows = [
        [
            *(name, kind, number(probe["accuracy_pct"]), number(probe["null_pct"])),
            *(signed(probe["excess_pp"]), bounds(probe), signed(probe["slope"])),
        ]
        for kind in ("linear", "binned")
        for name, linear in identities
        for probe in [linear.get(kind, linear)]
    ]
    header = ["Advantages", "Probe", "Accuracy (%)", "Null (%)", "Excess (pp)", "95% interval", "Slope"]
    reasons = dict.fromkeys(linear["undefined"] for _, linear in identities if linear["undefined"])
    note = (
        "Accuracy is how often a probe names an episode's harness from its advantage alone, out of fold. "
        "Null is the same with harnesses shuffled within each task. The linear probe matches the paper's. "
        "The binned one also reads zeros and offsets."
    ) + "".join(f" A dash means that the probe is undefined: {reason}." for reason in reasons)
    return Table("table-9-harness-identity", "Harness identity in the advantage", header, rows, 2, note)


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
        Table("audit", "Signal audit", [], signal, 2),
        _identity([(document["rule"], identity)]),
        Table("kept", "Kept episodes", ["Harness", "Episodes", "Solved %", "Mean advantage"], harnesses),
    ]
