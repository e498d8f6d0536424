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

# What is added to each bin of the features' histogram, and of the logits'.
FEATURE_FLOOR = 0.01
LOGIT_FLOOR = 0.025


@register_detector
class WeiPer(Detector):
    """`D(h) + logit_weight D(logits of all copies) - msp_weight mean(max softmax of each copy)`.

    Each of the `copies` of the head has every row moved by `distance` times its length, in a random direction. `D` is
    the symmetric KL divergence between the smoothed histogram of one image's values and the mean training histogram.
    The smoothing averages over `smoothing` of the `bins`, and over `logit_smoothing` for the logits.
    It works in float64, so that rounding does not move a value to another bin.
    """

    name = "weiper"
    needs_head = True
    # Two of the authors' values for each parameter that they tune. Their whole grid would take 3,600 fits.
    sweep = {
        "logit_weight": (0.1, 2.5),
        "msp_weight": (0.1, 2.5),
        "distance": (1.8, 2.4),
        "bins": (60, 100),
        "smoothing": (4, 20),
        "logit_smoothing": (15, 40),
    }
    copies: int = 100
    distance: float = 1.8
    logit_weight: float = 2.5
    msp_weight: float = 0.1
    seed: int = 0
    bins: int = 100
    smoothing: int = 4
    logit_smoothing: int = 15

    def check(self) -> None:
        require(1 <= self.copies <= 1000 and 0 <= self.seed < 2**32, "copies runs from 1 to 1000, and seed from 0")
        require(min(self.distance, self.logit_weight, self.msp_weight) >= 0, "distance and weights cannot be negative")
        widths = (self.smoothing, self.logit_smoothing)
        require(1 <= min(widths) <= max(widths) <= self.bins <= 1000, "bins is at most 1000, and a smoothing 1 to bins")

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
            _divergence(of_features, self.usual_features, self.smoothing, FEATURE_FLOOR)
            + self.logit_weight * _divergence(of_logits, self.usual_logits, self.logit_smoothing, LOGIT_FLOOR)
            - self.msp_weight * confidence
        )

    def _logits(self, h: Tensor) -> Iterator[Tensor]:
        return (torch.addmm(self.head_bias.double(), h, head.double().T) for head in self.heads)

    def _describe(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each image's two histograms (N, bins), and its mean top probability (N,)."""
        of_logits = h.new_zeros(h.shape[0], self.bins)
        confidence = h.new_zeros(h.shape[0])
        for logits in self._logits(h):
            of_logits += _histogram(logits, self.logit_range, self.bins)
            confidence += max_softmax(logits)
        return _histogram(h, self.feature_range, self.bins), of_logits / self.copies, confidence / self.copies


def _range(chunks: Iterator[Tensor], count: int) -> Tensor:
    """Return the least and the largest value, moved apart by the mean gap between `count` values."""
    low, high = torch.stack([torch.stack(chunk.aminmax()) for chunk in chunks]).aminmax()
    gap = (high - low) / count
    return torch.stack([low - gap, high + gap])


def _histogram(values: Tensor, bounds: Tensor, bins: int) -> Tensor:
    """Return the share of each row's values in each bin. Values outside the bounds are in none."""
    places = ((values - bounds[0]) * (bins / (bounds[1] - bounds[0])) + 1).clamp(0, bins + 1).long()
    counts = values.new_zeros(values.shape[0], bins + 2).scatter_add_(1, places, torch.ones_like(values))
    return counts[:, 1:-1] / values.shape[1]


def _divergence(histograms: Tensor, usual: Tensor, width: int, floor: float) -> Tensor:
    places = torch.arange(len(usual), device=usual.device)
    windows = (places[:, None] + places[:width] - (width - 1) // 2).clamp(0, len(usual) - 1)
    q = histograms[:, windows].mean(2) + floor
    q = q / q.sum(1, keepdim=True)
    p = (usual + floor) / (usual + floor).sum()
    return ((p - q) * (p / q).log()).sum(1)
