"""The report as one HTML page that needs no network and no script."""

import re
from importlib.resources import files

import jinja2
from markupsafe import Markup

from mhrl.report import prose
from mhrl.report.layout import Figure
from mhrl.report.tables.table import Table
from mhrl.report.text import Json, printable


def render(document: Json, sections: dict[str, list[Table | Figure]]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"inline": _inline, "source": _source}
    template = environment.from_string((files("mhrl.report") / "page.html.jinja").read_text(encoding="utf-8"))
    return template.render(
        document, title=prose.title(document), scope=prose.scope(document), sections=sections
    )


def _inline(svg: bytes) -> Markup:
    """matplotlib has escaped the text. Its ids would repeat in a page, and its style would apply to all."""
    drawing = svg[svg.index(b"<svg") :].decode()
    return Markup(re.sub(r'(?<=<g) id="\w+"|<style[^<]*</style>', "", drawing))


def _source(name: str) -> str:
    """Where the paper has the same table or figure."""
    numbered = re.match(r"(table|figure)-(\d+)", name)
    return f"{numbered[1].title()} {numbered[2]}." if numbered else ""
