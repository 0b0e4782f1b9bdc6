"""The plan document in a terminal."""

from collections.abc import Iterator
from typing import Any

import polars as pl
from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from mhrl.report.plan import LEAST_GAIN
from mhrl.report.text import count, listing, number, printable


def plan_view(document: dict[str, Any]) -> RenderableType:
    blocks: list[RenderableType] = [Text(printable(sentence)) for sentence in _answer(document)]
    if document["recommended"] == "allocated":
        blocks.append(_spending(document["attempts"]))
    blocks += [Text(note, style="dim") for note in _notes(document)]
    title = Text(f"Plan: {document['recommended']} attempts", style="bold")
    return Group(title, *(part for block in blocks for part in (Text(), block)))


def _answer(plan: dict[str, Any]) -> Iterator[str]:
    each = f"{count(plan['budget_attempts'], 'attempt')} at every task"
    reach = (
        f"a difference of {number(plan['mde_pp'])} pp (the MDE)" if plan["mde_pp"] <= 100 else "no difference"
    )
    yield (
        f"Two arms on {count(len(plan['attempts']), 'task')} under {listing(plan['harnesses'])}, with "
        f"{count(plan['budget_episodes'], 'episode')} in all, would detect {reach} 80% of the time."
    )
    pilot = f" once the pilot's {count(plan['pilot_episodes'], 'episode')} are paid for"
    pilot = pilot if plan["pilot_episodes"] else ""
    if plan["recommended"] == "allocated":
        uniform = number(plan["uniform_mde_pp"])
        yield f"That is with the attempts below{pilot}. With {each} it is {uniform} pp."
    elif plan["too_few_earlier"]:
        yield f"Make {each}. One earlier outcome per task cannot show which tasks vary."
        yield _pilot(plan["new_pilot"])
    elif plan["allocated_mde_pp"] is None:
        yield f"Make {each}. Less than one attempt per task is left{pilot}."
    else:
        yield (
            f"Make {each}. Allocation would give {number(plan['allocated_mde_pp'])} pp{pilot}, "
            f"which is not {LEAST_GAIN:.0%} better."
        )


def _pilot(pilot: dict[str, Any] | None) -> str:
    if pilot is None:
        return "This budget has no room for a pilot."
    return (
        f"The best pilot, of {pilot['attempts']} attempts per task, would take "
        f"{count(pilot['episodes'], 'episode')} of the budget and give about {number(pilot['mde_pp'])} pp, "
        f"so it {'may' if pilot['pays'] else 'would not'} pay."
    )


def _spending(attempts: dict[str, int]) -> Table:
    """Tasks in bands of 1, 2–3, 4–7 and so on, so that any budget fits a screen."""
    k = pl.col("k")
    bands = (
        pl.DataFrame({"task": list(attempts), "k": list(attempts.values())})
        .sort("k", descending=True, maintain_order=True)
        .group_by(band=k.bitwise_leading_zeros(), maintain_order=True)
        .agg(pl.col("task").first(), least=k.min(), most=k.max(), tasks=pl.len())
    )
    figures = (Column(name, justify="right") for name in ("Attempts", "Tasks"))
    table = Table(*figures, Column("Such as", overflow="fold"), box=box.SIMPLE_HEAD, show_edge=False)
    for _, task, least, most, tasks in bands.iter_rows():
        table.add_row(f"{least}–{most}" if most > least else str(most), f"{tasks:,}", Text(printable(task)))
    return table


def _notes(plan: dict[str, Any]) -> Iterator[str]:
    yield (
        f"The forecast rests on {count(plan['earlier_episodes'], 'episode')}. "
        "Earlier episodes must stay out of the new estimate."
    )
    if plan["unseen_tasks"]:
        yield f"With no earlier outcome, and so taken as typical: {count(plan['unseen_tasks'], 'task')}."
    if plan["interaction_pp"] is None:
        yield (
            "No two earlier checkpoints have repeated attempts at the same tasks, so the forecast takes the "
            "arms to find the same tasks easy. If they do not, the MDE is larger."
        )
    if len(plan["harnesses"]) > 1:
        yield "Each task's attempts are made under every harness, and the MDE is of their mean."
    yield "--json gives the attempts of each task."
