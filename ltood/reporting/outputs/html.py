"""The report: one HTML file that needs no network."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from ltood import files
from ltood.reporting.grouping.comparison import Comparison, SeedGroup
from ltood.reporting.grouping.paper import PaperRow
from ltood.reporting.grouping.rows import MEAN
from ltood.reporting.tables import decisions, notices, ranking, sentences
from ltood.reporting.tables.cells import show
from ltood.reporting.tables.curves import curve_tables
from ltood.runtime.progress import progress

if TYPE_CHECKING:
    from ltood.reporting.figures.style import Chart


class Tile(NamedTuple):
    title: str
    value: str
    remark: str


def render_page(template_name: str, **values: Any) -> str:
    """Fill in one of this package's templates. Every value is escaped, so users' names stay text."""
    loader = jinja2.PackageLoader("ltood.reporting.outputs")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template_name).render(**values)


def write_report(comparisons: list[Comparison], path: Path, paper: Sequence[PaperRow] = ()) -> None:
    sections = [_section(comparison, paper) for comparison in comparisons]
    paper_table = ranking.paper_table(paper) if paper else None
    study = ranking.study_table(comparisons)
    files.write(path, render_page("report.html", sections=sections, study=study, paper=paper_table))


def _section(comparison: Comparison, paper: Sequence[PaperRow]) -> dict[str, Any]:
    from ltood.reporting.figures.cost import cost_charts  # matplotlib is slow to import, and other pages do without

    return {
        "data": comparison.data,
        "sizes": sentences.sizes(comparison.groups[0].first),
        "table": ranking.main_table(comparison),
        "costs": [_drawn(chart) for chart in cost_charts(comparison, paper)],
        "curves": curve_tables(comparison),
        "groups": [_details(group) for group in progress(comparison.groups, "Drawing the report")],
    }


def _details(group: SeedGroup) -> dict[str, Any]:
    from ltood.reporting.figures.one_run import run_charts

    run = group.first
    point = run.detectors[run.default_detector].record["threshold"]
    return {
        "name": group.name,
        "runs": group.runs,
        "results": run.results,
        "default": run.default_detector,
        "tiles": _tiles(group),
        "keep": point["keep"],
        "worst": sentences.worst_classes(run.results["data"], point),
        "keeps": decisions.keep_table(run),
        "classes": decisions.class_table(run),
        "confusions": decisions.confusion_table(run.results),
        "mistakes": run.evaluations[0].folder.read_mistakes(),
        "detectors": ranking.detector_table(group),
        "estimates": ranking.estimate_table(group),
        "intervals": ranking.interval_table(group),
        "thresholds": decisions.threshold_tables(run),
        "charts": [_drawn(chart) for chart in run_charts(run)],
        "record": [sentences.cost(run), *notices.attributed([group], sentences.record)],
    }


def _tiles(group: SeedGroup) -> list[Tile]:
    """The headline figures. Those of the threshold are the first seed's, as is the table that follows them."""
    run = group.first
    default = run.default_detector
    overall = run.detectors[default].rows[MEAN]
    tiles = []
    if accuracy := group.accuracy():
        shots = [
            f"{name}-shot {show(of.mean, 1)}" for name in ("many", "medium", "few") if (of := group.accuracy(name))
        ]
        tiles.append(Tile("Accuracy (%)", show(accuracy, 1), ", ".join(shots)))
    seed = f", in {run.name}" if len(group.runs) > 1 else ""
    if "id_rejected" in overall.figures:
        rated = sentences.counted(int(run.detectors[default].scores.rated.sum()), "image")
        is_circular = run.results["calibration"]["on"] == run.results["data"]["tested_on"]
        remark = f"by construction: these {rated} set the threshold" if is_circular else f"of {rated}{seed}"
        tiles.append(Tile("Known images rejected (%)", show(overall.figures["id_rejected"], 1), remark))
    if "ood_recall" in overall.figures:
        remark = f"mean over the sets, {sentences.counted(overall.ood_images, 'image')}{seed}"
        tiles.append(Tile("Unknown images caught (%)", show(overall.figures["ood_recall"], 1), remark))
    if auroc := group.figure(default, "auroc"):
        tiles.append(Tile(f"AUROC of {default}", show(auroc, 1), "50 is guessing, 100 is perfect"))
    elif estimate := group.figure(default, "estimate/auroc"):
        remark = f"spread {show(group.figure(default, 'estimate/spread'), 1)}; 50 is guessing, 100 is perfect"
        tiles.append(Tile(f"Estimated AUROC of {default}", show(estimate, 1), remark))
    if run.hardware:
        seconds = ranking.seconds_cell(group)
        remarks = [seconds.remark, f"LES {show(group.les)}" if group.les else ""]
        tiles.append(Tile("Training (seconds)", seconds.value, "; ".join(filter(None, remarks))))
    return tiles


def _drawn(chart: "Chart") -> dict[str, str]:
    from ltood.reporting.figures.style import render

    return {"title": chart.title, "caption": chart.caption, "svg": base64.b64encode(render(chart, "svg")).decode()}
