"""Training curves."""

from mhrl.report.curves import TITLES
from mhrl.report.figures.canvas import COLOURS, ROW, SOFT, Canvas, Scale, label
from mhrl.report.text import Json

_ACROSS, _WIDTH, _HEIGHT, _AXIS = 3, 165, 100, 46


def curves(document: Json, *, warm_start: bool) -> Canvas | None:
    """An arm has one colour, and a line for each seed."""
    training = (document["run"] or {}).get("training", [])
    checkpoints = [each for each in training if each.get("curves") and (each["rule"] is None) == warm_start]
    if not checkpoints:
        return None
    arms = list(dict.fromkeys(each["arm"] for each in checkpoints))
    canvas = Canvas("curves-arms", "The arms, by optimizer step. Each seed has a line.")
    if warm_start:
        canvas = Canvas("curves-warm-start", "The warm start, by optimizer step.")
    top = canvas.legend(_AXIS, ROW / 2, _ACROSS * _WIDTH - _AXIS, map(label, arms))
    charts = {title: lines for name, title in TITLES.items() if (lines := _lines(checkpoints, name))}
    for index, (title, lines) in enumerate(charts.items()):
        left, y = index % _ACROSS * _WIDTH + _AXIS, top + index // _ACROSS * _HEIGHT + ROW
        canvas.text(left, y, title)
        steps, values = ([point[axis] for _, line in lines for point in line] for axis in (0, 1))
        across = Scale([0, max(steps)], left, left + _WIDTH - _AXIS - 8)
        up = Scale.over(values, y + _HEIGHT - 2.25 * ROW, y + ROW, 3)
        for height, text in up.labels():
            canvas.line([across.start, across.stop], [height] * 2)
            canvas.text(left - 4, height, text, "right", SOFT)
        for (x, text), align in zip(across.labels(), ("left", "right"), strict=True):
            canvas.text(x, up.start + 0.6 * ROW, text, align, SOFT)
        for arm, line in lines:
            xs, ys = [across(step) for step, _ in line], [up(value) for _, value in line]
            colour = COLOURS[arms.index(arm) % len(COLOURS)]
            if len(line) > 1:
                canvas.line(xs, ys, colour, 0.9)
            else:
                canvas.dot(xs[0], ys[0], colour)
    return canvas


def _lines(checkpoints: list[Json], name: str) -> list[tuple[str, list[tuple[float, float]]]]:
    lines = []
    for each in checkpoints:
        points = zip(each["curves"]["step"], each["curves"][name], strict=True)
        if known := [(step, value) for step, value in points if value is not None]:
            lines.append((each["arm"], known))
    return lines
