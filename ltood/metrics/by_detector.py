"""From one detector's scores to its figures."""

from typing import Any

import numpy as np

from ltood.data.splitting.longtail import GROUPS
from ltood.metrics import metrics
from ltood.metrics.thresholds import Scores


def detector_metrics(
    scores: Scores, ood_groups: dict[str, str], keep: float, predicted: dict[str, np.ndarray] | None = None
) -> dict[str, Any]:
    """Return the `mean`, `sets`, `ood_groups`, `shots` and `threshold` of its results.

    `predicted` has, for each OOD set, the model's classes for the ID side of that set. With it there is OSCR too.
    """
    sides = {name: scores.sides(name) for name in scores.ood}
    sets = {name: metrics.ood_metrics(known, ood) for name, (known, _, ood) in sides.items()}
    for name, (known, labels, ood) in sides.items() if predicted else ():
        sets[name]["oscr"] = metrics.oscr(known, predicted[name] == labels, ood)  # type: ignore[index]
    point = scores.operating_point(keep)
    shots: dict[str, Any] = dict.fromkeys(GROUPS)
    for group, mask in scores.groups.items():
        if mask[scores.labels].any():
            pairs = [(known[mask[labels]], ood) for known, labels, ood in sides.values()]
            rows = ({"auroc": metrics.auroc(*pair), "fpr95": metrics.fpr95(*pair)} for pair in pairs)
            shots[group] = metrics.average(rows) or {"auroc": None, "fpr95": None}
            shots[group]["rejected"] = point["id_rejected"][group]
    figures = {**averaged(sets, ood_groups), "shots": shots, "threshold": point}
    if len(scores.shifted):
        known_sides = {name: np.concatenate([known, scores.shifted]) for name, (known, _, _) in sides.items()}
        wider = {name: metrics.ood_metrics(known_sides[name], ood) for name, (_, _, ood) in sides.items()}
        figures["full_spectrum"] = averaged(wider, ood_groups)
    return figures


def aurc(scores: np.ndarray, is_right: np.ndarray) -> float:
    """Return the area under the risk-coverage curve in percent: the mean error among the images up to each score.

    >>> round(aurc(np.array([0.1, 0.2, 0.3]), np.array([True, False, True])), 2)
    27.78
    """
    order = np.argsort(scores)
    accepted = np.searchsorted(scores[order], scores, "right")
    return 100 * float(np.mean(np.cumsum(~is_right[order])[accepted - 1] / accepted))


def calibration_error(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """Return the expected calibration error in percent, over 15 bins of equal width."""
    import torch
    from torchmetrics.functional.classification import binary_calibration_error

    below_one = torch.tensor(confidences, dtype=torch.float64).clamp(max=1 - 1e-12)  # or 1 would get a 16th bin
    return 100 * float(binary_calibration_error(below_one, torch.tensor(is_right).long(), n_bins=15))


def averaged(sets: dict[str, Any], ood_groups: dict[str, str]) -> dict[str, Any]:
    """Return the OOD sets' figures with their mean, and with the mean of each group."""
    groups = {
        group: metrics.average(row for name, row in sets.items() if ood_groups.get(name) == group)
        for group in dict.fromkeys(ood_groups.values())
    }
    return {"mean": metrics.average(sets.values()), "sets": sets, "ood_groups": groups}
