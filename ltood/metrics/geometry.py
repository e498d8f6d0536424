"""The HPM paper's diagnostics of the training features: why raw Mahalanobis fails on long tails."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltood.data.splitting.longtail import shot_groups
from ltood.detectors import ClassStatistics, Training, create_detector
from ltood.metrics.metrics import class_means, group_means, with_nulls

Record = dict[str, Any]  # a part of results.json


class Covariance(NamedTuple):
    label: int | None  # None for the pooled one
    images: int
    eigenvalues: Tensor  # largest first; zeros at the end may be left out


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


def spectrum(covariances: list[Covariance], width: int, ridge: float) -> Record | None:
    """Describe one variant's covariances by medians over them, or return None if all are zero."""
    covariances = [one for one in covariances if one.eigenvalues.sum() > 0]
    if not covariances:
        return None
    rows = np.array([np.pad(one.eigenvalues.cpu().numpy(), (0, width - len(one.eigenvalues))) for one in covariances])
    ranks = (rows > 0).sum(1)
    conditions = _log_conditions(rows)
    unridged = float(np.median(np.where(ranks == width, conditions, np.inf)))
    by_size = np.argsort([-one.images for one in covariances], kind="stable")
    shown = dict.fromkeys(by_size[[0, len(by_size) // 2, -1]])
    return {
        "ridge": ridge,
        "rank": float(np.median(ranks)),
        "effective_rank": float(np.median(_effective_ranks(rows))),
        "effective_rank_with_ridge": float(np.median(_effective_ranks(rows + ridge))),
        "log10_condition": float(np.median(_log_conditions(rows + ridge))),
        "log10_condition_without_ridge": unridged if np.isfinite(unridged) else None,
        "log10_condition_in_span": float(np.median(conditions)),
        "eigenvalues": _rounded(np.median(rows, 0)),
        "ellipses": [
            {
                "class": covariances[i].label,
                "images": covariances[i].images,
                "variances": _rounded(rows[i, [0, width // 2]]),
            }
            for i in shown
        ],
    }


def _effective_ranks(rows: np.ndarray) -> np.ndarray:
    """Return the exponential of the entropy of each row of eigenvalues."""
    shares = rows / rows.sum(1, keepdims=True)
    return np.exp(-(shares * np.log(np.where(shares > 0, shares, 1))).sum(1))


def _log_conditions(rows: np.ndarray) -> np.ndarray:
    """Return log10 of each row's largest eigenvalue over its smallest that is not zero."""
    return np.log10(rows[:, 0] / np.where(rows > 0, rows, np.inf).min(1))


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def geometry(training: Training, classes: int, ridges: dict[str, float]) -> Record:
    """Return the three diagnostics. `ridges` are those that the variants ran with; the others get their default."""
    features, labels = training.features, training.labels.cpu().numpy()
    groups = shot_groups(np.bincount(labels, minlength=classes))

    def summary(by_class: np.ndarray) -> Record:
        return {"classes": with_nulls(by_class), **group_means(by_class, groups)}

    radius = summary(class_means(features.norm(dim=1).cpu().numpy(), labels, classes))
    radius["tail_head_ratio"] = radius["few"] / radius["many"] if radius["few"] and radius["many"] else None
    record: Record = {"radius": radius, "null_scatter": None, "spectra": {}}
    if training.has_head:
        record["null_scatter"] = summary(null_scatter(training.statistics(), training.weight, classes))
    for per_class, pooled, on_sphere in (("mahalanobis", "rp_md", False), ("hc_md", "hpm", True)):
        statistics = training.statistics(on_sphere)
        by_class = map(
            Covariance, statistics.classes.tolist(), statistics.counts.tolist(), statistics.class_eigenvalues()
        )
        shared = Covariance(None, len(features), statistics.pooled_spectrum[0])
        for name, covariances in ((per_class, list(by_class)), (pooled, [shared])):
            default = create_detector(name).params["relative_ridge"] * statistics.mean_variance
            record["spectra"][name] = spectrum(covariances, features.shape[1], ridges.get(name, default))
    return record
