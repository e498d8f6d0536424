"""OOD and classification metrics, all in percent."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ltood.errors import require
from ltood.results import ClassResults, Confusion, OODMetrics

MOST_CONFUSIONS = 20


def _scores(values: ArrayLike, side: str) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor, perhaps on a GPU or in bf16
        values = values.detach().cpu().double().numpy()
    scores = np.asarray(values, dtype=float)
    require(scores.ndim == 1 and len(scores), f"The {side} scores must be a non-empty vector")
    require(not np.isnan(scores).any(), f"The {side} scores contain NaN")
    return scores


def shares_below(sorted_scores: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return, for each of `scores`, the share of `sorted_scores` below it. A tie counts half."""
    twice_below = np.searchsorted(sorted_scores, scores, "left") + np.searchsorted(sorted_scores, scores, "right")
    return twice_below / (2 * len(sorted_scores))


def auroc(id_scores: ArrayLike, ood_scores: ArrayLike) -> float:
    """Return the chance that an OOD image scores above an ID image.

    >>> auroc([1, 2, 3, 4], [3, 5])
    81.25
    """
    return 100 * float(shares_below(np.sort(_scores(id_scores, "ID")), _scores(ood_scores, "OOD")).mean())


def _at_least(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds, "left")


def average_precision(negatives: np.ndarray, positives: np.ndarray) -> float:
    """Return the mean, over the positives, of the precision at each one's score."""
    caught = _at_least(positives, positives)
    return 100 * float(np.mean(caught / (caught + _at_least(negatives, positives))))


def fpr95(negatives: np.ndarray, positives: np.ndarray) -> float:
    """Return the share of negatives at or above the threshold that catches 95% of the positives."""
    caught = -(-95 * len(positives) // 100)
    return 100 * float(np.mean(negatives >= np.sort(positives)[-caught]))


def oscr(known: np.ndarray, is_right: np.ndarray, ood: np.ndarray) -> float:
    """Return the area under the share of ID accepted and rightly classified, against the share of OOD accepted.

    That is the chance that an ID image is rightly classified and also scores below an OOD image.

    >>> oscr(np.array([1.0, 2, 3, 6]), np.array([True, False, True, True]), np.array([4.0, 5]))
    50.0
    """
    return 100 * float(np.mean(np.where(is_right, 1 - shares_below(np.sort(ood), known), 0)))


def ood_metrics(id_scores: ArrayLike, ood_scores: ArrayLike) -> OODMetrics:
    """Return the five metrics, in percent, of two vectors of scores that are larger for OOD.

    `fpr95` is the share of ID rejected when 95% of OOD is caught. `fpr95_id` is the share of OOD accepted when 95% of
    ID is kept. Both AUPRs are average precision.

    >>> ood_metrics([0.1, 0.2, 0.3, 0.9], [0.8, 1.0])["auroc"]
    87.5
    """
    known = _scores(id_scores, "ID")
    ood = _scores(ood_scores, "OOD")
    return {
        "auroc": auroc(known, ood),
        "fpr95": fpr95(known, ood),
        "fpr95_id": fpr95(-ood, -known),
        "aupr_in": average_precision(-ood, -known),
        "aupr_out": average_precision(known, ood),
    }


def average(rows: Iterable[Any]) -> Any:
    """Return the mean of each key over mappings of numbers, or None if there are none."""
    rows = list(rows)
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]} if rows else None


def class_means(values: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Return each class's mean value, or NaN for a class with no image."""
    counts = np.bincount(labels, minlength=classes)
    return np.bincount(labels, values, classes) / np.where(counts, counts, np.nan)


def with_nulls(values: np.ndarray) -> list[float | None]:
    """Return a list with None for NaN, which JSON lacks."""
    return [None if np.isnan(value) else float(value) for value in values]


def group_means(by_class: np.ndarray, groups: dict[str, np.ndarray]) -> dict[str, float | None]:
    """Return the mean over each group's classes, leaving out NaN; None for a group with nothing left."""
    present = {name: by_class[mask & ~np.isnan(by_class)] for name, mask in groups.items()}
    return {name: float(values.mean()) if len(values) else None for name, values in present.items()}


def accuracy(predicted: np.ndarray, labels: np.ndarray, groups: dict[str, np.ndarray]) -> dict[str, float | None]:
    """Return the accuracy over all images, and for each group the mean of its classes' accuracies."""
    right = np.where(predicted == labels, 100.0, 0.0)
    return {"all": float(right.mean()), **group_means(class_means(right, labels, len(groups["few"])), groups)}


def class_results(predicted: np.ndarray, labels: np.ndarray, classes: int) -> ClassResults:
    """Return each class's accuracy, and the commonest confusions."""
    is_wrong = predicted != labels
    pairs, counts = np.unique(np.stack([labels[is_wrong], predicted[is_wrong]], 1), axis=0, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MOST_CONFUSIONS]
    return {
        "test_images": np.bincount(labels, minlength=classes).tolist(),
        "accuracy": with_nulls(class_means(np.where(is_wrong, 0.0, 100.0), labels, classes)),
        "confusions": [
            Confusion(label=int(pairs[i, 0]), predicted=int(pairs[i, 1]), images=int(counts[i])) for i in commonest
        ],
    }
