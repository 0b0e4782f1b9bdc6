"""Figure 4: what each arm's turns did inside each harness."""

import itertools

from mhrl.report.figures.canvas import COLOURS, ROW, SOFT, Canvas, label, widest
from mhrl.report.tables.actions import NAMES
from mhrl.report.text import Json, number

_BAR_WIDTH = 300


def composition(document: Json) -> Canvas | None:
    if not (actions := document["actions"]):
        return None
    baseline = document["baseline"]
    canvas = Canvas(
        "figure-4-actions",
        "The share of turns by primary action, as a mean over tasks. On the right is each arm's "
        f"Jensen–Shannon divergence from {baseline} under the same harness, in bits.",
    )
    divergence = {
        (arm, shift["harness"]): shift["jsd_bits"]
        for shift in actions["between_arms"]
        for arm, other in itertools.permutations([shift["a"], shift["b"]])
        if other == baseline
    }
    left = widest(label(cell["arm"]) for cell in actions["shares"]) + 14
    y = canvas.legend(left, ROW / 2, _BAR_WIDTH, NAMES.values())
    for harness, cells in itertools.groupby(actions["shares"], lambda cell: cell["harness"]):
        canvas.text(0, y := y + ROW, label(harness), bold=True)
        for cell in cells:
            canvas.text(left - 6, y := y + ROW - 2, label(cell["arm"]), "right")
            x = left
            for share, colour in zip(cell["primary_pct"].values(), COLOURS, strict=True):
                if share:
                    canvas.box(x, y - 4.5, _BAR_WIDTH * share / 100, 9, colour)
                x += _BAR_WIDTH * share / 100
            if (cell["arm"], harness) in divergence:
                canvas.text(x + 6, y, number(divergence[cell["arm"], harness], 4), colour=SOFT)
    for share in range(0, 101, 25):
        canvas.text(left + _BAR_WIDTH * share / 100, y + ROW, f"{share}%", "center", SOFT)
    return canvas
