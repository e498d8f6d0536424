"""Variational rectified activation (Xu et al., 2023), in pytorch-ood's form."""

import numpy as np
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.errors import need
from ltood.detectors.linalg import energy
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training
from ltood.errors import require


@register_detector
class VRA(Detector):
    """The energy after clipping each feature to its own `lower` and `upper` percentiles over the training images."""

    name = "vra"
    needs_head = True
    sweep = {"lower": (1, 5, 10, 15), "upper": (85, 90, 95, 99)}
    lower: float = 1
    upper: float = 99

    def check(self) -> None:
        require(0 <= self.lower < self.upper <= 100, "lower must be below upper, and both run from 0 to 100")

    def learn(self, training: Training) -> None:
        bounds = np.percentile(training.features.cpu().numpy(), [self.lower, self.upper], axis=0)
        self.floor, self.ceiling = training.features.new_tensor(bounds)
        need((self.ceiling > self.floor).any(), "those percentiles are equal in every feature: all would be clipped")

    def forward(self, features: Tensor) -> Tensor:
        return energy(self.apply_head(features.clamp(self.floor, self.ceiling)))
