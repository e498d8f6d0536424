"""The neural relation graph (Kim, Yun and Song, 2023), in OpenOOD's form."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import against_bank, unit
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training
from ltood.errors import require


@register_detector
class Relation(Detector):
    """`-sum_i e_i^power` over the training images whose edge `e_i = cos(h, h_i) (p . p_i)` is above `cutoff`.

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
    """With a floor far below any cutoff, as products of smaller numbers turn denormal, which is very slow."""
    return logits.softmax(1).clamp(min=1e-15)
