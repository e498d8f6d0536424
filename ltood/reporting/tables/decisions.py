"""The tables for someone who deploys one model: what a threshold rejects, and how each class fares."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ltood.metrics.thresholds import most_keep
from ltood.reporting.grouping.runs import MEAN, DetectorEntry, EvaluatedModel
from ltood.reporting.tables import sentences
from ltood.reporting.tables.cells import Cell, Column, Table, column, show
from ltood.results import OperatingPoint, Results

KEEPS = (80, 90, 95, 98, 99)
MOST_CONFUSIONS = 8


def _rates(caption: str, first: list[Column], entry: DetectorEntry, points: Sequence[OperatingPoint]) -> Table:
    """Tabulate thresholds that were all rated on the images of `entry`, after the columns `first`."""
    results = entry.folder.results
    labels = entry.scores.labels[entry.scores.rated]
    caught = [point["ood_recall"]["mean"] for point in points]
    columns = [*first, column("OOD caught", caught, 1, f"n={entry.rows[MEAN].ood_images:,}")]
    if not entry.record["sets"]:
        columns.append(column("OOD caught", [point.get("estimated_recall") for point in points], 0, "estimated"))
    columns.append(column("Wrong", [point.get("error") for point in points], 1, "of accepted"))
    images = {"all": len(labels)} | {name: int(classes[labels].sum()) for name, classes in entry.scores.groups.items()}
    for name, count in images.items():
        title = "ID rejected" if name == "all" else f"{name}-shot"
        columns.append(column(title, [point["id_rejected"][name] for point in points], 1, f"n={count:,}"))
    worst = [sentences.worst_classes(results["data"], point, most=2) for point in points]
    ood = (
        "is the mean over the OOD sets"
        if entry.record["sets"]
        else "is measured only on examples of the unknown (data.ood)"
    )
    notes = [sentences.calibration(results), f"OOD caught {ood}."]
    return Table(caption, [*columns, column("Most often rejected", worst)], notes)


def threshold_tables(model: EvaluatedModel) -> Iterator[Table]:
    """Yield every detector's threshold, in one table for each folder, since each has its own calibration."""
    for folder in model.folders.values():
        if entries := {name: entry for name, entry in model.detectors.items() if entry.folder is folder}:
            points = [entry.record["threshold"] for entry in entries.values()]
            first = [column("Detector", entries), column("Keep", [f"{point['keep']:g}" for point in points])]
            yield _rates("What each detector rejects, in percent.", first, next(iter(entries.values())), points)


def keep_table(model: EvaluatedModel) -> Table:
    """Return what each choice of `keep` costs in known images, and catches of the unknown."""
    entry = model.default
    own = entry.record["threshold"]
    most = most_keep(len(entry.scores.calibration))
    others = [entry.scores.operating_point(keep) for keep in KEEPS if keep <= most and keep != own["keep"]]
    points = sorted([own, *others], key=lambda point: point["keep"])
    keeps = [Cell(f"{point['keep']:g}", remark="this run" if point is own else "") for point in points]
    caption = f"What {model.default_detector} rejects in the run {model.name} at each choice of keep, in percent."
    table = _rates(caption, [column("Keep", keeps)], entry, points)
    table.notes.append("Choose another with the option --keep or --max_error of ltood predict.")
    if most < max(KEEPS):
        table.notes.append(f"There are too few images to set a threshold that keeps more than {most:.1f}%.")
    return table


class ClassRow(NamedTuple):
    name: str
    training_images: int
    test_images: int
    accuracy: float | None
    rated_images: int  # the test images that the rejection rate is on
    rejected: float | None


def class_rows(model: EvaluatedModel) -> list[ClassRow]:
    """Return each class's figures at the default detector's threshold, the most often rejected class first."""
    data = model.results["data"]
    by_class = model.results["by_class"]
    entry = model.default
    rates = {row["label"]: row for row in entry.scores.rejected_by_class(entry.record["threshold"]["value"])}
    tested = np.bincount(entry.scores.labels, minlength=len(data["class_counts"]))
    rows = [
        ClassRow(
            name=sentences.class_name(data, label),
            training_images=count,
            test_images=int(tested[label]),
            accuracy=by_class["accuracy"][label] if by_class else None,
            rated_images=rates[label]["images"] if label in rates else 0,
            rejected=rates[label]["rejected"] if label in rates else None,
        )
        for label, count in enumerate(data["class_counts"])
    ]
    return sorted(rows, key=lambda row: (-(row.rejected or 0), row.accuracy or 0))


def class_table(model: EvaluatedModel) -> Table:
    rows = class_rows(model)
    rated = [f"of {row.rated_images:,}" if row.rated_images != row.test_images else "" for row in rows]
    tested = "Test images" if model.results["data"]["tested_on"] == "test" else "Images checked"
    columns = [
        column("Class", [row.name for row in rows]),
        column("Training images", [f"{row.training_images:,}" for row in rows]),
        column(tested, [f"{row.test_images:,}" for row in rows]),
        column("Accuracy", [row.accuracy for row in rows], 1),
        column("Rejected", [Cell(show(row.rejected, 1), remark=of) for row, of in zip(rows, rated, strict=True)]),
    ]
    caption = (
        f"The classes in the run {model.name}, in percent, the most often rejected by {model.default_detector} first."
    )
    return Table(caption, columns, ["A rate on a handful of images is rough."])


def confusion_table(results: Results) -> Table | None:
    """Return the main confusions, or None where no image was misclassified or the predictions are not known."""
    by_class = results["by_class"]
    if not by_class or not (found := by_class["confusions"][:MOST_CONFUSIONS]):
        return None
    columns = [
        column("Class", [sentences.class_name(results["data"], one["label"]) for one in found]),
        column("Taken for", [sentences.class_name(results["data"], one["predicted"]) for one in found]),
        column("Images", [f"{one['images']:,} of {by_class['test_images'][one['label']]:,}" for one in found]),
    ]
    return Table("The most frequent wrong classifications, whether or not the image was then rejected.", columns)
