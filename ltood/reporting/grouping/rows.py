"""The one table of figures that every view draws from: the terminal, the HTML report, the exports and W&B."""

from typing import Any, Literal, NamedTuple

import numpy as np

from ltood.metrics.thresholds import Scores
from ltood.results import DetectorResults

METRICS = ("auroc", "fpr95", "fpr95_id", "aupr_in", "aupr_out")


class Part(NamedTuple):
    """Which images a row is about: all, one group of OOD sets, one OOD set, or one group of ID classes."""

    kind: Literal["mean", "ood_groups", "sets", "shots"]
    name: str


MEAN = Part("mean", "mean")


class Row(NamedTuple):
    """One detector on one part of the images. A figure that is not known has no key."""

    id_images: int
    ood_images: int
    figures: dict[str, float]


def detector_rows(record: DetectorResults, scores: Scores, ood_groups: dict[str, str]) -> dict[Part, Row]:
    """The row `MEAN` is always there. It also holds the threshold's rates and the estimate."""
    point = record["threshold"]
    outliers = {name: len(values) for name, values in scores.outliers().items()}
    overall: dict[str, Any] = {
        **(record["mean"] or {}),
        "keep": point["keep"],
        "id_rejected": point["id_rejected"]["all"],
        "worst_class_rejected": max((worst["rejected"] for worst in point["worst_classes"]), default=0.0),
        "ood_recall": point["ood_recall"]["mean"],
    }
    overall |= {f"estimate/{key}": value for key, value in (record["estimate"] or {}).items() if key != "on"}
    rows = {MEAN: _row(len(scores.test), sum(outliers.values()), overall)}
    for name, metrics in record["sets"].items():
        known = len(scores.test) + len(scores.ood[name]) - outliers[name]  # SC-OOD counts some of a set as ID
        figures = {**metrics, "ood_recall": point["ood_recall"]["sets"][name]}
        rows[Part("sets", name)] = _row(known, outliers[name], figures)
    for name, metrics in record["ood_groups"].items():
        images = sum(count for member, count in outliers.items() if ood_groups.get(member) == name)
        rows[Part("ood_groups", name)] = _row(len(scores.test), images, dict(metrics))
    for name, classes in scores.groups.items():
        if shot := record["shots"].get(name):
            rows[Part("shots", name)] = _row(int(np.sum(classes[scores.labels])), sum(outliers.values()), dict(shot))
    return rows


def _row(id_images: int, ood_images: int, figures: dict[str, Any]) -> Row:
    return Row(id_images, ood_images, {key: value for key, value in figures.items() if value is not None})
