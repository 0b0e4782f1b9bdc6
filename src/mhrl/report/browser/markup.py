"""The templates, in which every value is text: escaped, with its control characters made visible."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from urllib.parse import urlencode

import jinja2

from mhrl.report.text import count, printable

_UNSEEN = re.compile(
    "[\0-\b\v-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m|\r(?=\n)")


def render(page: str, /, **values: object) -> bytes:
    return _TEMPLATES.get_template(f"{page}.html.jinja").render(values).encode()


def _visible(value: object) -> object:
    """Markup is a kind of `str`, and is left alone."""
    return _UNSEEN.sub(lambda found: printable(found[0]), value) if type(value) is str else value


def _link(path: str, base: Mapping[str, object], **more: object) -> str:
    """Names go in the query, where no slash or dot in them means anything."""
    return f"{path}?{urlencode({k: v for k, v in {**base, **more}.items() if v is not None})}"


def _diff_lines(patch: str) -> Iterator[tuple[str, str]]:
    """Each line with its style. Inside a hunk, `--- x` is a removed line and no header."""
    in_hunk = False
    for line in patch.removesuffix("\n").split("\n"):
        in_hunk = line.startswith("@@") or (in_hunk and not line.startswith("diff "))
        yield {"+": "added", "-": "removed", "@": "hunk"}.get(line[:1], "") if in_hunk else "header", line


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"link": _link, "count": count}
_TEMPLATES.filters |= {
    "diff_lines": _diff_lines,
    "uncoloured": partial(_COLOUR.sub, ""),
    "json": lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
    "words": lambda name: name.replace("_", " "),
    "number": lambda value, form=",": "–" if value is None else format(value, form).replace("-", "−"),
}
