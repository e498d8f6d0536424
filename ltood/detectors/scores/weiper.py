"""WeiPer+KLD: weight perturbations and histograms of activations (Granz, Heurich and Landgraf, 2024)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import unit
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.logits import max_softmax
from ltood.detectors.training import Training, need
from ltood.errors import require

BINS = 100
# For the features' histogram and for the logits': the width of the smoothing, and what is added to each bin.
FEATURES = (4, 0.01)
LOGITS = (15, 0.025)


@register_detector
class WeiPer(Detector):
    """`D(h) + logit_weight D(logits of all copies) - msp_weight mean(max softmax of each copy)`.

    Each of the `copies` of the head has every row moved by `distance` times its length, in a random direction. `D` is
    the symmetric KL divergence between the smoothed histogram of one image's values and the mean training histogram.
    It works in float64, so that rounding does not move a value to another bin.
    """

    name = "weiper"
    needs_head = True
    sweep = {"logit_weight": (0.1, 1.0, 2.5), "msp_weight": (0.1, 1.0, 5.0)}
    copies: int = 100
    distance: float = 1.8
    logit_weight: float = 2.5
    msp_weight: float = 0.1
    seed: int = 0

    def check(self) -> None:
        require(1 <= self.copies <= 1000 and 0 <= self.seed < 2**32, "copies runs from 1 to 1000, and seed from 0")
        require(min(self.distance, self.logit_weight, self.msp_weight) >= 0, "distance and weights cannot be negative")

    def learn(self, training: Training) -> None:
        weight = self.head_weight
        generator = torch.Generator().manual_seed(self.seed)
        self.heads = weight.new_empty(self.copies, *weight.shape)
        for head in self.heads:
            directions = unit(torch.randn(weight.shape, generator=generator, device="cpu")).to(weight.device)
            head.copy_(weight + self.distance * weight.norm(dim=1, keepdim=True) * directions)

        count = len(training.features)
        need(training.features.max() > training.features.min(), "the training features are all equal")
        self.feature_range = _range(training.chunks(), count)
        self.logit_range = _range((logits for h in training.chunks() for logits in self._logits(h)), count)
        features, logits, _ = zip(*map(self._describe, training.chunks()), strict=True)
        self.usual_features = torch.cat(features).mean(0)
        self.usual_logits = torch.cat(logits).mean(0)

    def forward(self, features: Tensor) -> Tensor:
        of_features, of_logits, confidence = self._describe(features.double())
        return (
            _divergence(of_features, self.usual_features, *FEATURES)
            + self.logit_weight * _divergence(of_logits, self.usual_logits, *LOGITS)
            - self.msp_weight * confidence
        )

    def _logits(self, h: Tensor) -> Iterator[Tensor]:
        return (torch.addmm(self.head_bias.double(), h, head.double().T) for head in self.heads)

    def _describe(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each image's two histograms (N, BINS), and its mean top probability (N,)."""
        of_logits = h.new_zeros(h.shape[0], BINS)
        confidence = h.new_zeros(h.shape[0])
        for logits in self._logits(h):
            of_logits += _histogram(logits, self.logit_range)
            confidence += max_softmax(logits)
        return _histogram(h, self.feature_range), of_logits / self.copies, confidence / self.copies


def _range(chunks: Iterator[Tensor], count: int) -> Tensor:
    """Return the least and the largest value, moved apart by the mean gap between `count` values."""
    low, high = torch.stack([torch.stack(chunk.aminmax()) for chunk in chunks]).aminmax()
    gap = (high - low) / count
    return torch.stack([low - gap, high + gap])


def _histogram(values: Tensor, bounds: Tensor) -> Tensor:
    """Return the share of each row's values in each bin. Values outside the bounds are in none."""
    bins = ((values - bounds[0]) * (BINS / (bounds[1] - bounds[0])) + 1).clamp(0, BINS + 1).long()
    counts = values.new_zeros(values.shape[0], BINS + 2).scatter_add_(1, bins, torch.ones_like(values))
    return counts[:, 1:-1] / values.shape[1]


def _divergence(histograms: Tensor, usual: Tensor, width: int, floor: float) -> Tensor:
    places = torch.arange(BINS, device=usual.device)
    windows = (places[:, None] + places[:width] - (width - 1) // 2).clamp(0, BINS - 1)
    q = histograms[:, windows].mean(2) + floor
    q = q / q.sum(1, keepdim=True)
    p = (usual + floor) / (usual + floor).sum()
    return ((p - q) * (p / q).log()).sum(1)
