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
    return {**averaged(sets, ood_groups), "shots": shots, "threshold": point}


def averaged(sets: dict[str, Any], ood_groups: dict[str, str]) -> dict[str, Any]:
    """Return the OOD sets' figures with their mean, and with the mean of each group."""
    groups = {
        group: metrics.average(row for name, row in sets.items() if ood_groups.get(name) == group)
        for group in dict.fromkeys(ood_groups.values())
    }
    return {"mean": metrics.average(sets.values()), "sets": sets, "ood_groups": groups}
