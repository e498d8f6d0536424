"""The HPM paper's figures 2, 3 and 4: the geometry of the training features, with a panel for each model."""

import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

from ltood.reporting.figures.one_run import by_class_size, run_charts
from ltood.reporting.figures.style import COLOURS, GREY, GROUP_COLOURS, PAGE_WIDTH, Chart, log_scale, styled
from ltood.reporting.grouping.comparison import SeedGroup
from ltood.reporting.tables.ranking import spectra_of

_BY_CLASS = {
    "null_scatter": ("Classifier-null scatter", "Each class's variance where the logits cannot see it."),
    "radius": ("Feature radius", "Each class's mean feature length. Tail/head is few-shot over many-shot."),
}


def model_charts(group: SeedGroup) -> list[Chart]:
    """Draw all the charts of one model."""
    return run_charts(group.first) + geometry_charts([group]) + _ellipse_charts(group)


@styled()
def geometry_charts(groups: Sequence[SeedGroup]) -> list[Chart]:
    """Draw the charts that the models have the data for, each from a model's first seed."""
    charts = []
    for key, (title, caption) in _BY_CLASS.items():
        if having := [group for group in groups if _varies(group, key)]:
            figure, panels = _panels(having, "Training images in the class", title)
            for group, axes in zip(having, panels, strict=True):
                record = (group.first.results["geometry"] or {})[key]
                by_class_size(axes, record["classes"], group.first.default.scores)
                if ratio := record.get("tail_head_ratio"):
                    axes.set_title(f"{axes.get_title()}\ntail/head {ratio:.2f}", size=8)
            charts.append(Chart(key, title, caption, _with_legend(figure)))
    if having := [group for group in groups if spectra_of(group.first)]:
        figure, panels = _panels(having, "Direction", "Eigenvalue (largest = 1)")
        for group, axes in zip(having, panels, strict=True):
            _spectra(axes, group)
        caption = "Solid with the ridge, and dotted without it. Medians, where each class has its own covariance."
        charts.append(Chart("spectra", "Covariance spectra", caption, _with_legend(figure)))
    return charts


def _varies(group: SeedGroup, key: str) -> bool:
    """Say whether the classes differ by more than rounding. The lengths of normalised features do not."""
    record = (group.first.results["geometry"] or {}).get(key)
    known = [value for value in record["classes"] if value is not None] if record else []
    return bool(known) and not np.allclose(known, known[0], rtol=1e-4, atol=0)


def _panels(groups: Sequence[SeedGroup], x: str, y: str) -> tuple[Figure, list[Axes]]:
    """Lay out a panel for each model, at most three abreast, with the models' names if there are several."""
    across = 2 if len(groups) == 4 else min(len(groups), 3)
    down = math.ceil(len(groups) / across)
    figure = Figure((PAGE_WIDTH, 0.6 + 1.6 * down) if len(groups) > 1 else (4.2, 3.1), layout="constrained")
    figure.supxlabel(x, size=9)
    figure.supylabel(y, size=9)
    panels = [figure.add_subplot(down, across, place) for place in range(1, len(groups) + 1)]
    for group, axes in zip(groups, panels, strict=True):
        axes.tick_params(labelsize=7)
        axes.set_title(textwrap.fill(group.name, 24, max_lines=3, placeholder="…") if len(groups) > 1 else "", size=8)
    return figure, panels


def _with_legend(figure: Figure) -> Figure:
    """Give the panels one legend, above them."""
    entries = {text: line for axes in figure.axes for line, text in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=4, columnspacing=1, handlelength=1.2)
    return figure


def _spectra(axes: Axes, group: SeedGroup) -> None:
    for (name, spectrum), colour in zip(spectra_of(group.first).items(), COLOURS, strict=False):
        bare = np.array(spectrum["eigenvalues"])
        for values, style, label in ((bare + spectrum["ridge"], "-", name), (bare, ":", None)):
            shares = np.maximum(values / (values[0] or 1), 1e-12)  # a zero runs off the bottom of the panel
            axes.plot(np.arange(len(values)) + 1, shares, style, color=colour, lw=1.1, label=label)
    log_scale(axes, "x")
    log_scale(axes, "y")
    axes.set_ylim(max(axes.get_ylim()[0], 1e-7), 1.5)


@styled()
def _ellipse_charts(group: SeedGroup) -> list[Chart]:
    """Draw the level sets of the four Mahalanobis variants, with and without the ridge, if the run recorded them."""
    spectra = {name: spectrum for name, spectrum in spectra_of(group.first).items() if spectrum.get("ellipses")}
    if not spectra:
        return []
    figure = Figure((PAGE_WIDTH, 3), layout="constrained")
    grid = figure.subplots(2, len(spectra), squeeze=False)
    for (name, spectrum), (upper, lower) in zip(spectra.items(), grid.T, strict=True):
        upper.set_title(name, size=9)
        for axes, ridge in ((upper, 0), (lower, spectrum["ridge"])):
            for ellipse in _ellipses(spectrum["ellipses"], ridge):
                axes.add_patch(ellipse)
            axes.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect="equal", xticks=[], yticks=[])
            axes.spines[:].set_visible(False)
    grid[0, 0].set_ylabel("Without the ridge")
    grid[1, 0].set_ylabel("With the ridge")
    caption = "Level sets along each covariance's first and middle principal axes. Each panel has its own scale."
    return [Chart("ellipses", "Level sets", caption, _with_legend(figure))]


def _ellipses(records: Sequence[dict], ridge: float) -> Iterator[Ellipse]:
    radii = np.sqrt(np.array([record["variances"] for record in records]) + ridge)
    for record, (width, height), colour in zip(records, 2 * radii / radii.max(), GROUP_COLOURS.values(), strict=False):
        is_pooled = record["class"] is None
        label = "pooled" if is_pooled else f"class of {record['images']:,}"
        yield Ellipse((0, 0), width, height, fill=False, lw=1.3, color=GREY if is_pooled else colour, label=label)
