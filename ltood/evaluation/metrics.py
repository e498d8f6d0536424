"""OOD and classification metrics, all in percent."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from ltood.errors import require


def _scores(values: Any, side: str) -> np.ndarray:
    scores = (values.detach().cpu().double().numpy() if torch.is_tensor(values) else np.asarray(values)).astype(float)
    require(scores.ndim == 1 and len(scores), f"The {side} scores must be a non-empty vector")
    require(not np.isnan(scores).any(), f"The {side} scores contain NaN")
    return scores


def _ranked(known: np.ndarray, ood: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Ranks in [0, 1]: torchmetrics puts other scores through a sigmoid, where large ones all tie."""
    values, ranks = np.unique(np.concatenate([known, ood]), return_inverse=True)
    return torch.from_numpy(ranks / len(values)), (torch.arange(len(ranks)) >= len(known)).long()


def auroc(id_scores: Any, ood_scores: Any) -> float:
    return 100 * float(binary_auroc(*_ranked(_scores(id_scores, "ID"), _scores(ood_scores, "OOD"))))


def fpr95(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The share of negatives at or above the threshold that catches 95% of the positives."""
    caught = -(-95 * len(positives) // 100)
    return 100 * float(np.mean(negatives >= np.sort(positives)[-caught]))


def ood_metrics(id_scores: Any, ood_scores: Any) -> dict[str, float]:
    """For scores that are larger for OOD.

    `fpr95` is the share of ID rejected when 95% of OOD is caught; `fpr95_id` is the share of OOD
    accepted when 95% of ID is kept. Both AUPRs are average precision.
    """
    known, ood = _scores(id_scores, "ID"), _scores(ood_scores, "OOD")
    ranks, is_ood = _ranked(known, ood)
    return {
        "auroc": 100 * float(binary_auroc(ranks, is_ood)),
        "fpr95": fpr95(known, ood),
        "fpr95_id": fpr95(-ood, -known),
        "aupr_in": 100 * float(binary_average_precision(1 - ranks, 1 - is_ood)),
        "aupr_out": 100 * float(binary_average_precision(ranks, is_ood)),
    }


def average(rows: Iterable[dict[str, float]]) -> dict[str, float]:
    rows = list(rows)
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def class_means(values: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """NaN for a class with no image."""
    counts = np.bincount(labels, minlength=classes)
    return np.bincount(labels, values, classes) / np.where(counts, counts, np.nan)


def group_means(by_class: np.ndarray, groups: dict[str, np.ndarray]) -> dict[str, float | None]:
    """Means over each group's classes, leaving out NaN; None for a group with nothing left."""
    present = {name: by_class[mask & ~np.isnan(by_class)] for name, mask in groups.items()}
    return {name: float(values.mean()) if len(values) else None for name, values in present.items()}


def accuracy(predicted: np.ndarray, labels: np.ndarray, groups: dict[str, np.ndarray]) -> dict[str, float | None]:
    """Over all images, and for each group the mean of its classes' accuracies."""
    right = 100.0 * (predicted == labels)
    return {"all": float(right.mean()), **group_means(class_means(right, labels, len(groups["few"])), groups)}
