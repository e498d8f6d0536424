"""The report: one HTML file that needs no network."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from ltood import files
from ltood.evaluation import bootstrap, storage
from ltood.progress import progress
from ltood.reporting import tables
from ltood.reporting.cost_figure import cost_chart
from ltood.reporting.figures import run_charts
from ltood.reporting.paper import PaperRow
from ltood.reporting.runs import Comparison, Model
from ltood.reporting.style import Chart, render
from ltood.reporting.tables import Cell, Table
from ltood.reporting.terminal import cost_sentence


def interval_table(model: Model) -> Table:
    draws = bootstrap.resampled_auroc([{label: run.scores[label] for label in model.detectors} for run in model.runs])
    means = {label: at.mean for label in model.detectors if (at := model.at("detectors", label, "mean", "auroc"))}
    best, *_ = ranked = sorted(means, key=lambda label: -means[label])
    rows = []
    for label in ranked:
        low, high = bootstrap.interval(draws[best] - draws[label])
        behind = [f"{means[best] - means[label]:.2f}", f"{low:.2f} to {high:.2f}", "yes" if low > 0 else "unclear"]
        cells = [label, f"{means[label]:.2f}", "{:.2f} to {:.2f}".format(*bootstrap.interval(draws[label]))]
        rows.append([Cell(value) for value in cells + ([tables.MISSING] * 3 if label == best else behind)])
    caption = (
        f"Behind is the gap to {best}. 95% intervals from {bootstrap.DRAWS} paired resamples of the test images. "
        "They show the luck of the test sets, not of training, "
        "and are not corrected for the number of comparisons."
    )
    return Table(caption, ["Detector", "AUROC", "Interval", "Behind", "Interval", "Differs"], rows)


def paper_table(rows: Sequence[PaperRow]) -> Table:
    cells = [
        [
            Cell(r.name),
            *(Cell(c.split("/")[0], c.split("/")[1]) for c in r.cells.values()),
            Cell(f"{r.accuracy:.2f}"),
            Cell(f"{r.les:.2f}"),
        ]
        for r in rows
    ]
    caption = (
        "AUROC / FPR95 as printed by Peng, Chen and Gu (arXiv 2605.17799), not measured here. Their OOD sets, hardware "
        "and FPR95 convention are not stated, so these rows give context and no ranking."
    )
    return Table(caption, ["Model", *rows[0].cells, "Accuracy", "LES"], cells)


def cost_charts(comparison: Comparison, paper: Sequence[PaperRow]) -> list[Chart]:
    charts = (cost_chart(models, hardware, paper) for hardware, models in comparison.by_hardware().items())
    return [chart for chart in charts if chart]


def _model_view(model: Model) -> dict[str, Any]:
    run = model.runs[0]
    points = {label: record["threshold"] for label, record in run.results["detectors"].items()}
    return {
        "label": model.label,
        "runs": model.runs,
        "results": run.results,
        "accuracy": {group: tables.show(model.at("accuracy", group), 1) for group in run.results["accuracy"]},
        "auroc": tables.show(model.at("detectors", run.results["default_detector"], "mean", "auroc"), 1),
        "les": tables.show(model.at("les")),
        "cost": cost_sentence(run),
        "detectors": tables.detector_table(model),
        "intervals": interval_table(model),
        "thresholds": tables.threshold_table(points, run.results["calibration"]),
        "charts": [_drawn(chart) for chart in run_charts(run)],
        "mistakes": storage.read_json(run.folder / storage.MISTAKES),
    }


def _notices(models: Sequence[Model]) -> list[str]:
    """Each warning once, with the models that it concerns unless that is all of them."""
    concerned: dict[str, list[str]] = {}
    for model in models:
        for warning in dict.fromkeys(warning for run in model.runs for warning in run.results["warnings"]):
            concerned.setdefault(warning, []).append(model.label)
    return [text if len(of) == len(models) else f"{', '.join(of)}: {text}" for text, of in concerned.items()]


def _drawn(chart: Chart) -> dict[str, str]:
    return {"title": chart.title, "caption": chart.caption, "svg": base64.b64encode(render(chart, "svg")).decode()}


def write_report(comparisons: list[Comparison], path: Path, paper: Sequence[PaperRow] = ()) -> None:
    sections = [
        {
            "data": comparison.data,
            "notices": _notices(comparison.models),
            "table": tables.main_table(comparison),
            "costs": [_drawn(chart) for chart in cost_charts(comparison, paper)],
            "models": [_model_view(model) for model in progress(comparison.models, "Drawing the report")],
        }
        for comparison in comparisons
    ]
    loader = jinja2.PackageLoader("ltood.reporting", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = environment.get_template("report.html").render(sections=sections, paper=paper and paper_table(paper))
    files.write(path, page)
