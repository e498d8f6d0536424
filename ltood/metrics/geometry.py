"""The HPM paper's diagnostics of the training features: why raw Mahalanobis fails on long tails."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ltood.data.splitting.longtail import shot_groups
from ltood.detectors import ClassStatistics, Training, create_detector
from ltood.metrics.metrics import class_means, group_means, with_nulls


def null_scatter(statistics: ClassStatistics, weight: Tensor, classes: int) -> np.ndarray:
    """Return each class's variance that the logits cannot see, or NaN with fewer than two images."""
    _, values, directions = torch.linalg.svd(weight.double(), full_matrices=False)
    visible = directions[values > 1e-6 * values[0]].to(statistics.means.device)
    scatter = np.full(classes, np.nan)
    if len(visible) == weight.shape[1]:  # the head sees everything, and the sums below would be rounding noise
        scatter[statistics.classes[statistics.counts > 1].tolist()] = 0
        return scatter
    for label, residuals in zip(statistics.classes.tolist(), statistics.residuals_by_class(), strict=True):
        if len(residuals) > 1:
            unseen = residuals.square().sum() - (residuals @ visible.T).square().sum()
            scatter[label] = float(unseen.clamp(min=0)) / (len(residuals) - 1)
    return scatter


def spectrum(eigenvalues: list[Tensor], width: int, ridge: float) -> dict[str, Any] | None:
    """Return medians over covariances. The rank is the covariance's own; the condition includes the ridge."""
    rows = np.array([np.pad(v.cpu().numpy(), (0, width - len(v))) for v in eigenvalues if v.sum() > 0])
    if not len(rows):
        return None
    shares = rows / rows.sum(1, keepdims=True)
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(1)
    smallest = np.where(rows + ridge > 0, rows + ridge, np.inf).min(1)
    return {
        "ridge": ridge,
        "effective_rank": float(np.median(np.exp(entropy))),
        "log10_condition": float(np.median(np.log10((rows[:, 0] + ridge) / smallest))),
        "eigenvalues": [float(f"{value:.5g}") for value in np.median(rows, 0)],
    }


def geometry(training: Training, classes: int, ridges: dict[str, float]) -> dict[str, Any]:
    """Return the three diagnostics. `ridges` are those that the variants ran with; the others get their default."""
    features, labels = training.features, training.labels.cpu().numpy()
    groups = shot_groups(np.bincount(labels, minlength=classes))

    def summary(by_class: np.ndarray) -> dict[str, Any]:
        return {"classes": with_nulls(by_class), **group_means(by_class, groups)}

    radius = summary(class_means(features.norm(dim=1).cpu().numpy(), labels, classes))
    radius["tail_head_ratio"] = radius["few"] / radius["many"] if radius["few"] and radius["many"] else None
    record: dict[str, Any] = {"radius": radius, "null_scatter": None, "spectra": {}}
    if training.has_head:
        record["null_scatter"] = summary(null_scatter(training.statistics(), training.weight, classes))
    for per_class, pooled, on_sphere in (("mahalanobis", "rp_md", False), ("hc_md", "hpm", True)):
        statistics = training.statistics(on_sphere)
        for name, eigenvalues in (
            (per_class, statistics.class_eigenvalues()),
            (pooled, [statistics.pooled_spectrum[0]]),
        ):
            default = create_detector(name).params["relative_ridge"] * statistics.mean_variance
            record["spectra"][name] = spectrum(eigenvalues, features.shape[1], ridges.get(name, default))
    return record
