"""Tables of solve rates."""

from statistics import fmean

from mhrl.report.tables.table import Table
from mhrl.report.text import Json, count, number

_STATUS = {"not_measurable": "not measurable", "no_common_tasks": "no common tasks"}


def matrix(document: Json) -> Table:
    """A row per arm, then the column means and the tasks of each column."""
    harnesses, header = document["harnesses"], _header(document)
    rows = [
        *_level_rows(document, "rate_pct"),
        ["Mean", *(number(document["column_means_pct"][harness]) for harness in harnesses)],
        ["Tasks", *(number(document["column_tasks"][harness], 0) for harness in harnesses)],
    ]
    if len(document["source_harnesses"]) > 1:
        header.append("Mean" if document["source_harnesses"] == harnesses else "Source mean")
        means = [*(number(document["row_means_pct"][arm]) for arm in document["arms"]), "", ""]
        rows = [[*row, mean] for row, mean in zip(rows, means, strict=True)]
    harness, recipe = (
        "undefined" if document[key] is None else number(document[key])
        for key in ("harness_ratio", "recipe_ratio")
    )
    ratios = f"Largest mean ÷ smallest: harness ratio {harness}, recipe ratio {recipe}."
    ratios += " With gaps in the matrix, the means are over different cells." * document["ragged"]
    return Table("table-1-solve-rates", "Solve rate (%)", header, rows, note=ratios)


def full_roster(document: Json) -> Table:
    title = f"Solve rate (%) with {count(document['excluded_tasks'], 'excluded task')} counted as unsolved"
    rows = _level_rows(document, "full_roster_pct") if document["excluded_tasks"] else []
    return Table("full-roster", title, _header(document), rows)


def _header(document: Json) -> list[str]:
    held_out = document["held_out"]
    return ["Arm", *(f"{name} (held-out)" if name == held_out else name for name in document["harnesses"])]


def _level_rows(document: Json, key: str) -> list[list[str]]:
    cells = {
        (level["arm"], level["harness"]): _STATUS[level["status"]]
        if level[key] is None
        else number(level[key])
        for level in document["levels"]
    }
    return [
        [arm, *(cells.get((arm, harness), "missing") for harness in document["harnesses"])]
        for arm in document["arms"]
    ]


def by_attempts(document: Json) -> Table:
    """Under the held-out harness, or with none under every harness."""
    harnesses = [document["held_out"]] if document["held_out"] else document["harnesses"]
    levels = [level for level in document["attempt_levels"] if level["harness"] in harnesses]
    budgets = sorted({level["k"] for level in levels})
    rate = {(each["harness"], each["arm"], each["seed"], each["k"]): each["rate_pct"] for each in levels}
    tasks = {(level["harness"], level["k"]): level["tasks"] for level in levels}
    seeds = {key[:3]: None for key in rate}
    rows = []
    for harness in harnesses:
        for arm in document["arms"]:
            own = [seed for seed in [None, *document["seeds"].get(arm, [])] if (harness, arm, seed) in seeds]
            lines = {
                _checkpoint(arm, seed): [rate.get((harness, arm, seed, k)) for k in budgets] for seed in own
            }
            if len(own) > 1:
                whole = [None if None in column else column for column in zip(*lines.values(), strict=True)]
                lines[f"{arm}, mean of seeds"] = [column and fmean(column) for column in whole]
                lines[f"{arm}, seed range"] = [column and max(column) - min(column) for column in whole]
            rows += [[name, harness, *map(number, values)] for name, values in lines.items()]
        rows.append(["Tasks", harness, *(number(tasks.get((harness, k)), 0) for k in budgets)])
    seeded = any(len(each) > 1 for each in document["seeds"].values())
    return Table(
        "table-2-levels-by-attempts",
        f"{'Held-out solve' if document['held_out'] else 'Solve'} rate (%) by attempts and seed",
        ["Checkpoint", "Harness", *(f"avg@{k}" for k in budgets)],
        rows if levels and (document["held_out"] or seeded or len(budgets) > 1) else [],
        2,
        "avg@k uses the first k attempts, on the tasks graded in every checkpoint that has as many.",
    )


def _checkpoint(arm: str, seed: int | None) -> str:
    return arm if seed is None else f"{arm}, seed {seed}"
