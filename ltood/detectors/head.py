"""Scores from where a feature stands against the head's weight vectors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ltood.detectors.base import Detector, Inputs, Training, need
from ltood.detectors.linalg import length, squared_distances, unit


@dataclass(eq=False)
class FDBD(Detector):
    """The mean distance to the decision boundaries, over that to the training mean (Liu and Qin, 2024)."""

    name = "fdbd"
    needs_head = True

    def _fit(self, train: Training) -> None:
        weight = self.weight.double()
        gaps = squared_distances(weight, weight).fill_diagonal_(torch.inf)
        need(gaps.min() > 1e-12 * weight.square().sum(1).max(), "two classes have equal weights and no boundary")
        self.mean, self.closeness = train.features.mean(0), gaps.rsqrt().float()

    def _score(self, x: Inputs) -> Tensor:
        top, predicted = x.logits.max(1)
        distances = ((top[:, None] - x.logits) * self.closeness[predicted]).sum(1).double()
        return -distances / (len(self.weight) - 1) / length(x.features - self.mean)


@dataclass(eq=False)
class NCI(Detector):
    """Alignment of the centred feature with its class's weights, plus its L1 norm (Liu and Qin, 2025)."""

    name = "nci"
    needs_head = True
    sweep = {"alpha": (1e-4, 1e-3, 0.01, 0.1)}
    alpha: float = 1e-4

    def _fit(self, train: Training) -> None:
        self.mean = train.features.mean(0)

    def _score(self, x: Inputs) -> Tensor:
        predicted = x.logits.argmax(1, keepdim=True)
        along = (x.logits - self.head(self.mean[None])).gather(1, predicted)[:, 0].double()
        return -(along / length(x.features - self.mean) + self.alpha * x.features.abs().sum(1))


@dataclass(eq=False)
class DML(Detector):
    """The top logit decoupled into a cosine and a norm (Zhang and Xiang, 2023)."""

    name = "dml"
    needs_head = True
    sweep = {"norm_weight": (0.0, 0.0005, 0.002, 0.01, 0.05)}
    norm_weight: float = 0.002

    def _score(self, x: Inputs) -> Tensor:
        cosine = (unit(x.features) @ unit(self.weight).T).amax(1).double()
        return -(cosine + self.norm_weight * length(x.features))
