"""Cost against AUROC, with the Pareto front and lines of equal LES."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from ltood.reporting.paper import PaperRow
from ltood.reporting.runs import Model
from ltood.reporting.style import COLOURS, GREY, Chart, log_scale, new_axes, styled


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (cost, AUROC) points that no other beats on both, cheapest first."""
    front: list[tuple[float, float]] = []
    for cost, auroc in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or auroc > front[-1][1]:
            front.append((cost, auroc))
    return front


@styled()
def cost_chart(models: list[Model], hardware: str, paper: Sequence[PaperRow] = ()) -> Chart | None:
    found = [(m.label, m.hours, m.at("best", "auroc")) for m in models]
    ours = [(label, hours, auroc) for label, hours, auroc in found if hours and auroc]
    if not ours:
        return None
    figure, axes = new_axes("Training cost (device-seconds)", "Best mean AUROC (%)", (7.2, 4.2))
    labelled = [(label, 3600 * hours.mean, auroc.mean, "#1c2430") for label, hours, auroc in ours]
    front = pareto_front([point[1:3] for point in labelled])
    labelled += [(row.name, 3600 * row.hours, row.auroc, GREY) for row in paper]
    costs, aurocs = np.array([point[1:3] for point in labelled]).T
    pad = max(0.14 * np.ptp(aurocs), 1.5) + max(auroc.deviation or 0 for _, _, auroc in ours)
    widen = max((costs.max() / costs.min()) ** 0.18, 2 if len(costs) == 1 else 1.4)
    left, right = costs.min() / widen, costs.max() * widen
    bottom, top = max(aurocs.min() - 1.6 * pad, 1), min(aurocs.max() + pad, 101)
    log_scale(axes, "x", math.log10(right / left))
    axes.set(xlim=(left, right), ylim=(bottom, top))
    _equal_les(axes, left, right, bottom, top)
    axes.step(
        *zip(*front, (right, front[-1][1]), strict=True), where="post", color=COLOURS[1], lw=1.2, label="Pareto front"
    )
    errors: dict[str, Any] = {
        "xerr": [3600 * (hours.deviation or 0) for _, hours, _ in ours],
        "yerr": [auroc.deviation or 0 for _, _, auroc in ours],
    }
    axes.errorbar(costs[: len(ours)], aurocs[: len(ours)], fmt="o", ms=5, lw=1, label="Measured here", **errors)
    if paper:
        legend = "HPM paper: other data and hardware; cost implied by its LES"
        axes.plot(costs[len(ours) :], aurocs[len(ours) :], "D", mfc="none", ms=5, color=GREY, label=legend)
    axes.legend(loc="lower right", frameon=True, edgecolor="none", framealpha=0.9)
    _label_points(axes, labelled)
    caption = f"The best of the paper's six scores, timed on {hardware}. Up and to the left is better."
    return Chart("cost", "Cost against AUROC", caption, figure)


def _equal_les(axes: Axes, left: float, right: float, bottom: float, top: float) -> None:
    low, high = math.log10(3600 * bottom / right), math.log10(3600 * top / left)
    step, heights = 0.25 if high - low < 1.8 else 0.5, np.linspace(bottom, top, 20)
    for les in np.arange(math.ceil(low / step) * step, high, step):
        seconds = 3600 * heights / 10**les
        axes.plot(seconds, heights, ":", color=GREY, lw=0.7, zorder=0)
        if left < seconds[-1] < right / (right / left) ** 0.08:
            axes.text(seconds[-1], top, f" LES {les:g}", color=GREY, fontsize=7, va="top")


def _label_points(axes: Axes, points: list[tuple[str, float, float, str]]) -> None:
    """Each label takes the nearest place that covers no other label or point."""
    scale = axes.figure.dpi / 72
    spots = [axes.transData.transform(point[1:3]) for point in points]
    taken = [Bbox.from_bounds(x - 3 * scale, y - 3 * scale, 6 * scale, 6 * scale) for x, y in spots]
    for (label, cost, auroc, colour), (x, y) in zip(points, spots, strict=True):
        label = label if len(label) <= 32 else label[:31] + "…"
        width = 4.6 * len(label)
        places = [(dx, dy) for dy in (2, -10, 11, -19, 20, -28) for dx in (5, -5 - width)]
        boxes = [Bbox.from_bounds(x + dx * scale, y + dy * scale, width * scale, 8 * scale) for dx, dy in places]
        clashes = [box.count_overlaps(taken) + (box.x0 < axes.bbox.x0 or box.x1 > axes.bbox.x1) for box in boxes]
        dx, dy = places[best := int(np.argmin(clashes))]
        taken.append(boxes[best])
        line = {"arrowstyle": "-", "color": GREY, "lw": 0.4} if best >= 4 else None
        offset = (5 if dx > 0 else -5, dy + 1)
        style: dict[str, Any] = {"fontsize": 8, "color": colour, "ha": "left" if dx > 0 else "right"}
        axes.annotate(label, (cost, auroc), offset, textcoords="offset points", arrowprops=line, **style)
