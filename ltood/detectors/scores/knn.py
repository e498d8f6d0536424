"""Deep nearest neighbours (Sun et al., 2022)."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.errors import need
from ltood.detectors.linalg import against_bank, unit
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training
from ltood.errors import require


@register_detector
class KNN(Detector):
    """The distance on the sphere to the k-th nearest training image.

    By default k is 3, or the smallest class's size if that is less. The usual 50 would send an image
    of a 5-image class to other classes for its neighbour.
    """

    name = "knn"
    sweep = {"k": (1, 3, 5, 10, 50)}
    k: int | None = None

    def check(self) -> None:
        require(self.k is None or self.k >= 1, "k must be at least 1")

    def learn(self, training: Training) -> None:
        k = self.k or min(3, training.smallest_class)
        need(k <= len(training.features), f"k is {k}, and there are {len(training.features)} training images")
        self.derived["k"] = k
        self.bank = unit(training.features)
        self.offsets = -0.5 * torch.linalg.vector_norm(self.bank, dim=1).square()  # 0 for a zero vector

    def forward(self, features: Tensor) -> Tensor:
        z = unit(features)
        neighbours = self.bank[against_bank(self._kth_nearest, self.bank, z)]
        return torch.linalg.vector_norm(z - neighbours, dim=1).double()  # 2 - 2 cos would lose the small distances

    def _kth_nearest(self, z: Tensor) -> Tensor:
        return torch.addmm(self.offsets, z, self.bank.T).topk(self.derived["k"]).indices[:, -1]
