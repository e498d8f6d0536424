"""The softmax's confidence, with a guard against images that are far from every class."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import squared_distances, unit
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.left_out import hpm_metric, left_out, log_distance, standardisation
from ltood.detectors.training import Training
from ltood.errors import require


@register_detector
class GuardedMSP(Detector):
    """`log((1 - p) / p) + weight * max(std(log hpm) - margin, 0)`, where `p` is the largest softmax probability.

    On a frozen backbone `msp` tells look-alike classes apart best, but it can be confident about noise. `hpm` is never
    fooled by that, but it takes a known class in another light for unknown. So it counts only far beyond the training
    images, over which `std` standardises, each left out of its own fit. Elsewhere this ranks images as `msp` does.
    """

    name = "guarded_msp"
    sweep = {"margin": (1.0, 2.0, 3.0, 5.0)}
    weight: float = 4.0
    margin: float = 3.5

    def check(self) -> None:
        require(self.weight >= 0, "weight cannot be negative")

    def learn(self, training: Training) -> None:
        statistics = training.statistics(on_sphere=True)
        self.whiten, self.centres = hpm_metric(statistics, relative_ridge=1.0)
        distances, _ = left_out(statistics, self.whiten, self.centres)
        self.mean, self.scale = standardisation(log_distance(distances[statistics.counts[statistics.index] > 1]))

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        logits = logits.double()
        gaps = logits - logits.amax(1, keepdim=True)
        is_top = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(1, keepdim=True)
        log_odds = torch.where(is_top, 0, gaps.exp()).sum(1).clamp(min=1e-30).log()
        distance = squared_distances(unit(features.double()) @ self.whiten, self.centres).amin(1)
        return log_odds + self.weight * ((log_distance(distance) - self.mean) * self.scale - self.margin).clamp(min=0)
