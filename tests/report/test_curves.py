import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mhrl.report.curves import MOST_POINTS, TITLES, panels, thinned


def steps(**columns):
    table = pl.DataFrame(columns, dict.fromkeys(columns, pl.Float64))
    return table.with_columns(pl.lit(None, pl.Float64).alias(name) for name in TITLES if name not in columns)


@given(st.integers(1, 100_000))
def test_a_long_run_is_thinned_to_means_that_cover_every_step(count):
    curves = thinned(steps(loss=pl.int_range(1, count + 1, eager=True)))
    ends = curves["step"]
    assert min(count, MOST_POINTS // 2) <= len(ends) <= MOST_POINTS
    assert ends[-1] == count
    assert curves["loss"] == pytest.approx([(a + 1 + b) / 2 for a, b in zip([0, *ends], ends, strict=False)])


def test_seeds_share_a_colour_and_a_scale_and_an_absent_figure_has_no_chart():
    runs = [("a", [0, None, 4]), ("a", [2, 2, 2]), ("b", [-4])]
    training = [{"arm": arm, "rule": "cross", "curves": thinned(steps(kl=values))} for arm, values in runs]
    (panel,) = panels({"training": [*training, {"arm": "earlier round", "curves": None}]})
    (chart,) = panel["charts"]
    assert (panel["arms"], chart["low"], chart["high"], chart["last"]) == (["a", "b"], "−4", "4", "3")
    assert [(line["colour"], line["points"].split()[1:]) for line in chart["lines"]] == [
        (0, ["0.0,50.0", "100.0,0.0"]),
        (0, ["0.0,25.0", "50.0,25.0", "100.0,25.0"]),
        (1, ["0.0,100.0"]),
    ]
