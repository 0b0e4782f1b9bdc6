"""A whole report from tables that were made elsewhere: its files, and its page in a real browser."""

import csv
import io
import itertools
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import mhrl
from mhrl.report.markup import csv as as_csv
from mhrl.report.markup import latex, markdown
from mhrl.report.tables.table import Table
from mhrl.report.text import bounds, number, printable, signed

ODD = r"=1+1 <img src=x onerror=alert(1)> $\bad{_}$ 模型"
FIGURES = {"figure-2-matrix", "figure-3-held-out-and-identity", "figure-4-actions", "forest"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    checkpoints = [(ODD, None), *itertools.product(["within", "cross"], [1, 2])]
    rates = {"aider": 0.1, "tools": 0.6, "react": 0.3}
    rows = [
        {"arm": arm, "seed": seed, "harness": harness, "task": f"t{task}", "attempt": attempt}
        | {"reward": None if (task, attempt) == (0, 0) else int(rng.random() < rate), "inline_reward": 1}
        | {"action_labels": " ".join(rng.choice(["search", "edit+test", "submit"], 3))}
        for (arm, seed), (harness, rate) in itertools.product(checkpoints, rates.items())
        for task, attempt in itertools.product(range(70), range(2))
    ]
    table = pl.DataFrame(rows, infer_schema_length=None)
    table.write_csv(folder / "outcomes.csv")
    table.filter(pl.col("harness") != "react", arm="cross").write_csv(folder / "corpus.csv")
    return folder


@pytest.fixture(scope="module")
def document(folder):
    return mhrl.make_report(
        folder / "outcomes.csv", folder / "out", held_out="react", corpus=folder / "corpus.csv"
    )


def test_every_table_and_figure_is_written_in_each_format(folder, document):
    tables = {path.name for path in (folder / "out/tables").iterdir()}
    names = {name.rpartition(".")[0] for name in tables}
    assert tables == {f"{name}.{suffix}" for name in names for suffix in ("md", "tex", "csv")}
    assert {int(name.split("-")[1]) for name in names if name.startswith("table-")} == {*range(1, 11)} - {6}
    assert {"gains", "coverage", "ungraded-bounds", "inline-reward", "action-shares"} <= names
    for name in FIGURES:
        assert (folder / f"out/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert ODD[:20] in "".join(ElementTree.parse(folder / f"out/figures/{name}.svg").getroot().itertext())


def test_a_csv_file_has_the_documents_numbers_unrounded(folder, document):
    table = pl.read_csv(folder / "out/tables/table-3-contrasts-held-out.csv")
    contrasts = [contrast for contrast in document["contrasts"] if contrast["profile"] == "held_out"]
    for name, key in (("Δ", "delta_pp"), ("95% interval, low", "low_pp"), ("95% interval, high", "high_pp")):
        assert table[name].to_list() == pytest.approx([contrast[key] for contrast in contrasts])


def test_a_corpus_gives_the_disclosures_and_the_same_figures_as_credit(folder, document):
    assert document["disclosures"]["Harnesses that made the experience"] == ["aider, tools."]
    assert document["disclosures"]["Grouping boundary"] == [
        "within: one group per task and harness, so harnesses never compete.",
        "cross: one group per task, so harnesses compete.",
    ]
    for signal in document["signals"]:
        credit = mhrl.assign_credit(folder / "corpus.csv", signal["arm"])
        assert (signal["audit"], signal["identity"]) == (credit["audit"], credit["identity"])
    with pytest.raises(mhrl.MhrlError, match="not held out"):
        mhrl.make_report(folder / "outcomes.csv", held_out="aider", corpus=folder / "corpus.csv")


def test_a_second_report_needs_no_torch_and_removes_only_its_own_outdated_files(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/table-1.tex").write_text("the user's")
    (tmp_path / "two.csv").write_text("task,harness,arm,reward\nt,h,a,1\nt,h,b,0\n")
    (tmp_path / "one.csv").write_text("task,harness,arm,reward\nt,h,a,1\n")
    mhrl.make_report(tmp_path / "two.csv", tmp_path)
    assert (tmp_path / "figures/forest.svg").exists()
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\n")
    code = "import sys; sys.modules['torch'] = None; import mhrl; mhrl.make_report('one.csv', '.')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert not (tmp_path / "figures/forest.svg").exists()
    assert (tmp_path / "tables/table-1.tex").read_text() == "the user's"


def test_the_page_works_offline_in_a_browser_and_draws_to_scale(folder, document, browser):
    page, seen = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: seen.append(message.text))
    page.goto((folder / "out/report.html").as_uri())
    assert seen == [page.url]
    text = page.inner_text("main")
    places = [
        text.index(words) for words in (document["summary"][0], *document["disclosures"], "Solve rates")
    ]
    assert places == sorted(places)
    assert page.locator("img, script").count() == 0
    assert page.locator("#table-1-solve-rates tbody th").first.inner_text() == ODD
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    assert {each.get_attribute("id") for each in page.locator("figure:has(svg)").all()} == FIGURES
    dots = [dot.bounding_box()["x"] for dot in page.locator("#forest use").all()]
    shown = sorted(document["contrasts"], key=lambda contrast: contrast["profile"] != "held_out")
    assert np.corrcoef(dots, [contrast["delta_pp"] for contrast in shown])[0, 1] > 0.9999
    outside = """svg => [...svg.querySelectorAll('text')].filter(text => {
        const inner = text.getBoundingClientRect(), outer = svg.getBoundingClientRect();
        return inner.left < outer.left || inner.right > outer.right || inner.bottom > outer.bottom;
    }).map(text => text.textContent)"""
    assert [svg.evaluate(outside) for svg in page.locator("svg").all()] == [[]] * len(FIGURES)


names = st.text("=+-@'\"\\`*_[]()<>|&#~$%^{}!:/.w \n,", min_size=1).map(lambda name: f"{name.strip(' ')}a")


@given(names)
def test_a_name_stays_text_in_markdown(name):
    tokens = (
        MarkdownIt()
        .enable(["table", "strikethrough"])
        .parse(markdown(Table("n", "T", ["A", "B"], [[name, "1"]])))
    )
    cell, last = [token.children for token in tokens if token.type == "inline"][-2:]
    assert [(part.type, part.content) for part in [*cell, *last]] == [
        ("text", printable(name)),
        ("text", "1"),
    ]


@given(names)
def test_a_name_is_no_formula_in_csv_and_a_number_stays_one(name):
    row = [name, signed(-1234.5678), bounds({"low_pp": -1, "high_pp": 2}), number(None)]
    text = as_csv(Table("n", "T", [name, "B", "C", "D"], [row])).removeprefix("\ufeff")
    header, (shown, *figures) = csv.reader(io.StringIO(text))
    assert shown == header[0]
    assert shown in (name, f"'{name}")
    assert shown[0] not in "=+-@"
    assert figures == ["-1234.5678", "-1", "2", ""]


def test_a_name_stays_text_in_latex():
    text = latex(Table("n", "50%", ["A"], [[r"[x] \input{a_b} $&#^~--"], [signed(-1)]]))
    escaped = r"{[}x] \textbackslash{}input\{a\_b\} \$\&\#\textasciicircum{}\textasciitilde{}-{}- \\"
    assert f"{escaped}\n$-$1.00 \\\\" in text
    assert r"\caption{50\%.}" in text
