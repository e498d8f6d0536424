"""One run's figures: its scores, and whom they reject."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from ltood.metrics.thresholds import Scores
from ltood.reporting.figures.style import GREY, GROUP_COLOURS, Chart, legend_above, log_scale, new_axes, styled
from ltood.reporting.grouping.runs import MEAN, EvaluatedModel

MOST_CURVES = 8


@styled()
def run_charts(model: EvaluatedModel) -> list[Chart]:
    """Draw the charts that the model has the data for."""
    label = model.default_detector
    scores = model.detectors[label].scores
    threshold = model.detectors[label].record["threshold"]["value"]
    charts = [_roc(model)] if scores.ood else []
    return [*charts, _histograms(label, scores, threshold), _rejection(label, scores, threshold)]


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
    legend_above(axes)
    return Chart(
        "scores",
        "Scores",
        "Known images by the size of their class, and OOD ones. Those right of the threshold are rejected.",
        figure,
    )


def by_class_size(axes: Axes, by_class: Sequence[float | None], scores: Scores) -> None:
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
    by_class_size(axes, [rejected.get(label) for label in range(len(scores.counts))], scores)
    if axes.collections:
        legend_above(axes)
    caption = f"A point a class, at the threshold of {label}. Bars are the groups' means."
    return Chart("rejection", "Rejection against class size", caption, figure)
