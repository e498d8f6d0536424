"""The shape of a run's results. They are plain dictionaries, and `results.json` holds them as they are.

Every rate is in percent. This module imports nothing heavy, so that reports start quickly.
"""

import math
from typing import Any, Literal, NotRequired, TypedDict

from ltood.provenance import Cost, Progress

PAPER_SIX = ("energy", "msp", "mahalanobis", "rp_md", "hc_md", "hpm")  # the scores that LES is about
FORMAT = 3  # of results, checkpoints, banks and configs

HeldOut = Literal["val", "half of test", "part of train", "cross-validation"]
TestedOn = Literal["test"] | HeldOut


class OODMetrics(TypedDict):
    auroc: float
    fpr95: float
    fpr95_id: float
    aupr_in: float
    aupr_out: float
    oscr: NotRequired[float]  # where the model has logits; not in format 1


class ShotMetrics(TypedDict):
    """With only one group of classes on the ID side. The first two are None where there is no OOD set."""

    auroc: float | None
    fpr95: float | None
    rejected: float | None


class OODRecall(TypedDict):
    mean: float | None
    sets: dict[str, float]


class RejectedClass(TypedDict):
    label: int
    rejected: float
    images: int


class OperatingPoint(TypedDict):
    """A threshold, and what it does to the test images."""

    keep: float
    value: float
    id_rejected: dict[str, float | None]  # all, many, medium, few
    worst_classes: list[RejectedClass]  # the most often rejected first
    ood_recall: OODRecall
    error: NotRequired[float | None]  # the wrongly classified among the accepted known images
    estimated_recall: NotRequired[float | None]  # of `ood_val`, or of classes that were left out
    max_error: NotRequired[float]  # the budget that it was set by, if it was


class Trial(TypedDict):
    params: dict[str, Any]
    auroc: float


class Tuning(TypedDict):
    on: dict[str, Any]
    chosen: dict[str, Any]
    auroc: float
    tried: list[Trial]


class Estimate(TypedDict):
    """A detector's AUROC, estimated with no test image."""

    on: Literal["classes left out", "ood_val"]
    auroc: float
    spread: float  # the standard deviation over the folds of classes, or the standard error on ood_val
    far_auroc: float | None  # against made-up images that resemble no class: noise, patterns, drawings


class DetectorResults(TypedDict):
    name: str
    params: dict[str, Any]
    given: dict[str, Any]  # the parameters that the user set
    tuned: bool  # whether the others were open to tuning
    tuning: Tuning | None
    estimate: Estimate | None
    seconds: float
    mean: OODMetrics | None  # None where there is no OOD set
    sets: dict[str, OODMetrics]
    ood_groups: dict[str, OODMetrics]
    shots: dict[str, ShotMetrics | None]
    threshold: OperatingPoint
    aurc: NotRequired[float | None]  # the area under the risk-coverage curve of the tested known images
    full_spectrum: NotRequired[dict[str, Any]]  # `mean`, `sets` and `ood_groups`, with the shifted images as known
    code: NotRequired[str]  # a digest of a plug-in detector's code


class DataRecord(TypedDict):
    """Which images the figures belong to. Sets are named `train`, `val`, `test`, `aux`, `ood_NAME`, `ood_val_NAME`."""

    name: str
    id: str  # runs are ranked together only where this agrees
    format1_id: str | None  # the id that format 1 gave the same images, if its figures compare with these
    identified_by: str
    fingerprints: dict[str, str]
    sizes: dict[str, int]  # after the copies were left out
    left_out: dict[str, dict[str, int]]  # by set, how many copies of which other set's images it lost
    tested_on: TestedOn  # which ID images stand in the figures; `sizes["test"]` counts them
    classes: list[str] | None
    class_counts: list[int]  # of the images that the model was trained on
    shot_groups: list[str]  # many, medium or few, for each class
    ood_groups: dict[str, str]


class Calibration(TypedDict):
    """Which ID images set the thresholds. Where `on` is also `tested_on`, the same images give the ID rates."""

    on: HeldOut
    images: int


class Confusion(TypedDict):
    label: int
    predicted: int
    images: int


class ClassResults(TypedDict):
    """Lists have one entry a class."""

    test_images: list[int]
    accuracy: list[float | None]
    confusions: list[Confusion]  # the most frequent first


class Best(TypedDict):
    detector: str
    auroc: float


class Results(TypedDict):
    format: int
    name: str
    method: str
    source: str | None
    seed: int | None
    model_id: str  # equal for the same weights, preprocessing and views
    recipe: str  # equal for trainings that differ only in their seed; evaluation options do not move it
    settings: dict[str, Any] | None  # as in Provenance
    progress: Progress | None  # None for a model that was trained elsewhere, and for format 1
    evidence: dict[str, Any] | None  # as in Provenance
    accuracy: dict[str, float | None]  # all, many, medium, few
    by_class: ClassResults | None  # None without logits, and for format 1
    calibration_error: NotRequired[float | None]
    shifted: NotRequired[dict[str, float | None]]  # the accuracy on each set of shifted images
    cost: Cost
    les: float | None
    best: Best | None
    default_detector: str
    default_reason: str | None  # a sentence on how it was chosen
    verdict: str | None  # set when no detector tells known images from unknown ones; views show it first
    own_detector: str | None
    calibration: Calibration
    detectors: dict[str, DetectorResults]
    skipped: dict[str, str]
    failed: NotRequired[dict[str, str]]  # the detectors that crashed, with the cause; they are not `skipped`
    warnings: list[str]
    suspects: NotRequired[dict[str, int]]  # how many rows `suspects.csv` has: `listed`, and of those `sure`
    data: DataRecord
    geometry: dict[str, Any] | None  # None if the diagnostics failed
    history: list[dict[str, float]]
    versions: dict[str, str]
    accuracy_without_mirror: NotRequired[dict[str, float | None]]  # only where `accuracy` is from two views
    added_ood: NotRequired[dict[str, dict[str, Any]]]  # the sources of the OOD sets that `ltood extend` added


def stopped_early(progress: Progress | None) -> bool:
    return progress is not None and progress["steps"] < (progress["planned_steps"] or math.inf)


def device_hours(cost: Cost | None) -> float | None:
    """Return the cost in device-hours, or None unless all of it is known. That of pretrained weights is not."""
    if not cost or not cost["train_seconds"] or not cost["devices"] or cost.get("excludes"):
        return None
    return cost["train_seconds"] * cost["devices"] / 3600


def les(best_auroc: float | None, cost: Cost | None) -> float | None:
    """Return `log10(best mean AUROC in percent / device-hours)`, or None if either is not known.

    >>> les(80, {"train_seconds": 72, "devices": 4, "device_name": "a GPU"})
    3.0
    """
    hours = device_hours(cost)
    return math.log10(best_auroc / hours) if hours and best_auroc else None
