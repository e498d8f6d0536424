"""Deep nearest neighbours (Sun et al., 2022)."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.errors import need
from ltood.detectors.linalg import unit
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
        smallest = 1 if not training.has_labels else int(training.labels.unique(return_counts=True)[1].min())
        self.derived["k"] = k = self.k or min(3, smallest)
        need(k <= len(training.features), f"k is {k}, and there are {len(training.features)} training images")
        self.bank = unit(training.features)
        self.offsets = -0.5 * torch.linalg.vector_norm(self.bank, dim=1).square()  # 0 for a zero vector

    def forward(self, features: Tensor) -> Tensor:
        z = unit(features)
        # From the vectors, since 2 - 2 cos loses the small distances.
        return torch.linalg.vector_norm(z - self.bank[self._neighbours(z)], dim=1).double()

    def _neighbours(self, z: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return torch.addmm(self.offsets, z, self.bank.T).topk(self.derived["k"]).indices[:, -1]
        found = []
        rows = min(max((1 << 22) // len(self.bank), 256), len(z))
        buffer = z.new_empty(rows, len(self.bank))
        for part in z.split(rows):
            closeness = torch.addmm(self.offsets, part, self.bank.T, out=buffer[: len(part)])
            found.append(closeness.topk(self.derived["k"]).indices[:, -1])
        return torch.cat(found)
