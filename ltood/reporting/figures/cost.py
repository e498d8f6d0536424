"""Cost against AUROC, with each method's curve, the Pareto front and lines of equal LES."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.transforms import Bbox

from ltood.reporting.figures.style import COLOURS, GREY, INK, Chart, log_scale, styled
from ltood.reporting.grouping.comparison import Comparison
from ltood.reporting.grouping.paper import PaperRow
from ltood.reporting.tables.curves import Curve, cost_curves

LABEL_WIDTH = 36


class Label(NamedTuple):
    text: str
    cost: float
    auroc: float
    colour: str


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (cost, AUROC) points that no other beats on both, cheapest first."""
    front: list[tuple[float, float]] = []
    for cost, auroc in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or auroc > front[-1][1]:
            front.append((cost, auroc))
    return front


def cost_charts(comparison: Comparison, paper: Sequence[PaperRow] = ()) -> list[Chart]:
    """One for each kind of hardware. A model with no comparable cost is a level line on all of them."""
    levels = {
        group.name: auroc.mean
        for group in comparison.groups
        if (auroc := group.best_auroc) and not group.device_seconds
    }
    by_hardware = {hardware: cost_curves(groups) for hardware, groups in comparison.by_hardware().items()}
    return [_cost_chart(curves, hardware, levels, paper) for hardware, curves in by_hardware.items() if curves]


@styled()
def _cost_chart(curves: list[Curve], hardware: str, levels: dict[str, float], paper: Sequence[PaperRow]) -> Chart:
    figure = Figure((7.2, 4.6), layout="constrained")
    axes = figure.add_subplot(xlabel="Training cost (device-seconds)", ylabel="Best mean AUROC (%)")
    points = [point for curve in curves for point in curve.points]
    ours = [(point.cost.mean, point.auroc.mean) for point in points]
    theirs = [(3600 * row.hours, row.auroc) for row in paper]
    _frame(axes, ours + theirs, list(levels.values()), max(point.auroc.deviation or 0 for point in points))
    front = pareto_front(ours)
    edge = (axes.get_xlim()[1], front[-1][1])
    axes.step(*zip(*front, edge, strict=True), where="post", color=GREY, alpha=0.3, lw=3, label="Pareto front")
    labels = []
    for curve, colour in zip(curves, cycle(COLOURS)):
        _draw_curve(axes, curve, colour)
        labels.append(Label(curve.name, curve.points[-1].cost.mean, curve.points[-1].auroc.mean, colour))
    for is_stated, legend in {False: "Measured here", True: "Cost stated, not measured"}.items():
        if any(point.is_stated == is_stated for point in points):
            axes.plot([], [], "o", ms=5, color=INK, mfc="white" if is_stated else INK, label=legend)
    for place, (name, auroc) in enumerate(levels.items()):
        axes.axhline(auroc, ls="--", lw=0.9, color=INK, label=None if place else "No comparable cost")
        labels.append(Label(name, axes.get_xlim()[0], auroc, INK))
    if paper:
        legend = "HPM paper: other data and hardware; cost implied by its LES"
        axes.plot(*zip(*theirs, strict=True), "D", mfc="none", ms=5, color=GREY, label=legend)
        labels += [Label(row.name, *point, GREY) for row, point in zip(paper, theirs, strict=True)]
    figure.legend(loc="outside lower center", ncols=3 if paper else 4)
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    _place_labels(axes, labels, ours + theirs, curves)
    caption = f"The best of the paper's six scores, against the cost on {hardware}. Up and to the left is better."
    if any(len(curve.points) > 1 for curve in curves):
        caption += " A line joins a method's budgets."
    return Chart("cost", "Cost against AUROC", caption, figure)


def _frame(axes: Axes, points: list[tuple[float, float]], levels: list[float], deviation: float) -> None:
    """Set limits that leave room for the labels, and draw the lines of equal LES."""
    costs = [cost for cost, _ in points]
    aurocs = [auroc for _, auroc in points] + levels
    pad = max(0.14 * (max(aurocs) - min(aurocs)), 1.5) + deviation
    widen = max((max(costs) / min(costs)) ** 0.18, 2 if len(costs) == 1 else 1.4)
    left, right = min(costs) / widen, max(costs) * widen
    bottom, top = max(min(aurocs) - pad, 1), min(max(aurocs) + pad, 101)
    log_scale(axes, "x", math.log10(right / left))
    axes.set(xlim=(left, right), ylim=(bottom, top))
    _equal_les(axes, left, right, bottom, top)


def _draw_curve(axes: Axes, curve: Curve, colour: str) -> None:
    axes.plot(curve.costs, curve.aurocs, color=colour, lw=1.3)
    for cost, auroc, is_stated in curve.points:
        face = "white" if is_stated else colour
        axes.errorbar(cost.mean, auroc.mean, auroc.deviation, cost.deviation, "o", ms=5, lw=1, color=colour, mfc=face)


def _equal_les(axes: Axes, left: float, right: float, bottom: float, top: float) -> None:
    low, high = math.log10(3600 * bottom / right), math.log10(3600 * top / left)
    step = 0.25 if high - low < 1.8 else 0.5
    heights = np.linspace(bottom, top, 20)
    for les in np.arange(math.ceil(low / step) * step, high, step):
        seconds = 3600 * heights / 10**les
        axes.plot(seconds, heights, ":", color=GREY, lw=0.7, zorder=0)
        if left < seconds[-1] < right / (right / left) ** 0.08:
            axes.text(seconds[-1], top, f" LES {les:g}", color=GREY, fontsize=7, va="top")


def _place_labels(axes: Axes, labels: list[Label], points: list[tuple[float, float]], curves: list[Curve]) -> None:
    """Each label takes the nearest place that covers no other label or point, and if it can no curve.

    Sizes are in typographic points.
    """
    scale = axes.figure.dpi / 72
    lines = [Path(axes.transData.transform(np.column_stack([curve.costs, curve.aurocs]))) for curve in curves]
    taken = [
        Bbox.from_bounds(x - 3 * scale, y - 3 * scale, 6 * scale, 6 * scale)
        for x, y in axes.transData.transform(points)
    ]
    for label in labels:
        text = textwrap.fill(label.text, LABEL_WIDTH, max_lines=3, placeholder="…")
        width = 4.6 * max(map(len, text.splitlines()), default=0)
        height = 9 * len(text.splitlines())
        x, y = axes.transData.transform((label.cost, label.auroc))
        rises = [rise for gap in (2, 11, 20) for rise in (gap, -gap - height)]
        places = [(shift, rise) for rise in rises for shift in (5, -5 - width)]
        boxes = [Bbox.from_bounds(x + dx * scale, y + dy * scale, width * scale, height * scale) for dx, dy in places]
        faults = [
            (
                box.x0 < axes.bbox.x0 or box.x1 > axes.bbox.x1,
                box.count_overlaps(taken),
                any(line.intersects_bbox(box, filled=False) for line in lines),
            )
            for box in boxes
        ]
        best = faults.index(min(faults))
        shift, rise = places[best]
        taken.append(boxes[best])
        is_far = rise not in rises[:2]
        axes.annotate(
            text,
            (label.cost, label.auroc),
            (5 if shift > 0 else -5, rise),
            textcoords="offset points",
            arrowprops={"arrowstyle": "-", "color": GREY, "lw": 0.4} if is_far else None,
            annotation_clip=False,
            fontsize=8,
            color=label.colour,
            ha="left" if shift > 0 else "right",
            va="bottom",
            in_layout=False,
        )
