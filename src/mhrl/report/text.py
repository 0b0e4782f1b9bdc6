"""How numbers and names are written, in sentences and in tables alike."""

from collections.abc import Sequence
from typing import Any, Self

Json = dict[str, Any]

ABSENT = "–"


class Number(str):
    """A figure or an interval as it is shown. It keeps its values, which a CSV file gives in its place."""

    values: tuple[float, ...]

    def __new__(cls, text: str, *values: float) -> Self:
        shown = super().__new__(cls, text)
        shown.values = values
        return shown


def number(value: float | None, digits: int = 2) -> str:
    return ABSENT if value is None else Number(f"{value:,.{digits}f}", value)


def dollars(value: float | None) -> str:
    return ABSENT if value is None else Number(f"${value:,.{2 if value >= 1 else 4}f}", value)


def signed(value: float | None) -> str:
    """With its sign, which a value too small to show keeps: +0.00 is above zero and 0.00 is zero."""
    if value is None:
        return ABSENT
    return Number(f"{value:+.2f}".replace("-", "−") if value else "0.00", value)


def bounds(estimate: Json) -> str:
    """A star marks the interval for small samples."""
    low, high = estimate["low_pp"], estimate["high_pp"]
    star = "*" * (estimate.get("interval") == "adjusted_t")
    return ABSENT if low is None else Number(f"[{signed(low)}, {signed(high)}]{star}", low, high)


def reading(estimate: Json) -> str:
    """What an interval allows us to say. One that touches zero is neither a gain nor an absence."""
    if estimate["low_pp"] is None:
        return "no pairs"
    if estimate["low_pp"] > 0:
        return "higher"
    return "lower" if estimate["high_pp"] < 0 else "unclear"


def pair(contrast: Json) -> str:
    return f"{contrast['a']} − {contrast['b']}"


def declared_differences(contrast: Json) -> str:
    return "; ".join(f"{arm} also differs: {how}" for arm, how in contrast["arm_differences"].items())


def partial_profile(contrast: Json) -> str:
    partly = 0 < len(contrast["harnesses"]) < len(contrast["by_harness"])
    return f"{', '.join(contrast['harnesses'])} only" * partly


def qualified(contrast: Json, *remarks: str) -> str:
    """The pair, with whatever keeps it from being a like-for-like comparison on the whole profile."""
    remarks += (declared_differences(contrast), partial_profile(contrast))
    return pair(contrast) + (f" ({'; '.join(filter(None, remarks))})" if any(remarks) else "")


def count(amount: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{amount:,} {noun}{'' if amount == 1 else plural}"


def listing(names: Sequence[str], most: int = 6) -> str:
    shown = [*names[:most], f"{len(names) - most} more"] if len(names) > most else list(names)
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"


def printable(text: str) -> str:
    """Control and direction-changing characters as visible escapes, so that a name can only be read."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
