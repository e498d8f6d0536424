"""A method's AUROC as its training budget grows.

LES always rewards stopping early. A curve shows what a given AUROC costs, and what a given cost buys.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ltood.reporting.grouping import naming
from ltood.reporting.grouping.comparison import Comparison, SeedGroup, Spread
from ltood.reporting.grouping.presentation import Presentation
from ltood.reporting.tables.cells import MISSING, Cell, Table, column, show
from ltood.results import stopped_early

BUDGET = ("trainer.max_epochs", "trainer.max_steps")
COLUMNS = 3


class Point(NamedTuple):
    cost: Spread  # in device-seconds
    auroc: Spread
    is_stated: bool


class Curve(NamedTuple):
    """A method's budgets. Between two, AUROC is linear in the logarithm of the cost. Nothing is extrapolated."""

    name: str
    points: list[Point]  # the cheapest first

    @property
    def costs(self) -> list[float]:
        return [point.cost.mean for point in self.points]

    @property
    def aurocs(self) -> list[float]:
        return [point.auroc.mean for point in self.points]

    def auroc_at(self, cost: float) -> float | None:
        if not self.costs[0] <= cost <= self.costs[-1]:
            return None
        return float(np.interp(np.log(cost), np.log(self.costs), self.aurocs))

    def cost_of(self, auroc: float) -> float | None:
        """Return where the curve first reaches `auroc`. If it starts above that, its first cost is an upper bound."""
        reached = next((place for place, value in enumerate(self.aurocs) if value >= auroc), None)
        if reached is None:
            return None
        stretch = slice(max(reached - 1, 0), reached + 1)
        return float(np.exp(np.interp(auroc, self.aurocs[stretch], np.log(self.costs[stretch]))))


def _budget(group: SeedGroup) -> Hashable:
    return tuple((group.first.results["settings"] or {}).get(key) for key in BUDGET)


def beside_budget(group: SeedGroup) -> dict[str, object]:
    """Return the training's settings without its length."""
    return {key: value for key, value in (group.first.results["settings"] or {}).items() if key not in BUDGET}


def _lines(groups: Sequence[SeedGroup]) -> list[list[SeedGroup]]:
    """Join the groups that differ in nothing but their budget.

    A method with one group at each budget is one line, even if each budget has its own learning rate.
    """
    by_method: dict[Hashable, list[SeedGroup]] = defaultdict(list)
    for group in groups:
        results = group.first.results
        stands_alone = not results["settings"] or stopped_early(results["progress"])
        by_method[group if stands_alone else results["method"]].append(group)
    lines = []
    for family in by_method.values():
        by_settings = defaultdict(list)
        for group in family:
            by_settings[naming.show_value(beside_budget(group))].append(group)
        for line in [family] if _has_each_budget_once(family) else by_settings.values():
            lines += [line] if _has_each_budget_once(line) else [[group] for group in line]
    return lines


def _has_each_budget_once(groups: Sequence[SeedGroup]) -> bool:
    return len({_budget(group) for group in groups}) == len(groups)


def cost_curves(groups: Sequence[SeedGroup], shown: Presentation | None = None) -> list[Curve]:
    """Return the curves of groups that were timed on the same hardware. A lone budget is a curve of one point."""
    shown = shown or Presentation()
    points = {
        group: Point(cost, auroc, group.first.cost.get("stated", False))
        for group in groups
        if (cost := group.device_seconds) and (auroc := group.auroc(shown.score))
    }
    lines = _lines(list(points))
    methods = [(line[0].first.results["method"],) for line in lines]
    names = naming.with_differences(methods, [beside_budget(line[0]) or None for line in lines])
    return [
        Curve(
            shown.display(naming.spell(name)) if len(line) > 1 else line[0].name,
            sorted((points[group] for group in line), key=lambda point: point.cost.mean),
        )
        for name, line in zip(names, lines, strict=True)
    ]


def curve_tables(comparison: Comparison) -> list[Table]:
    """Return a table for each kind of hardware on which a method has several budgets."""
    tables = []
    for hardware, groups in comparison.by_hardware().items():
        if curves := [curve for curve in cost_curves(groups, comparison.shown) if len(curve.points) > 1]:
            tables.append(_curve_table(curves, hardware, comparison.shown))
    return tables


def _curve_table(curves: list[Curve], hardware: str, shown: Presentation) -> Table:
    # Where the curves' costs overlap, every method has a figure. If they do not, the columns span the gap.
    ends = max(curve.costs[0] for curve in curves), min(curve.costs[-1] for curve in curves)
    costs = {f"at {cost:,.1f} s": cost for cost in sorted(np.geomspace(*ends, COLUMNS).tolist())}
    peaks = [max(curve.aurocs) for curve in curves]
    lowest = min(min(peaks), float(np.median([curve.aurocs[0] for curve in curves])))
    targets = sorted(set(np.floor(np.linspace(lowest, max(peaks), COLUMNS)).tolist()))
    remarks = ["stated cost" if any(point.is_stated for point in curve.points) else "" for curve in curves]
    columns = [column("Method", [Cell(curve.name, remark=text) for curve, text in zip(curves, remarks, strict=True)])]
    for heading, cost in costs.items():
        columns.append(column("AUROC", [curve.auroc_at(cost) for curve in curves], remark=heading))
    for target in targets:
        cells = [("≤ " if curve.aurocs[0] > target else "") + show(curve.cost_of(target), 1) for curve in curves]
        columns.append(column("Seconds", cells, remark=f"to AUROC {target:g}"))
    caption = f"The AUROC of {shown.auroc_phrase} at equal cost, and its cost in device-seconds on {hardware}."
    note = (
        "Figures between two budgets are interpolated on a logarithmic cost axis. "
        f"{MISSING} marks what lies beyond a method's budgets, and ≤ what its smallest budget already exceeds."
    )
    return Table(caption, columns, [note])
