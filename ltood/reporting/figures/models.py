"""The charts of a model: its scores, and the geometry of its features as in the HPM paper's figures 2, 3 and 4."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

from ltood.metrics.thresholds import Scores
from ltood.reporting.figures.style import COLOURS, GREY, GROUP_COLOURS, PAGE_WIDTH, Chart, log_scale, new_axes, styled
from ltood.reporting.grouping.comparison import SeedGroup
from ltood.reporting.grouping.runs import MEAN, EvaluatedModel
from ltood.reporting.tables.ranking import spectra_of

MOST_CURVES = 8
_BY_CLASS = {
    "null_scatter": ("Classifier-null scatter", "Each class's variance where the logits cannot see it."),
    "radius": ("Feature radius", "Each class's mean feature length. Tail/head is few-shot over many-shot."),
}


@styled()
def model_charts(group: SeedGroup) -> list[Chart]:
    """Draw the charts that a model has the data for, from its first seed."""
    model = group.first
    label, scores, threshold = model.default_detector, model.default.scores, model.default.record["threshold"]["value"]
    charts = [_roc(model)] if scores.ood else []
    charts += [_histograms(label, scores, threshold), _rejection(label, scores, threshold)]
    return charts + geometry_charts([group]) + _ellipse_charts(group)


def mean_roc(scores: Scores, rejected: np.ndarray) -> np.ndarray:
    """Return the share of OOD caught when at most each share of ID is rejected, averaged over the OOD sets."""
    curves = []
    for name in scores.ood:
        known, _, ood = scores.sides(name)
        cuts = np.append(np.sort(known)[::-1], -np.inf)[(rejected * len(known) + 1e-9).astype(int)]
        curves.append(1 - np.searchsorted(np.sort(ood), cuts, "right") / len(ood))
    return np.mean(curves, 0)


def _roc(model: EvaluatedModel) -> Chart:
    figure, axes = new_axes("ID rejected (%)", "OOD caught (%)")
    aurocs = {label: entry.rows[MEAN].figures["auroc"] for label, entry in model.detectors.items()}
    rejected = np.linspace(0, 1, 201)
    axes.plot([0, 100], [0, 100], ":", color=GREY, lw=0.8)
    for label in sorted(aurocs, key=lambda label: -aurocs[label])[:MOST_CURVES]:
        caught = mean_roc(model.detectors[label].scores, rejected)
        axes.plot(100 * rejected, 100 * caught, lw=1.3, label=f"{label} {aurocs[label]:.1f}")
    axes.set(xlim=(0, 100), ylim=(0, 101))
    axes.legend(loc="lower right", labelspacing=0.25, handlelength=1.2)
    which = f" The best {MOST_CURVES} detectors." if len(aurocs) > MOST_CURVES else ""
    return Chart("roc", "ROC curves", f"Averaged over the OOD sets, with each AUROC.{which}", figure)


def _histograms(label: str, scores: Scores, threshold: float) -> Chart:
    figure, axes = new_axes(f"{label} score", "Density")
    outliers = np.concatenate([np.empty(0), *scores.outliers().values()])
    low, high = np.percentile(np.concatenate([scores.test, outliers]), [0.2, 99])
    edges = np.histogram_bin_edges([], 40, (min(low, threshold), max(high, threshold)))
    series = {"OOD": outliers} | {name: scores.test[mask[scores.labels]] for name, mask in scores.groups.items()}
    for name, values in series.items():
        if len(values):
            density = np.histogram(values, edges)[0] / len(values) / np.diff(edges)
            axes.stairs(
                density, edges, label=name, color=GROUP_COLOURS.get(name, "#cfd3d7"), fill=name == "OOD", lw=1.3
            )
    axes.axvline(threshold, color="black", ls="--", lw=0.8, label="Threshold")
    return Chart(
        "scores",
        "Scores",
        "Known images by the size of their class, and OOD ones. Those right of the threshold are rejected.",
        _with_legend(figure),
    )


def _by_class_size(axes: Axes, by_class: Sequence[float | None], scores: Scores) -> None:
    """Plot a value for each class against its size, with a bar at the mean of each group of classes."""
    values, counts = np.array(by_class, dtype=float), scores.counts
    for name, mask in scores.groups.items():
        if (mask := mask & (counts > 0) & ~np.isnan(values)).any():
            axes.scatter(counts[mask], values[mask], 14, GROUP_COLOURS[name], alpha=0.7, lw=0, label=f"{name}-shot")
            axes.hlines(values[mask].mean(), counts[mask].min() / 1.1, counts[mask].max() * 1.1, GROUP_COLOURS[name])
    log_scale(axes, "x", 0.8 + np.log10(counts.max() / counts[counts > 0].min()))
    axes.set_xlim(counts[counts > 0].min() / 1.6, counts.max() * 1.6)


def _rejection(label: str, scores: Scores, threshold: float) -> Chart:
    figure, axes = new_axes("Training images in the class", "ID rejected (%)")
    rejected = {row["label"]: row["rejected"] for row in scores.rejected_by_class(threshold)}
    _by_class_size(axes, [rejected.get(label) for label in range(len(scores.counts))], scores)
    caption = f"A point a class, at the threshold of {label}. Bars are the groups' means."
    return Chart("rejection", "Rejection against class size", caption, _with_legend(figure))


@styled()
def geometry_charts(groups: Sequence[SeedGroup]) -> list[Chart]:
    """Draw the charts that the models have the data for, each from a model's first seed."""
    charts = []
    for key, (title, caption) in _BY_CLASS.items():
        if having := [group for group in groups if _varies(group, key)]:
            figure, panels = _panels(having, "Training images in the class", title)
            for group, axes in zip(having, panels, strict=True):
                record = (group.first.results["geometry"] or {})[key]
                _by_class_size(axes, record["classes"], group.first.default.scores)
                if ratio := record.get("tail_head_ratio"):
                    axes.set_title(
                        f"{axes.get_title()}\ntail/head {ratio:.2f}", size=8, y=1 if len(having) > 1 else 0.93
                    )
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
    if len(groups) == 1:  # fixed margins are drawn twice as fast, and every run draws its own
        figure, axes = new_axes(x, y)
        return figure, [axes]
    across = 2 if len(groups) == 4 else min(len(groups), 3)
    down = math.ceil(len(groups) / across)
    figure = Figure((PAGE_WIDTH, 0.6 + 1.6 * down), layout="constrained")
    figure.supxlabel(x, size=9)
    figure.supylabel(y, size=9)
    panels = [figure.add_subplot(down, across, place) for place in range(1, len(groups) + 1)]
    for group, axes in zip(groups, panels, strict=True):
        axes.tick_params(labelsize=7)
        axes.set_title(textwrap.fill(group.name, 24, max_lines=3, placeholder="…"), size=8)
    return figure, panels


def _with_legend(figure: Figure) -> Figure:
    """Give the panels one legend, above them."""
    entries = {text: line for axes in figure.axes for line, text in zip(*axes.get_legend_handles_labels(), strict=True)}
    place: Literal["outside upper center", "upper center"]
    place = "outside upper center" if figure.get_layout_engine() else "upper center"
    figure.legend(entries.values(), entries, loc=place, ncols=5, columnspacing=1, handlelength=1.2)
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
