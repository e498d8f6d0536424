"""Scores that compare an image with every training image."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import against_bank, energy, unit
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training, need
from ltood.errors import require

BANK_ROWS = 1 << 14  # that `knn` compares with at a time


class Nearest(Detector):
    """The base of the scores that look at an image's `k` nearest training images."""

    sweep = {"k": (1, 3, 5, 10, 50)}
    k: int | None = None

    def check(self) -> None:
        require(self.k is None or self.k >= 1, "k must be at least 1")

    def _choose_k(self, training: Training, usual: int) -> None:
        k = self.k or min(usual, training.smallest_class)
        need(k <= len(training.features), f"k is {k}, and there are {len(training.features)} training images")
        self.derived["k"] = k


@register_detector
class KNN(Nearest):
    """The distance on the sphere to the k-th nearest training image (Sun et al., 2022).

    By default k is 3, or the smallest class's size if that is less. The usual 50 would send an image
    of a 5-image class to other classes for its neighbour.
    """

    name = "knn"

    def learn(self, training: Training) -> None:
        self._choose_k(training, usual=3)
        self.bank = unit(training.features)
        self.offsets = -0.5 * torch.linalg.vector_norm(self.bank, dim=1).square()  # 0 for a zero vector

    def forward(self, features: Tensor) -> Tensor:
        z = unit(features)
        neighbours = self.bank[against_bank(self._kth_nearest, self.bank, z)]
        return torch.linalg.vector_norm(z - neighbours, dim=1).double()  # 2 - 2 cos would lose the small distances

    def _kth_nearest(self, z: Tensor) -> Tensor:
        """Return the row of the bank that is k-th nearest to each direction."""
        k = self.derived["k"]
        closeness, rows = [], []
        for start in range(0, len(self.bank), BANK_ROWS):
            part = slice(start, start + BANK_ROWS)
            best = torch.addmm(self.offsets[part], z, self.bank[part].T).topk(min(k, len(self.bank[part])))
            closeness.append(best.values)
            rows.append(best.indices + start)
        return torch.cat(rows, 1).gather(1, torch.cat(closeness, 1).topk(k).indices)[:, -1]


@register_detector
class NNGuide(Nearest):
    """`-lse(l)` times the mean of the `k` largest `lse(l_i) cos(h, h_i)` (Park, Jung and Teoh, 2023).

    `lse` is logsumexp. By default `k` is the paper's 10, or the smallest class's size if that is less.
    """

    name = "nnguide"

    def learn(self, training: Training) -> None:
        self._choose_k(training, usual=10)
        confidences = training.reduce_logits(lambda logits: logits.logsumexp(1))[:, None]
        need(confidences.mean() > 0, "the logsumexp of the logits is not positive, which would reverse its score")
        self.bank = unit(training.features).mul_(confidences)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return energy(logits) * against_bank(self._guidance, self.bank, unit(features))

    def _guidance(self, z: Tensor) -> Tensor:
        return (z @ self.bank.T).topk(self.derived["k"]).values.mean(1)


@register_detector
class Relation(Detector):
    """The neural relation graph (Kim, Yun and Song, 2023), in OpenOOD's form.

    It is `-sum_i e_i^power` over the training images whose edge `e_i = cos(h, h_i) (p . p_i)` is above `cutoff`.
    `p` is the softmax. The sum grows with a class's size, so on a long tail it rejects the rare classes.
    """

    name = "relation"
    sweep = {"power": (1.0, 2.0, 4.0, 8.0)}
    power: float = 1.0
    cutoff: float = 0.03

    def check(self) -> None:
        require(self.power > 0 and 0 <= self.cutoff < 1, "power is positive, and cutoff runs from 0 to below 1")

    def learn(self, training: Training) -> None:
        self.probabilities = _softmax(training.logits)
        self.bank = unit(training.features)
        self.shares = self.bank.new_ones(len(self.bank))

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return -against_bank(self._edge_sum, self.bank, unit(features), _softmax(logits)).double()

    def _edge_sum(self, z: Tensor, p: Tensor) -> Tensor:
        edges = (z @ self.bank.T) * (p @ self.probabilities.T)
        return torch.where(edges > self.cutoff, edges, 0) ** self.power @ self.shares


@register_detector
class BalancedRelation(Relation):
    """`relation` with each edge divided by the size of its class, so that every class counts alike."""

    name = "relation_balanced"

    def learn(self, training: Training) -> None:
        super().learn(training)
        self.shares = 1 / torch.bincount(training.labels)[training.labels].float()


def _softmax(logits: Tensor) -> Tensor:
    """Return the softmax with a tiny floor, as products of smaller numbers turn denormal, which is very slow."""
    return logits.softmax(1).clamp(min=1e-15)
