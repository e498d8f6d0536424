"""ltood's own detector: HPM and Energy, plus an alarm from the middle of the network."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.errors import need
from ltood.detectors.linalg import CHUNK, energy, squared_distances, unit
from ltood.detectors.mahalanobis import HPM, nearest
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training
from ltood.errors import require

MIDLEVEL_RIDGE = 0.01


@register_detector
class Fusion(Detector):
    """`z(z(log hpm) + energy_weight z(energy)) + midlevel_weight max(z(log mid-level hpm) - margin, 0)`.

    `z` standardises over the training images, each left out of its own fit. The last layer tells
    classes apart but discards texture, which gives far OOD away; the middle keeps it but is mere noise
    on near OOD. So the middle counts only where it is unusual, past `margin` standard deviations.
    """

    name = "fusion"
    sweep = {"energy_weight": (0.0, 0.3, 0.6), "midlevel_weight": (0.5, 1.0, 2.0)}
    energy_weight: float = 0.3
    midlevel_weight: float = 1.0
    margin: float = 1.0

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("features", "logits", "midlevel") if self.midlevel_weight else ("features", "logits")

    def check(self) -> None:
        require(self.energy_weight >= 0 and self.midlevel_weight >= 0, "the weights cannot be negative")

    def learn(self, training: Training) -> None:
        last = HPM().fit_on(training)
        self.whiten, self.centres = last.whiten, last.centres
        energies = torch.cat([energy(chunk) for chunk in training.logits.split(CHUNK)])
        columns = [_log(left_out_distances(last, training.features, training.labels)), energies]
        if self.midlevel_weight:
            midlevel = training.output("midlevel")
            middle = HPM(relative_ridge=MIDLEVEL_RIDGE).fit(midlevel, training.labels)
            self.mid_whiten, self.mid_centres = middle.whiten, middle.centres
            columns.append(_log(left_out_distances(middle, midlevel, training.labels)))
        # Left out, the image of a one-image class would have no class.
        terms = torch.stack(columns, 1)[torch.bincount(training.labels)[training.labels] > 1]
        self.mean, deviation = terms.mean(0), terms.std(0)
        self.scale = torch.where(deviation > 0, 1 / deviation, 0)
        z = (terms - self.mean) * self.scale
        self.spread = (z[:, 0] + self.energy_weight * z[:, 1]).std()
        need(self.spread > 1e-6, "the training images all score the same")

    def forward(self, features: Tensor, logits: Tensor, midlevel: Tensor | None = None) -> Tensor:
        columns = [_log(nearest(unit(features.double()) @ self.whiten, self.centres)), energy(logits)]
        if midlevel is not None:
            columns.append(_log(nearest(unit(midlevel.double()) @ self.mid_whiten, self.mid_centres)))
        z = (torch.stack(columns, 1) - self.mean) * self.scale
        alarm = (z[:, 2:] - self.margin).relu().sum(1)
        return (z[:, 0] + self.energy_weight * z[:, 1]) / self.spread + self.midlevel_weight * alarm


def _log(distances: Tensor) -> Tensor:
    return distances.clamp(min=1e-3).log()


def left_out_distances(hpm: HPM, features: Tensor, labels: Tensor) -> Tensor:
    """Each training image's score, had it no part in its class's mean or in the scatter (by Sherman-Morrison).

    With few images for the width, a fitted image scores far lower than a new one, and all alike.
    """
    _, index, counts = labels.unique(return_inverse=True, return_counts=True)
    stretch, freedom, found = counts.double() / (counts - 1).clamp(min=1), len(labels) - len(counts), []
    for chunk, own in zip(features.split(CHUNK), index.split(CHUNK), strict=True):
        x, column = unit(chunk.double()) @ hpm.whiten, own[:, None]
        residual, weight = x - hpm.centres[own], stretch[column] / freedom
        along = (residual * x).sum(1, keepdim=True) - residual @ hpm.centres.T
        leverage = weight * residual.square().sum(1, keepdim=True)
        distances = squared_distances(x, hpm.centres) + weight * along.square() / (1 - leverage)
        distances.scatter_(1, column, distances.gather(1, column) * stretch[column] ** 2)
        found.append(distances.amin(1))
    return torch.cat(found)
