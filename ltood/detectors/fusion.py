"""ltood's own detector: HPM and Energy, plus an alarm from the middle of the network."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ltood.detectors.base import CHUNK, Detector, Inputs, Training, need
from ltood.detectors.linalg import energy, squared_distances, unit
from ltood.detectors.mahalanobis import HPM, nearest
from ltood.errors import require

MIDLEVEL_RIDGE = 0.01
_NO_MIDLEVEL = "it needs mid-level features; set midlevel_weight to 0 to do without them"


@dataclass(eq=False)
class Fusion(Detector):
    """`z(z(log hpm) + energy_weight z(energy)) + midlevel_weight max(z(log mid-level hpm) - margin, 0)`.

    `z` standardises over the training images, each left out of its own fit. The last layer tells
    classes apart but discards texture, which gives far OOD away; the middle keeps it but is mere noise
    on near OOD. So the middle counts only where it is unusual, past `margin` standard deviations.
    """

    name = "fusion"
    needs_head = True
    sweep = {"energy_weight": (0.0, 0.3, 0.6), "midlevel_weight": (0.5, 1.0, 2.0)}
    energy_weight: float = 0.3
    midlevel_weight: float = 1.0
    margin: float = 1.0

    def check(self) -> None:
        require(self.energy_weight >= 0 and self.midlevel_weight >= 0, "the weights cannot be negative")

    def _fit(self, train: Training) -> None:
        last = HPM().fit(train.features, train.labels)
        self.whiten, self.centres = last.whiten, last.centres
        energies = torch.cat([energy(self.head(chunk)) for chunk in train.features.split(CHUNK)])
        columns = [_log(left_out_distances(last, train.features, train.labels)), energies]
        if self.midlevel_weight:
            need(train.midlevel is not None, _NO_MIDLEVEL)
            assert train.midlevel is not None
            middle = HPM(relative_ridge=MIDLEVEL_RIDGE).fit(train.midlevel, train.labels)
            self.mid_whiten, self.mid_centres = middle.whiten, middle.centres
            columns.append(_log(left_out_distances(middle, train.midlevel, train.labels)))
        # Left out, the image of a one-image class would have no class.
        terms = torch.stack(columns, 1)[torch.bincount(train.labels)[train.labels] > 1]
        self.mean, deviation = terms.mean(0), terms.std(0)
        self.scale = torch.where(deviation > 0, 1 / deviation, 0)
        z = (terms - self.mean) * self.scale
        self.spread = (z[:, 0] + self.energy_weight * z[:, 1]).std()
        need(self.spread > 1e-6, "the training images all score the same")

    def _score(self, x: Inputs) -> Tensor:
        columns = [_log(nearest(unit(x.features.double()) @ self.whiten, self.centres)), energy(x.logits)]
        if self.midlevel_weight:
            need(x.midlevel is not None, _NO_MIDLEVEL)
            assert x.midlevel is not None
            columns.append(_log(nearest(unit(x.midlevel.double()) @ self.mid_whiten, self.mid_centres)))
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
