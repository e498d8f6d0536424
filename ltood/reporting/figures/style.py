"""The look that all figures share, and their way out as bytes."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#8C6D31")
GROUP_COLOURS = {"many": COLOURS[0], "medium": COLOURS[2], "few": COLOURS[1]}
PAGE_WIDTH = 5.5  # inches
GREY = "#77808c"
INK = "#1c2430"

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,  # a name with dollar signs stays text
    "text.usetex": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}


class Chart(NamedTuple):
    key: str
    title: str
    caption: str
    figure: Figure


@contextmanager
def styled() -> Iterator[None]:
    """Apply the look inside this block only, so that the user's own settings of matplotlib stay as they are."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # an SVG's text is drawn with the reader's fonts
        yield


def new_axes(x: str, y: str, size: tuple[float, float] = (4.2, 3.1)) -> tuple[Figure, Axes]:
    figure = Figure(size)
    figure.subplots_adjust(0.76 / size[0], 0.48 / size[1], 1 - 0.12 / size[0], 1 - 0.28 / size[1])
    return figure, figure.add_subplot(xlabel=x, ylabel=y)


def log_scale(axes: Axes, which: str, decades: float = 3) -> None:
    getattr(axes, f"set_{which}scale")("log")
    axis = getattr(axes, f"{which}axis")
    if decades < 0.8:  # too narrow to hold two of 1, 2 and 5
        axis.set_major_locator(MaxNLocator(6))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def render(chart: Chart, kind: str) -> bytes:
    buffer = io.BytesIO()
    with styled():
        chart.figure.savefig(buffer, format=kind, dpi=150)
    return buffer.getvalue()
