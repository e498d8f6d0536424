"""The tables for someone who deploys one run: what a threshold rejects, and how each class fares."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ltood.reporting.grouping.runs import Run, Scored
from ltood.reporting.tables import sentences
from ltood.reporting.tables.cells import Cell, Column, Table, from_columns, number, titles
from ltood.results import OperatingPoint, Results

KEEPS = (80, 90, 95, 98, 99)
MOST_CONFUSIONS = 8


def _rate_columns(scored: Scored, points: Sequence[OperatingPoint]) -> list[Column]:
    """The rates of thresholds that were all rated on the images of `scored`."""
    scores = scored.scores
    labels = scores.labels[scores.rated]
    images = {"all": len(labels)}
    images |= {group: int(np.sum(classes[labels])) for group, classes in scores.groups.items()}
    columns = []
    for group, count in images.items():
        title = Cell("ID rejected" if group == "all" else f"{group}-shot", remark=f"n={count:,}")
        columns.append((title, [number(point["id_rejected"][group], 1) for point in points]))
    outliers = sum(map(len, scores.outliers().values()))
    caught = [number(point["ood_recall"]["mean"], 1) for point in points]
    return [(Cell("OOD caught", remark=f"n={outliers:,}"), caught), *columns]


def _caption(scored: Scored) -> str:
    caught = " OOD caught is the mean over the OOD sets." if scored.record["sets"] else ""
    return f"In percent. {sentences.calibration(scored.evaluation.results)}{caught}"


def threshold_table(name: str, scored: Scored, point: OperatingPoint) -> Table:
    """One threshold, which need not be the run's own."""
    columns = [(Cell("Detector"), [Cell(name)]), (Cell("Keep"), [Cell(f"{point['keep']:g}")])]
    worst = sentences.worst_classes(scored.evaluation.results["data"], point)
    caption = f"Most often rejected: {worst}. {_caption(scored)}"
    return Table(caption, *from_columns(columns + _rate_columns(scored, [point])))


def threshold_tables(run: Run) -> list[Table]:
    """Every detector's threshold. Each evaluation of the run has a table, since each has its own calibration."""
    tables = []
    for evaluation in run.evaluations:
        detectors = {name: scored for name, scored in run.detectors.items() if scored.evaluation is evaluation}
        if not detectors:
            continue
        first = next(iter(detectors.values()))
        points = [scored.record["threshold"] for scored in detectors.values()]
        worst = [Cell(sentences.worst_classes(evaluation.results["data"], point, most=2)) for point in points]
        columns = [
            (Cell("Detector"), titles(*detectors)),
            (Cell("Keep"), [Cell(f"{point['keep']:g}") for point in points]),
            *_rate_columns(first, points),
            (Cell("Most often rejected"), worst),
        ]
        tables.append(Table(_caption(first), *from_columns(columns)))
    return tables


def keep_table(run: Run) -> Table:
    """What each choice of `keep` costs in known images, and catches of the unknown."""
    scored = run.detectors[run.default_detector]
    own = scored.record["threshold"]
    # The largest of n scores keeps n / (n + 1) of new images, so no threshold can promise more.
    most = 100 * len(scored.scores.calibration) / (len(scored.scores.calibration) + 1)
    others = [scored.scores.operating_point(keep) for keep in KEEPS if keep <= most and keep != own["keep"]]
    points = sorted([own, *others], key=lambda point: point["keep"])
    keeps = [Cell(f"{point['keep']:g}", remark="this run" if point is own else "") for point in points]
    worst = [Cell(sentences.worst_classes(run.results["data"], point, most=2)) for point in points]
    columns = [(Cell("Keep"), keeps), *_rate_columns(scored, points), (Cell("Most often rejected"), worst)]
    caption = f"{_caption(scored)} Choose another with the option --keep of ltood predict."
    if most < max(KEEPS):
        caption += f" There are too few images to set a threshold that keeps more than {most:.1f}%."
    if not scored.record["sets"]:
        caption += " What each choice catches cannot be measured without examples of the unknown (data.ood)."
    return Table(caption, *from_columns(columns))


class ClassRow(NamedTuple):
    name: str
    training_images: int
    test_images: int
    accuracy: float | None
    rated_images: int  # the test images that the rejection rate is on
    rejected: float | None


def class_rows(run: Run) -> list[ClassRow]:
    """At the default detector's threshold, with the most often rejected class first."""
    data = run.results["data"]
    by_class = run.results["by_class"]
    scored = run.detectors[run.default_detector]
    rates = {row["label"]: row for row in scored.scores.rejected_by_class(scored.record["threshold"]["value"])}
    tested = np.bincount(scored.scores.labels, minlength=len(data["class_counts"]))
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


def class_table(run: Run) -> Table:
    rows = class_rows(run)
    rejected = [
        Cell(
            number(row.rejected, 1).value,
            remark=f"of {row.rated_images:,}" if row.rated_images != row.test_images else "",
        )
        for row in rows
    ]
    tested = "Test images" if run.results["data"]["tested_on"] == "test" else "Images checked"
    columns = [
        (Cell("Class"), [Cell(row.name) for row in rows]),
        (Cell("Training images"), [Cell(f"{row.training_images:,}") for row in rows]),
        (Cell(tested), [Cell(f"{row.test_images:,}") for row in rows]),
        (Cell("Accuracy"), [number(row.accuracy, 1) for row in rows]),
        (Cell("Rejected"), rejected),
    ]
    caption = (
        f"All {len(rows):,} classes, in percent, the most often rejected by {run.default_detector} first. "
        "A rate on a handful of images is rough."
    )
    return Table(caption, *from_columns(columns))


def confusion_table(results: Results) -> Table | None:
    """None where no image was misclassified, or the predictions are not known."""
    by_class = results["by_class"]
    if not by_class or not by_class["confusions"]:
        return None
    rows = []
    for confusion in by_class["confusions"][:MOST_CONFUSIONS]:
        names = [sentences.class_name(results["data"], label) for label in (confusion["label"], confusion["predicted"])]
        rows.append(titles(*names, f"{confusion['images']:,} of {by_class['test_images'][confusion['label']]:,}"))
    caption = "The most frequent wrong classifications, whether or not the image was then rejected."
    return Table(caption, titles("Class", "Taken for", "Images"), rows)
