"""Which arms are compared. A pair (a, b) is a − b."""

from collections.abc import Sequence

from mhrl.errors import InputError, suggest

Pair = tuple[str, str]

ALL_PAIRS_UP_TO = 6
"""With more arms than this, the default is each arm against the first, and cross against within."""
_BASELINES = ("warm_start", "sft", "base")


def named_pair(contrast: str | Sequence[str], arms: Sequence[str]) -> Pair:
    """From two names, or from `A:B`. A name may hold a colon itself, as in qwen3:8b."""
    if isinstance(contrast, str):
        cuts = [(contrast[:at], contrast[at + 1 :]) for at, char in enumerate(contrast) if char == ":"]
        readings = cuts if len(cuts) == 1 else [cut for cut in cuts if set(cut) <= set(arms)]
        if len(readings) != 1 or not all(readings[0]):
            raise InputError(
                f"A contrast is two arms with one colon between them, as in cross:within, not {contrast!r}."
            )
        contrast = readings[0]
    a, b = contrast
    for arm in (a, b):
        if arm not in arms:
            raise InputError(f"The contrast {a}:{b} names the unknown arm {arm!r}. {suggest(arm, arms)}")
    if a == b:
        raise InputError(f"The contrast {a}:{b} compares an arm with itself. Name two different arms.")
    return a, b


def chosen_pairs(arms: list[str], declared: Sequence[Pair], asked: Sequence[Pair]) -> list[Pair]:
    """What was declared in advance is always reported, and first, unless it is asked for in reverse."""
    kept = [(a, b) for a, b in declared if a in arms and b in arms and (b, a) not in asked]
    if kept or asked:
        return list(dict.fromkeys([*kept, *asked]))
    every = [(later, earlier) for index, later in enumerate(arms) for earlier in arms[:index]]
    if len(arms) > ALL_PAIRS_UP_TO:
        return list(dict.fromkeys([*filter(is_main, every), *((arm, arms[0]) for arm in arms[1:])]))
    return every


def is_main(pair: Pair) -> bool:
    """Whether it is the paper's own question."""
    return {arm.lower() for arm in pair} == {"cross", "within"}


def baseline_of(arms: list[str], asked: str | None) -> str:
    """The arm that gains are measured from: the warm start, if an arm's name shows it."""
    if asked is not None and asked not in arms:
        raise InputError(f"The baseline {asked!r} is no arm. {suggest(asked, arms)}")
    usual = (arm for name in _BASELINES for arm in arms if arm.lower() == name)
    return asked or next(usual, arms[0])
