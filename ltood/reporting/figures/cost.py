"""Cost against AUROC, with each method's curve, the Pareto front and lines of equal LES."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from ltood.reporting.figures.style import COLOURS, GREY, INK, PAGE_WIDTH, Chart, log_scale, styled
from ltood.reporting.grouping.comparison import Comparison
from ltood.reporting.grouping.presentation import Presentation
from ltood.reporting.tables.curves import Curve, cost_curves

LABEL_WIDTH = 30
# Where a label may go, the nearest first: its offset from its point in typographic points.
OFFSETS = [(shift, side * gap) for gap in (2, 11, 20, 29) for side in (1, -1) for shift in (5, -5)]


class Label(NamedTuple):
    text: str
    cost: float
    auroc: float
    colour: str


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the (cost, AUROC) points that no other beats on both, cheapest first."""
    front: list[tuple[float, float]] = []
    for cost, auroc in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or auroc > front[-1][1]:
            front.append((cost, auroc))
    return front


def cost_charts(comparison: Comparison) -> list[Chart]:
    """Draw a chart for each kind of hardware. A model with no comparable cost is a level line on all of them."""
    shown = comparison.shown
    levels = {
        group.name: auroc.mean
        for group in comparison.groups
        if (auroc := group.auroc(shown.score)) and not group.device_seconds
    }
    by_hardware = {hardware: cost_curves(groups, shown) for hardware, groups in comparison.by_hardware().items()}
    return [_cost_chart(curves, hardware, levels, shown) for hardware, curves in by_hardware.items() if curves]


@styled()
def _cost_chart(curves: list[Curve], hardware: str, levels: dict[str, float], shown: Presentation) -> Chart:
    figure = Figure((PAGE_WIDTH, 4.2 if shown.paper else 3.7), layout="constrained")
    axes = figure.add_subplot(xlabel="Training cost (device-seconds)", ylabel="Mean AUROC (%)")
    points = [point for curve in curves for point in curve.points]
    ours = [(point.cost.mean, point.auroc.mean) for point in points]
    theirs = [
        (3600 * row.hours, row.cells[row.detector_for(shown.score)][0] if shown.score else row.auroc)
        for row in shown.paper
    ]
    _frame(axes, ours + theirs, list(levels.values()), max(point.auroc.deviation or 0 for point in points))
    if shown.score is None:  # LES is defined by the best of the six
        _equal_les(axes)
    front = pareto_front(ours)
    edge = (axes.get_xlim()[1], front[-1][1])
    axes.step(*zip(*front, edge, strict=True), where="post", color=GREY, alpha=0.3, lw=3, label="Pareto front")
    labels = []
    lines = []
    for curve, colour in zip(curves, cycle(COLOURS)):
        lines += axes.plot(curve.costs, curve.aurocs, color=colour, lw=1.3)
        for cost, auroc, is_stated in curve.points:
            face = "white" if is_stated else colour
            axes.errorbar(cost.mean, auroc.mean, auroc.deviation, cost.deviation, "o", ms=5, lw=1, c=colour, mfc=face)
        labels.append(Label(curve.name, curve.points[-1].cost.mean, curve.points[-1].auroc.mean, colour))
    for is_stated, legend in {False: "Measured here", True: "Cost stated, not measured"}.items():
        if any(point.is_stated == is_stated for point in points):
            axes.plot([], [], "o", ms=5, color=INK, mfc="white" if is_stated else INK, label=legend)
    for place, (name, level) in enumerate(levels.items()):
        axes.axhline(level, ls="--", lw=0.9, color=INK, label=None if place else "No comparable cost")
        labels.append(Label(name, axes.get_xlim()[0], level, INK))
    if theirs:
        legend = "HPM paper: other data; cost implied by its LES"
        axes.plot(*zip(*theirs, strict=True), "D", mfc="none", ms=5, color=GREY, label=legend)
        labels += [Label(row.name, *point, GREY) for row, point in zip(shown.paper, theirs, strict=True)]
    figure.legend(loc="outside lower center", ncols=2 if theirs else 4, columnspacing=1, handlelength=1.5)
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    _place_labels(axes, labels, ours + theirs, lines)
    caption = f"The AUROC of {shown.auroc_phrase}, against the cost on {hardware}. Up and to the left is better."
    if any(len(curve.points) > 1 for curve in curves):
        caption += " A line joins a method's budgets."
    return Chart("cost", "Cost against AUROC", caption, figure)


def _frame(axes: Axes, points: list[tuple[float, float]], levels: list[float], deviation: float) -> None:
    """Set limits that leave room for the labels."""
    costs = [cost for cost, _ in points]
    aurocs = [auroc for _, auroc in points] + levels
    pad = max(0.14 * (max(aurocs) - min(aurocs)), 1.5) + deviation
    widen = max((max(costs) / min(costs)) ** 0.18, 2 if len(costs) == 1 else 1.4)
    left, right = min(costs) / widen, max(costs) * widen
    bottom, top = max(min(aurocs) - pad, 1), min(max(aurocs) + pad, 101)
    log_scale(axes, "x", math.log10(right / left))
    axes.set(xlim=(left, right), ylim=(bottom, top))


def _equal_les(axes: Axes) -> None:
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    low, high = math.log10(3600 * bottom / right), math.log10(3600 * top / left)
    step = 0.25 if high - low < 1.8 else 0.5
    heights = np.linspace(bottom, top, 20)
    for les in np.arange(math.ceil(low / step) * step, high, step):
        seconds = 3600 * heights / 10**les
        axes.plot(seconds, heights, ":", color=GREY, lw=0.7, zorder=0)
        if left < seconds[-1] < right / (right / left) ** 0.08:
            axes.text(seconds[-1], top, f" LES {les:g}", color=GREY, fontsize=7, va="top")


def _place_labels(axes: Axes, labels: list[Label], points: list[tuple[float, float]], lines: list[Line2D]) -> None:
    """Put each label in the nearest place that covers no other label or point, and if it can no line."""
    paths = [line.get_transform().transform_path(line.get_path()) for line in lines]
    taken = [Bbox([point, point]).padded(4) for point in axes.transData.transform(points)]
    for name, cost, auroc, colour in labels:
        text = textwrap.fill(name, LABEL_WIDTH, max_lines=3, placeholder="…")
        label = axes.annotate(text, (cost, auroc), (0, 0), textcoords="offset points", annotation_clip=False)
        label.set(size=8, color=colour, in_layout=False)
        faults = {}
        for offset in OFFSETS:
            box = _moved(label, offset)
            crosses = any(path.intersects_bbox(box, filled=False) for path in paths)
            faults[offset] = (box.x0 < axes.bbox.x0 or box.x1 > axes.bbox.x1, box.count_overlaps(taken), crosses)
        best = min(OFFSETS, key=faults.__getitem__)
        taken.append(_moved(label, best))
        if abs(best[1]) > 2:
            leader = {"arrowstyle": "-", "color": GREY, "lw": 0.4}
            axes.annotate("", (cost, auroc), best, textcoords="offset points", arrowprops=leader)


def _moved(label: Annotation, offset: tuple[int, int]) -> Bbox:
    """Move a label, with its nearest corner at `offset`, and return the box that it then covers."""
    label.set(position=offset, ha="left" if offset[0] > 0 else "right", va="bottom" if offset[1] > 0 else "top")
    return label.get_window_extent()
