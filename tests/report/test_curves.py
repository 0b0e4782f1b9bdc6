import re

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mhrl.report.curves import MOST_POINTS, TITLES, thinned
from mhrl.report.figures.canvas import drawing
from mhrl.report.figures.curves import curves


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
    runs = [("a", [0, None, 4]), ("a", [2, 2, 2]), ("b", [-4, -4])]
    training = [{"arm": arm, "rule": "cross", "curves": thinned(steps(kl=values))} for arm, values in runs]
    document = {"run": {"training": [*training, {"arm": "earlier round", "curves": None}]}}
    with drawing():
        assert curves(document, warm_start=True) is None
        svg = curves(document, warm_start=False).saved()["svg"].decode()
    assert ("KL to the start" in svg, "Loss" in svg) == (True, False)
    lines = re.findall(r'<path d="([^"]*)"[^>]*stroke: (#\w+); stroke-width: 0.9', svg)
    (zero, four), (two, *_), (minus_four, _) = ([float(y) for y in path.split()[2::3]] for path, _ in lines)
    assert (two - zero, minus_four - zero) == pytest.approx(((four - zero) / 2, zero - four), abs=1e-3)
    assert four < zero
    assert lines[0][1] == lines[1][1] != lines[2][1]
