"""How to read the report: its methods and its caveats."""

from collections.abc import Iterator

from mhrl.analysis.intervals import BOOTSTRAP_FROM
from mhrl.report.text import Json, count, listing


def notes(document: Json) -> list[str]:
    return [*_interval_notes(document), *_cell_notes(document), *_declaration_notes(document)]


def _interval_notes(document: Json) -> Iterator[str]:
    methods = [contrast["interval"] for contrast in document["contrasts"] if contrast["tasks"]]
    if not methods:
        return
    yield (
        "A contrast is the mean per-task difference over the tasks graded in both arms. It reads unclear if "
        "its interval holds zero. MDE is the smallest true difference that it would detect 80% of the time."
    )
    if "bootstrap" in methods:
        yield "An unmarked interval is a percentile bootstrap over tasks."
    if "adjusted_t" in methods:
        yield (
            "* marks a t interval whose bounds each allow for one difference that was not seen. Fewer than "
            f"{BOOTSTRAP_FROM} tasks depart from the most common difference there, too few for a bootstrap."
        )
    if len(methods) > 1:
        yield (
            "Between equal arms, about 1 in 20 of the 95% intervals excludes zero by chance. A Bonferroni "
            "interval allows for the other contrasts on its profile: for a declared one, the other "
            "declared ones."
        )
    if any(len(seeds) > 1 for seeds in document["seeds"].values()):
        yield (
            "The seeds of an arm are pooled per task. Intervals cover the choice of tasks and attempts, and "
            "not how another training seed would turn out."
        )


def _cell_notes(document: Json) -> Iterator[str]:
    def named(cells: list[Json]) -> str:
        return listing([f"{cell['arm']} under {cell['harness']}" for cell in cells])

    levels = document["levels"]
    for reason in dict.fromkeys(level["reason"] for level in levels if level["reason"]):
        yield f"Not measurable: {named([level for level in levels if level['reason'] == reason])}. {reason}"
    if any(level["reason"] for level in levels):
        yield "Such a cell has no score, not even 0%, and enters no mean, ratio or contrast."
    if document["missing_cells"]:
        yield f"Missing, with no episodes in the table: {named(document['missing_cells'])}."
    if document["ragged"]:
        yield (
            "The matrix has gaps, so its means and ratios average different cells and mix the effect of the "
            "arm with that of the harness. Compare arms by their contrasts, which use shared harnesses "
            "only."
        )
    for harness, common in document["column_tasks"].items():
        most = max(level["own_tasks"] for level in levels if level["harness"] == harness)
        if common < most:
            yield (
                f"The {harness} column uses the {count(common, 'task')} graded in all its arms, of up to "
                f"{most:,} in one arm."
            )


def _declaration_notes(document: Json) -> Iterator[str]:
    for a, b in document["declared_contrasts"]:
        if not {a, b} <= set(document["arms"]):
            yield f"{a} − {b} was declared in advance, but one of its arms has since left the study."
