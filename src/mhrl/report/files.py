"""Write a report's files: its page, its JSON, and each table and figure by itself."""

import json
import re
from pathlib import Path

from mhrl.files import write_atomically
from mhrl.report.layout import Figure, sections
from mhrl.report.markup import FORMATS
from mhrl.report.page import render
from mhrl.report.text import Json

_LIST = ".report-files"
"""What the last report wrote, so that the next can remove its outdated tables and no file of the user's."""


def write_report(document: Json, out: Path) -> None:
    laid_out, files = sections(document), dict[str, bytes]()
    for part in (part for parts in laid_out.values() for part in parts):
        if isinstance(part, Figure):
            files |= {f"figures/{part.name}.{suffix}": data for suffix, data in part.files.items()}
        else:
            files |= {
                f"tables/{part.name}.{suffix}": write(part).encode() for suffix, write in FORMATS.items()
            }
    earlier = (out / _LIST).read_text(errors="replace") if (out / _LIST).exists() else ""
    for name in re.findall(r"^(?:tables|figures)/[\w-]+\.\w+$", earlier, re.MULTILINE):
        if name not in files:
            (out / name).unlink(missing_ok=True)
    files = {_LIST: "\n".join(files).encode(), **files}
    files["report.json"] = (json.dumps(document, indent=2, allow_nan=False) + "\n").encode()
    files["report.html"] = render(document, laid_out).encode()
    for name, data in files.items():
        write_atomically(out / name, data)
