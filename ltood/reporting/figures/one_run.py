"""One run's figures: its scores, and the geometry of its features."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ltood.data.splitting.longtail import shot_groups
from ltood.metrics.thresholds import Scores
from ltood.reporting.figures.style import GREY, GROUP_COLOURS, Chart, legend_above, log_scale, new_axes, styled
from ltood.reporting.grouping.rows import MEAN
from ltood.reporting.grouping.runs import Run

MOST_CURVES = 8


@styled()
def run_charts(run: Run) -> list[Chart]:
    """Those that the run has the data for."""
    label = run.default_detector
    scores = run.detectors[label].scores
    threshold = run.detectors[label].record["threshold"]["value"]
    charts = [_roc(run)] if scores.ood else []
    charts += [_histograms(label, scores, threshold), _rejection(label, scores, threshold)]
    if geometry := run.results["geometry"]:
        charts += _geometry(geometry, scores.counts)
    return charts


def mean_roc(scores: Scores, rejected: np.ndarray) -> np.ndarray:
    """The share of OOD caught when at most each share of ID is rejected, averaged over the OOD sets."""
    curves = []
    for name in scores.ood:
        known, _, ood = scores.sides(name)
        cuts = np.append(np.sort(known)[::-1], -np.inf)[(rejected * len(known) + 1e-9).astype(int)]
        curves.append(1 - np.searchsorted(np.sort(ood), cuts, "right") / len(ood))
    return np.mean(curves, 0)


def _roc(run: Run) -> Chart:
    figure, axes = new_axes("ID rejected (%)", "OOD caught (%)")
    aurocs = {label: scored.rows[MEAN].figures["auroc"] for label, scored in run.detectors.items()}
    rejected = np.linspace(0, 1, 201)
    axes.plot([0, 100], [0, 100], ":", color=GREY, lw=0.8)
    for label in sorted(aurocs, key=lambda label: -aurocs[label])[:MOST_CURVES]:
        caught = mean_roc(run.detectors[label].scores, rejected)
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
    groups = {name: scores.test[mask[scores.labels]] for name, mask in scores.groups.items()}
    shown = [name for name in ("many", "few") if len(groups[name])] or ["medium"]
    series = [("OOD", outliers, GREY)] if len(outliers) else []
    series += [(f"{name}-shot ID", groups[name], GROUP_COLOURS[name]) for name in shown]
    for name, values, colour in series:
        density = np.histogram(values, edges)[0] / max(len(values), 1) / np.diff(edges)
        axes.stairs(
            density, edges, label=name, color=colour, fill=name == "OOD", alpha=0.35 if name == "OOD" else 1, lw=1.3
        )
    axes.axvline(threshold, color="black", ls="--", lw=0.8, label="Threshold")
    legend_above(axes)
    return Chart("scores", "Scores", "Images to the right of the threshold are rejected.", figure)


def _by_class_size(axes: Axes, values: Any, counts: np.ndarray) -> None:
    values = np.array(values, dtype=float)
    for name, mask in shot_groups(counts).items():
        if (mask := mask & (counts > 0) & ~np.isnan(values)).any():
            axes.scatter(counts[mask], values[mask], 14, GROUP_COLOURS[name], alpha=0.7, lw=0, label=f"{name}-shot")
            axes.hlines(values[mask].mean(), counts[mask].min() / 1.1, counts[mask].max() * 1.1, GROUP_COLOURS[name])
    log_scale(axes, "x", np.log10(counts.max() / counts[counts > 0].min()))
    axes.set_xlim(counts[counts > 0].min() / 1.6, counts.max() * 1.6)
    if axes.collections:
        legend_above(axes)


def _rejection(label: str, scores: Scores, threshold: float) -> Chart:
    figure, axes = new_axes("Training images in the class", "ID rejected (%)")
    rejected = {row["label"]: row["rejected"] for row in scores.rejected_by_class(threshold)}
    _by_class_size(axes, [rejected.get(label) for label in range(len(scores.counts))], scores.counts)
    caption = f"A point a class, at the threshold of {label}. Bars are the groups' means."
    return Chart("rejection", "Rejection against class size", caption, figure)


def _varies(values: list[float | None]) -> bool:
    """Features that are scaled to one length differ only by rounding, which is not worth a chart."""
    known = [value for value in values if value is not None]
    return bool(known) and not np.allclose(known, known[0], rtol=1e-4, atol=0)


def _geometry(geometry: dict[str, Any], counts: np.ndarray) -> list[Chart]:
    charts = []
    ratio = geometry["radius"]["tail_head_ratio"]
    for key, title, unit, caption in (
        (
            "null_scatter",
            "Classifier-null scatter",
            "Variance",
            "Each class's variance where the logits cannot see it.",
        ),
        ("radius", "Feature radius", "Mean feature length", f"Few-shot over many-shot: {ratio:.2f}." if ratio else ""),
    ):
        if geometry[key] and _varies(geometry[key]["classes"]):
            figure, axes = new_axes("Training images in the class", unit)
            _by_class_size(axes, geometry[key]["classes"], counts)
            charts.append(Chart(key, title, caption, figure))
    if spectra := {name: spectrum for name, spectrum in geometry["spectra"].items() if spectrum}:
        figure, axes = new_axes("Direction", "Eigenvalue + ridge (largest = 1)")
        for name, s in spectra.items():
            values = np.array(s["eigenvalues"]) + s["ridge"]
            legend = f"{name}: {s['effective_rank']:.1f}, {s['log10_condition']:.1f}"
            axes.plot(np.arange(len(values)) + 1, values / values[0], lw=1.3, label=legend)
        log_scale(axes, "x")
        log_scale(axes, "y", max(s["log10_condition"] for s in spectra.values()))
        axes.set_ylim(top=axes.get_ylim()[0] ** -0.35)  # room for the legend
        axes.legend(loc="upper right", labelspacing=0.25, handlelength=1.2)
        caption = "With effective rank and log₁₀ condition number; medians where each class has its own."
        charts.append(Chart("spectra", "Covariance spectra", caption, figure))
    return charts
