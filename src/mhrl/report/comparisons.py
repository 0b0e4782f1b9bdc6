"""The report's differences: contrasts between arms, gains over the baseline, and gains of a harness."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from functools import cache

import polars as pl

from mhrl.analysis.attempts import StrictPairs
from mhrl.analysis.contrasts import contrast, delta_pp, paired
from mhrl.analysis.levels import task_rates
from mhrl.analysis.seeds import across_seeds
from mhrl.report.pairs import Pair
from mhrl.report.text import Json


class _ByArm(dict[str, pl.DataFrame]):
    """An arm with no rows has an empty table."""

    def __init__(self, table: pl.DataFrame) -> None:
        super().__init__({arm: rows for (arm,), rows in table.partition_by("arm", as_dict=True).items()})
        self._empty = table.clear()

    def __missing__(self, arm: str) -> pl.DataFrame:
        return self._empty


class Profile:
    """The comparisons on one set of harnesses. `rows` are `numbered` outcomes of the measurable cells."""

    def __init__(self, name: str, harnesses: list[str], rows: pl.DataFrame, differences: Json) -> None:
        self._name, self._harnesses, self._differences = name, harnesses, differences
        rows = rows.filter(pl.col("harness").is_in(harnesses))
        self._rates, self._rows = _ByArm(task_rates(rows)), _ByArm(rows)
        self._strict = StrictPairs(rows)
        self._filled = [
            _ByArm(task_rates(rows.with_columns(pl.col("reward").fill_null(value)))) for value in (0, 1)
        ]
        self._estimate = cache(self._estimated)

    def contrasts(self, pairs: Sequence[Pair], declared: Collection[Pair], doubled: bool) -> Iterator[Json]:
        """A declared contrast is corrected for those declared, and any other for all that are reported."""
        fixed = {pair for pair in pairs if pair in declared or pair[::-1] in declared}
        measured = {pair for pair in pairs if self._estimate(*pair)["tasks"]}
        for a, b in pairs:
            family = measured & fixed if (a, b) in fixed else measured
            seeds = across_seeds(self._rows[a], self._rows[b])
            strict = self._strict.between(a, b) if doubled else None
            yield self._corrected(a, b, len(family)) | {
                "exploratory": (a, b) not in fixed,
                "ungraded": self._ungraded(a, b),
                "seeds": seeds and asdict(seeds),
                "strict_pairs": strict and asdict(strict),
            }

    def gains(self, arms: Sequence[str], baseline: str) -> list[Json]:
        """Eq. 3 or 4 for every other arm."""
        others = [arm for arm in arms if arm != baseline]
        family = sum(bool(self._estimate(arm, baseline)["tasks"]) for arm in others)
        return [self._corrected(arm, baseline, family) for arm in others]

    def _estimated(self, a: str, b: str) -> Json:
        sides = self._rates[a], self._rates[b]
        whole = asdict(contrast(paired(*sides)))

        def under(harness: str) -> Json:
            if len(self._harnesses) == 1:
                return whole
            return asdict(contrast(paired(*(side.filter(harness=harness) for side in sides))))

        each = [{"harness": harness} | under(harness) for harness in self._harnesses]
        return {"a": a, "b": b, "profile": self._name, **whole} | {
            "harnesses": [one["harness"] for one in each if one["tasks"]],
            "by_harness": each,
            "arm_differences": {arm: self._differences[arm] for arm in (a, b) if self._differences.get(arm)},
        }

    def _corrected(self, a: str, b: str, comparisons: int) -> Json:
        wider = contrast(paired(self._rates[a], self._rates[b]), max(1, comparisons))
        bounds = {"comparisons": comparisons, "low_pp": wider.low_pp, "high_pp": wider.high_pp}
        return self._estimate(a, b) | {"bonferroni": bounds | {"interval": wider.interval}}

    def _ungraded(self, a: str, b: str) -> Json:
        """The difference had every ungraded episode scored 0 or 1, in both arms alike or in opposite ways."""
        zero, one = self._filled
        cases = {
            "zero_pp": (zero, zero),
            "one_pp": (one, one),
            "least_pp": (zero, one),
            "most_pp": (one, zero),
        }
        return {case: delta_pp(paired(of_a[a], of_b[b])) for case, (of_a, of_b) in cases.items()}


def harness_gains(
    rates: pl.DataFrame, arms: Sequence[str], harnesses: Sequence[str], minimal: str
) -> list[Json]:
    """Table 5: each arm under each other harness, less the same arm under the minimal one."""
    by_arm = _ByArm(rates)

    def under(arm: str, harness: str) -> pl.DataFrame:
        return by_arm[arm].filter(harness=harness).with_columns(harness=pl.lit(""))

    return [
        {"arm": arm, "harness": harness} | asdict(contrast(paired(under(arm, harness), under(arm, minimal))))
        for arm in arms
        for harness in harnesses
        if harness != minimal
    ]
