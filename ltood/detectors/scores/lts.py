"""Logit scaling (Djurisic, Liu and Nikolic, 2025)."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import energy
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.shaping import count_above, largest
from ltood.errors import require


@register_detector
class LTS(Detector):
    """`-logsumexp(r^2 l)`, where `r` is the sum of `relu(h)` over the sum of its entries above `percentile`."""

    name = "lts"
    sweep = {"percentile": (80, 90, 95, 98)}
    percentile: float = 95

    def check(self) -> None:
        require(0 <= self.percentile <= 100, "percentile runs from 0 to 100")

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        active = features.relu()
        top = largest(active, max(count_above(self.percentile, features.shape[1]), 1))[0].sum(1)
        ratio = torch.where(top > 0, active.sum(1) / top, 1)
        return energy(logits * ratio.square()[:, None])
