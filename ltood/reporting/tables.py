"""The paper's table, models by detectors, and its exports."""

import csv
import io
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from ltood.reporting import text
from ltood.reporting.runs import Comparison, Model, Spread, lookup

FPR95 = "FPR95 is the share of ID images rejected when 95% of OOD is caught"
FPR95_ID = "FPR95-ID is the share of OOD accepted when 95% of ID is kept"
MISSING = "–"


@dataclass
class Cell:
    value: str
    second: str = ""
    best: bool = False


@dataclass
class Table:
    caption: str
    header: list[str]
    rows: list[list[Cell]]


def show(value: float | Spread | None, digits: int = 2) -> str:
    if isinstance(value, Spread):
        return value.show(digits)
    return MISSING if value is None else f"{value:.{digits}f}"


def _column(values: list[Spread | None], rivals: list[Any] | None = None, digits: int = 2) -> list[Cell]:
    """The largest is marked among rows that have the same entry in `rivals`, where there are several."""
    rivals = rivals or [None] * len(values)
    fields: dict[Any, list[float]] = defaultdict(list)
    for value, rival in zip(values, rivals, strict=True):
        fields[rival] += [value.mean] if value else []
    return [
        Cell(show(value, digits), best=bool(value and len(fields[rival]) > 1 and value.mean == max(fields[rival])))
        for value, rival in zip(values, rivals, strict=True)
    ]


def main_table(comparison: Comparison) -> Table:
    models, detectors = comparison.models, comparison.detectors
    hardware = [model.hardware for model in models]
    several = len(set(filter(None, hardware))) > 1
    accuracy, les = _column([m.at("accuracy", "all") for m in models]), _column([m.at("les") for m in models], hardware)
    rows = []
    for i, model in enumerate(models):
        cells = _column([model.at("detectors", label, "mean", "auroc") for label in detectors])
        for label, cell in zip(detectors, cells, strict=True):
            fpr = model.at("detectors", label, "mean", "fpr95")
            cell.second = show(fpr) if fpr else ""
        seconds = model.hours and model.over_seeds(lambda results: results["cost"]["train_seconds"])
        rows.append(
            [Cell(model.label), Cell(str(len(model.runs))), *cells, accuracy[i], Cell(show(seconds, 1)), les[i]]
        )
        rows[-1] += [Cell(model.hardware or MISSING)] * several
    timed = "LES compares only on the same hardware" if several else f"Timed on {next(filter(None, hardware), None)}"
    caption = (
        f"{comparison.data['name']}: mean AUROC / FPR95 over the OOD sets, in percent. {FPR95}. "
        "± is the standard deviation over seeds. Marked: each model's best detector, and the best accuracy and LES."
    ) + (f" {timed}." if any(hardware) else "")
    header = ["Model", "Seeds", *detectors, "Accuracy", "Seconds", "LES", *["Hardware"] * several]
    return Table(caption, header, rows)


def detector_table(model: Model) -> Table:
    """One model's detectors against each OOD set and each group of classes."""
    first = next(iter(model.runs[0].results["detectors"].values()))
    columns = {"AUROC": ("mean", "auroc"), "FPR95": ("mean", "fpr95"), "FPR95-ID": ("mean", "fpr95_id")}
    paths: list[tuple[str, tuple[str, ...]]] = [*columns.items()]
    paths += [(f"{name} (mean)", ("ood_groups", name, "auroc")) for name in first["ood_groups"]]
    paths += [(name, ("sets", name, "auroc")) for name in first["sets"]]
    paths += [(f"{name}-shot", ("shots", name, "auroc")) for name in ("many", "few") if first["shots"][name]]
    cells = []
    for _, path in paths:
        values = [model.at("detectors", label, *path) for label in model.detectors]
        cells.append(_column(values) if path[-1] == "auroc" else [Cell(show(value)) for value in values])
    own = model.runs[0].results["own_detector"]
    names = [Cell(label + " (own)" * (label == own)) for label in model.detectors]
    caption = f"In percent; after the three means, AUROC by OOD set and by group of ID classes. {FPR95}; {FPR95_ID}."
    return Table(
        caption, ["Detector", *(name for name, _ in paths)], [list(row) for row in zip(names, *cells, strict=True)]
    )


def threshold_table(points: dict[str, dict[str, Any]], calibration: dict[str, Any]) -> Table:
    """Who is rejected at each detector's threshold."""
    groups = ("all", "many", "medium", "few")
    rows = [
        [Cell(label), *(Cell(show(p["id_rejected"][g], 1)) for g in groups), Cell(show(p["ood_recall"]["mean"], 1))]
        for label, p in points.items()
    ]
    count, keep = calibration["images"], next(iter(points.values()))["keep"]
    caption = f"In percent. The threshold keeps {keep:g}% of " + (
        f"{count} val images; the rates are on the test sets."
        if calibration["on"] == "val"
        else f"{count} test images, since there is no held-out val; the ID rates are on the other half of the test set."
    )
    return Table(caption, ["Detector", "ID rejected", "many", "medium", "few-shot", "OOD caught"], rows)


def _lines(table: Table, escape: Any, bold: str) -> list[list[str]]:
    def render(cell: Cell) -> str:
        value = bold % escape(cell.value) if cell.best else escape(cell.value)
        return f"{value} / {escape(cell.second)}" if cell.second else value

    return [[escape(name) for name in table.header], *([render(cell) for cell in row] for row in table.rows)]


def markdown(table: Table) -> str:
    body = tabulate(_lines(table, text.for_markdown, "**%s**"), "firstrow", "github", disable_numparse=True)
    return f"{body}\n\n{text.for_markdown(table.caption)}\n"


def latex(table: Table) -> str:
    body = tabulate(_lines(table, text.for_latex, r"\textbf{%s}"), "firstrow", "latex_raw", disable_numparse=True)
    return f"\\begin{{table}}\n\\centering\n\\caption{{{text.for_latex(table.caption)}}}\n{body}\n\\end{{table}}\n"


METRICS = ("auroc", "fpr95", "fpr95_id", "aupr_in", "aupr_out")


def tidy_csv(comparison: Comparison) -> str:
    """A row for each run, detector and OOD set, at full precision."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    about = {
        "seed": ("seed",),
        "accuracy": ("accuracy", "all"),
        "train_seconds": ("cost", "train_seconds"),
        "les": ("les",),
    }
    writer.writerow(["data", "model", "run", "hardware", "detector", "ood_set", *METRICS, *about])
    for model in comparison.models:
        for run in model.runs:
            for label, record in run.results["detectors"].items():
                for name, row in [("mean", record["mean"]), *record["sets"].items()]:
                    names = (comparison.data["name"], model.label, run.results["name"], run.hardware or "", label, name)
                    numbers = [*(row[key] for key in METRICS), *(lookup(run.results, *p) for p in about.values())]
                    writer.writerow([*map(text.for_csv, names), *numbers])
    return buffer.getvalue()
