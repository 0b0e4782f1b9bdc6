"""Figure 2: every arm under every source harness."""

from matplotlib import colormaps

from mhrl.report.figures.canvas import INK, ROW, SOFT, Canvas, label, widest
from mhrl.report.tables.levels import matrix as matrix_table
from mhrl.report.text import Json, Number

_CELL_HEIGHT = 20


def matrix(document: Json) -> Canvas | None:
    """Its cells are Table 1's."""
    means, table = document["column_means_pct"], matrix_table(document)
    harnesses = sorted(document["source_harnesses"], key=lambda name: (means[name] is None, means[name]))
    if not harnesses:
        return None
    canvas = Canvas(
        "figure-2-matrix",
        "Solve rate (%) of each arm under each source harness. Harnesses are ordered by their mean, and the "
        "shade follows the number.",
    )
    places = [1 + document["harnesses"].index(name) for name in harnesses]
    shown = table.select([0, *places, *[-1] * (len(harnesses) > 1)])
    header, *rows = [[label(row[0]), *row[1:]] for row in (list(map(label, shown.header)), *shown.rows[:-1])]
    levels = [
        cell.values[0] for row in rows[:-1] for cell in row[1 : 1 + len(places)] if isinstance(cell, Number)
    ]
    highest, left = max(levels, default=0) or 1, widest(row[0] for row in rows) + 6
    for index, row in enumerate(rows):
        canvas.text(left - 6, ROW + (index + 0.5) * _CELL_HEIGHT, row[0], "right")
    for column, cells in enumerate(list(zip(header, *rows, strict=True))[1:]):
        width = max(56, widest(cells) + 12)
        canvas.text(left + width / 2, ROW / 2, cells[0], "center")
        for index, cell in enumerate(cells[1:]):
            top, colour = ROW + index * _CELL_HEIGHT, SOFT
            if isinstance(cell, Number) and column < len(places) and index < len(rows) - 1:
                shade = 0.06 + 0.8 * cell.values[0] / highest
                canvas.box(left + 0.5, top + 0.5, width - 1, _CELL_HEIGHT - 1, colormaps["Blues"](shade))
                colour = "white" if shade > 0.62 else INK
            canvas.text(left + width / 2, top + _CELL_HEIGHT / 2, cell, "center", colour)
        left += width
    return canvas
