"""A sheet to draw on, in points from its top left, which matplotlib saves as SVG or PDF.

It has no `Axes`: their ticks and layout would take most of a report's time, and could not fit long names.
"""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D

from mhrl.report.text import printable

INK, SOFT, RULE, ACCENT = "#1b222b", "#5a6573", "#d9dee5", "#1d62ad"
COLOURS = [
    *("#3a86d6", "#e08a1e", "#2fa37c", "#c85a9e", "#8b6fd1"),
    *("#d1493f", "#8a8f2c", "#56b4c9", "#8c5a3c", "#aab3bd"),
]
FONT_SIZE, ROW = 8, 14
_LONGEST_NAME = 48
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "mhrl", "pdf.fonttype": 42}
"""Text stays text, in fonts that publishers accept, and equal figures are equal bytes."""
_UNDATED = {"svg": dict.fromkeys(["Date", "Creator", "Format", "Type"]), "pdf": {"CreationDate": None}}


@dataclass
class Canvas:
    name: str
    """Of its files."""
    caption: str
    _artists: list[Artist] = field(default_factory=list)
    _width: float = 0
    _height: float = 0

    def text(
        self, x: float, y: float, text: str, align: str = "left", colour: str = INK, bold: bool = False
    ) -> None:
        """`y` is the middle of the line."""
        weight = "bold" if bold else "normal"
        style: dict[str, Any] = {"ha": align, "size": FONT_SIZE, "weight": weight, "parse_math": False}
        share = {"left": 1, "center": 0.5, "right": 0}[align]
        reach = share and share * widest([text]) * (1.15 if bold else 1)
        self._add(
            Text(x, y + 0.35 * FONT_SIZE, printable(text), color=colour, **style), x + reach, y + ROW / 2
        )

    def line(self, xs: Sequence[float], ys: Sequence[float], colour: str = RULE, width: float = 0.6) -> None:
        self._add(Line2D(xs, ys, color=colour, linewidth=width, solid_capstyle="butt"), max(xs), max(ys))

    def dot(self, x: float, y: float, colour: str, filled: bool = True) -> None:
        face = colour if filled else "white"
        self._add(Line2D([x], [y], marker="o", markersize=4.5, color=colour, markerfacecolor=face), x, y)

    def box(self, x: float, y: float, width: float, height: float, colour: Any) -> None:
        self._add(Rectangle((x, y), width, height, facecolor=colour, linewidth=0), x + width, y + height)

    def legend(self, x: float, y: float, width: float, names: Iterable[str]) -> float:
        """Returns where its last line ends."""
        left = x
        for index, name in enumerate(names):
            if left > x and left + (FONT_SIZE + 4) + widest([name]) > x + width:
                left, y = x, y + ROW
            self.box(left, y - FONT_SIZE / 2, FONT_SIZE, FONT_SIZE, COLOURS[index % len(COLOURS)])
            self.text(left + FONT_SIZE + 3, y, name)
            left += widest([name]) + 2.5 * FONT_SIZE
        return y + ROW / 2

    def _add(self, artist: Artist, right: float, bottom: float) -> None:
        self._artists.append(artist)
        self._width, self._height = max(self._width, right), max(self._height, bottom)

    def saved(self) -> dict[str, bytes]:
        """By suffix."""
        margin, files = 6, {}
        width, height = self._width + 2 * margin, self._height + 2 * margin
        figure = Figure((width / 72, height / 72))
        points = Affine2D().translate(margin, margin).scale(1 / width, -1 / height).translate(0, 1)
        for order, artist in enumerate(self._artists):
            artist.set(transform=points + figure.transFigure, zorder=order)
            figure.add_artist(artist)
        for suffix, metadata in _UNDATED.items():
            figure.savefig(buffer := io.BytesIO(), format=suffix, metadata=metadata)
            files[suffix] = buffer.getvalue()
        return files


@contextmanager
def drawing() -> Iterator[None]:
    """A user's matplotlibrc could hand names to LaTeX. A glyph that the font lacks still shows in SVG."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def label(name: str) -> str:
    """A long name loses its middle, as names of checkpoints differ at either end."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def widest(texts: Iterable[str]) -> float:
    return max(map(_width, texts), default=0)


@lru_cache(4096)
def _width(text: str) -> float:
    font = FontProperties(size=FONT_SIZE)
    return float(text_to_path.get_text_width_height_descent(printable(text), font, ismath=False)[0])


@dataclass(frozen=True)
class Scale:
    """Round ticks that span some values, laid from `start` to `stop`."""

    ticks: list[float]
    start: float
    stop: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, stop: float, most: int = 5) -> Scale:
        low, high = min(values), max(values)
        locator = MaxNLocator(most, steps=[1, 2, 5, 10])
        return cls(list(locator.tick_values(low, high if high > low else low + 1)), start, stop)

    def __call__(self, value: float) -> float:
        return self.start + (self.stop - self.start) * (value - self.ticks[0]) / (
            self.ticks[-1] - self.ticks[0]
        )

    def labels(self) -> list[tuple[float, str]]:
        return [(self(tick), f"{round(tick, 12) + 0.0:,.10g}".replace("-", "−")) for tick in self.ticks]
