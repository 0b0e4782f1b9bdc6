"""Figures with one estimate to a row: Figure 3 and the forest plot."""

from mhrl.report.figures.canvas import ACCENT, INK, ROW, RULE, SOFT, Canvas, Scale, label, widest
from mhrl.report.tables.contrasts import profile_title
from mhrl.report.tables.signal import named_identities
from mhrl.report.text import Json, bounds, number, partial_profile, reading, signed

_PLOT_WIDTH = 230


def held_out_and_identity(document: Json) -> Canvas | None:
    """The paper cuts the axis of its first panel short. This one starts at zero."""
    held_out = document["held_out"]
    levels = [
        cell for cell in document["levels"] if cell["harness"] == held_out and cell["rate_pct"] is not None
    ]
    probes = [(label(name), probe) for name, probe in named_identities(document) if not probe["undefined"]]
    if not levels and not probes:
        return None
    mdes = [
        each["mde_pp"] for each in document["contrasts"] if each["profile"] == "held_out" and each["tasks"]
    ]
    caption = [
        *["(a) Solve rate under the held-out harness."] * bool(levels),
        *["The ruler is the smallest difference that its most precise contrast can detect."] * bool(mdes),
        *["(b) Harness identity by the linear probe, above its null, with 95% intervals."] * bool(probes),
    ]
    canvas, top = Canvas("figure-3-held-out-and-identity", " ".join(caption)), 0.0
    left = widest([*(label(cell["arm"]) for cell in levels), *(name for name, _ in probes), "MDE"]) + 8
    if levels:
        rates = [cell["rate_pct"] for cell in levels]
        ruler = [min(rates), min(rates) + min(mdes)] if mdes else []
        scale = Scale.over([0, *rates, *ruler], left, left + _PLOT_WIDTH)
        title = f"(a) Solve rate (%) under {label(held_out)}"
        middles, top = _frame(
            canvas, title, scale, top, [label(cell["arm"]) for cell in levels] + ["MDE"] * bool(mdes)
        )
        for y, rate in zip(middles, rates, strict=False):
            canvas.box(left, y - 4.5, scale(rate) - left, 9, ACCENT)
            canvas.text(scale.stop + 8, y, number(rate))
        if ruler:
            canvas.line([scale(end) for end in ruler], [middles[-1]] * 2, INK, 2)
            canvas.text(scale.stop + 8, middles[-1], f"{number(min(mdes))} pp")
    if probes:
        rows = [(name, probe | {"delta_pp": probe["excess_pp"]}) for name, probe in probes]
        _intervals(canvas, "(b) Harness identity in the advantage (pp)", _around(rows, left), top, rows)
    return canvas


def forest(document: Json) -> Canvas | None:
    rows = [(_name(contrast), contrast) for contrast in document["contrasts"] if contrast["tasks"]]
    if not rows:
        return None
    canvas = Canvas(
        "forest",
        "Each contrast with its 95% interval, and as a thin line its Bonferroni interval. A hollow dot "
        "marks an interval that holds zero.",
    )
    scale, top = _around(rows, widest(name for name, _ in rows) + 8), 0.0
    for profile in ("held_out", "source"):
        if chosen := [row for row in rows if row[1]["profile"] == profile]:
            top = _intervals(
                canvas, f"Difference (pp) {label(profile_title(document, profile))}", scale, top, chosen
            )
    return canvas


def _name(contrast: Json) -> str:
    only = partial_profile(contrast)
    return f"{label(contrast['a'])} − {label(contrast['b'])}" + f" ({label(only)})" * bool(only)


def _around(rows: list[tuple[str, Json]], left: float) -> Scale:
    ends = [each.get("bonferroni", each)[end] for _, each in rows for end in ("low_pp", "high_pp")]
    return Scale.over([0, *ends], left, left + _PLOT_WIDTH, 6)


def _intervals(canvas: Canvas, title: str, scale: Scale, top: float, rows: list[tuple[str, Json]]) -> float:
    middles, bottom = _frame(canvas, title, scale, top, [name for name, _ in rows])
    for y, (_, estimate) in zip(middles, rows, strict=True):
        clear = reading(estimate) != "unclear"
        colour = ACCENT if clear else SOFT
        for interval, width in ((estimate.get("bonferroni"), 0.6), (estimate, 2)):
            if interval:
                canvas.line([scale(interval["low_pp"]), scale(interval["high_pp"])], [y, y], colour, width)
        canvas.dot(scale(estimate["delta_pp"]), y, colour, clear)
        canvas.text(scale.stop + 8, y, f"{signed(estimate['delta_pp'])}  {bounds(estimate)}")
    return bottom


def _frame(
    canvas: Canvas, title: str, scale: Scale, top: float, names: list[str]
) -> tuple[list[float], float]:
    """A panel's title, names and grid. Returns the middle of each row, and where the next panel starts."""
    canvas.text(0, top + ROW / 2, title, bold=True)
    first, last = top + 1.25 * ROW, top + (1.25 + len(names)) * ROW
    for x, text in scale.labels():
        canvas.line([x, x], [first, last], INK if text == "0" else RULE)
        canvas.text(x, last + ROW / 2, text, "center", SOFT)
    middles = [first + (index + 0.5) * ROW for index in range(len(names))]
    for y, name in zip(middles, names, strict=True):
        canvas.text(scale.start - 8, y, name, "right")
    return middles, last + 1.75 * ROW
