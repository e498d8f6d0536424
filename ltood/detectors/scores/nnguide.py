"""Nearest-neighbour guidance (Park, Jung and Teoh, 2023)."""

from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.errors import need
from ltood.detectors.linalg import against_bank, energy, unit
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training
from ltood.errors import require


@register_detector
class NNGuide(Detector):
    """`-lse(l)` times the mean of the `k` largest `lse(l_i) cos(h, h_i)` over the training images.

    `lse` is logsumexp. By default `k` is the paper's 10, or the smallest class's size if that is less.
    """

    name = "nnguide"
    sweep = {"k": (1, 3, 5, 10, 50)}
    k: int | None = None

    def check(self) -> None:
        require(self.k is None or self.k >= 1, "k must be at least 1")

    def learn(self, training: Training) -> None:
        k = self.k or min(10, training.smallest_class)
        need(k <= len(training.features), f"k is {k}, and there are {len(training.features)} training images")
        confidences = training.logits.logsumexp(1, keepdim=True)
        need(confidences.mean() > 0, "the logsumexp of the logits is not positive, which would reverse its score")
        self.derived["k"] = k
        self.bank = unit(training.features).mul_(confidences)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return energy(logits) * against_bank(self._guidance, self.bank, unit(features))

    def _guidance(self, z: Tensor) -> Tensor:
        return (z @ self.bank.T).topk(self.derived["k"]).values.mean(1)
