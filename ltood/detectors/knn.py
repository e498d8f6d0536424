"""Deep nearest neighbours (Sun et al., 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ltood.detectors.base import Detector, Inputs, Training, need
from ltood.detectors.linalg import unit
from ltood.errors import require


@dataclass(eq=False)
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

    def _fit(self, train: Training) -> None:
        smallest = 1 if train.given_labels is None else int(train.labels.unique(return_counts=True)[1].min())
        self.derived["k"] = k = self.k or min(3, smallest)
        need(k <= len(train.features), f"k is {k}, and there are {len(train.features)} training images")
        self.bank = unit(train.features)
        self.offsets = -0.5 * torch.linalg.vector_norm(self.bank, dim=1).square()  # 0 for a zero vector

    def _score(self, x: Inputs) -> Tensor:
        z, found = unit(x.features), []
        rows = min(max((1 << 22) // len(self.bank), 256), len(z))
        buffer = z.new_empty(rows, len(self.bank))
        for part in z.split(rows):
            closeness = torch.addmm(self.offsets, part, self.bank.T, out=buffer[: len(part)])
            found.append(closeness.topk(self.derived["k"]).indices[:, -1])
        # From the vectors, since 2 - 2 cos loses the small distances.
        return torch.linalg.vector_norm(z - self.bank[torch.cat(found)], dim=1)
