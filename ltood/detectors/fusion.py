"""ltood's own detector: HPM and Energy, plus an alarm from the middle of the network."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ltood.detectors.base import CHUNK, Detector, Inputs, Training, need
from ltood.detectors.linalg import energy, unit
from ltood.detectors.mahalanobis import HPM, nearest
from ltood.errors import require

MIDLEVEL_RIDGE = 0.01
_NO_MIDLEVEL = "it needs mid-level features; set midlevel_weight to 0 to do without them"


@dataclass(eq=False)
class Fusion(Detector):
    """`z(z(log hpm) + energy_weight z(energy)) + midlevel_weight max(z(log mid-level hpm) - margin, 0)`.

    `z` standardises over the training images. The last layer tells classes apart but discards
    texture, which gives far OOD away; the middle keeps it but is mere noise on near OOD. So the
    middle counts only where it is unusual, past `margin` standard deviations.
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
        chunks = train.features.split(CHUNK)
        middles = train.midlevel.split(CHUNK) if train.midlevel is not None else [None] * len(chunks)
        if self.midlevel_weight:
            need(train.midlevel is not None, _NO_MIDLEVEL)
            middle = HPM(relative_ridge=MIDLEVEL_RIDGE).fit(train.midlevel, train.labels)
            self.mid_whiten, self.mid_centres = middle.whiten, middle.centres
        terms = torch.cat([self._terms(h, self.head(h), m) for h, m in zip(chunks, middles, strict=True)])
        # The image of a one-image class is its own mean, at distance 0, and would swamp the spread.
        terms = terms[torch.bincount(train.labels)[train.labels] > 1]
        self.mean, deviation = terms.mean(0), terms.std(0)
        self.scale = torch.where(deviation > 0, 1 / deviation, 0)
        z = (terms - self.mean) * self.scale
        self.spread = (z[:, 0] + self.energy_weight * z[:, 1]).std()
        need(self.spread > 1e-6, "the training images all score the same")

    def _terms(self, features: Tensor, logits: Tensor, midlevel: Tensor | None) -> Tensor:
        terms = [_log_distance(features, self.whiten, self.centres), energy(logits)]
        if self.midlevel_weight:
            need(midlevel is not None, _NO_MIDLEVEL)
            assert midlevel is not None
            terms.append(_log_distance(midlevel, self.mid_whiten, self.mid_centres))
        return torch.stack(terms, 1)

    def _score(self, x: Inputs) -> Tensor:
        z = (self._terms(x.features, x.logits, x.midlevel) - self.mean) * self.scale
        alarm = (z[:, 2:] - self.margin).relu().sum(1)
        return (z[:, 0] + self.energy_weight * z[:, 1]) / self.spread + self.midlevel_weight * alarm


def _log_distance(features: Tensor, whiten: Tensor, centres: Tensor) -> Tensor:
    return nearest(unit(features.double()) @ whiten, centres).clamp(min=1e-3).log()
