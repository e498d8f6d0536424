"""Scores from where a feature stands against the head's weight vectors, or against its class's mean."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import length, squared_distances, unit
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training, need


@register_detector
class FDBD(Detector):
    """The mean distance to the decision boundaries, over that to the training mean (Liu and Qin, 2024)."""

    name = "fdbd"
    needs_head = True

    def learn(self, training: Training) -> None:
        weight = self.head_weight.double()
        gaps = squared_distances(weight, weight).fill_diagonal_(torch.inf)
        need(gaps.min() > 1e-12 * weight.square().sum(1).max(), "two classes have equal weights and no boundary")
        self.mean = training.features.mean(0)
        self.closeness = gaps.rsqrt().float()

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        top, predicted = logits.max(1)
        distances = ((top[:, None] - logits) * self.closeness[predicted]).sum(1).double()
        return -distances / (len(self.head_weight) - 1) / length(features - self.mean)


@register_detector
class NCI(Detector):
    """Alignment of the centred feature with its class's weights, plus its L1 norm (Liu and Qin, 2025)."""

    name = "nci"
    needs_head = True
    sweep = {"alpha": (1e-4, 1e-3, 0.01, 0.1)}
    alpha: float = 1e-4

    def learn(self, training: Training) -> None:
        self.mean = training.features.mean(0)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        predicted = logits.argmax(1, keepdim=True)
        along = (logits - self.apply_head(self.mean[None])).gather(1, predicted)[:, 0].double()
        return -(along / length(features - self.mean) + self.alpha * features.abs().sum(1))


@register_detector
class DML(Detector):
    """The top logit decoupled into a cosine and a norm (Zhang and Xiang, 2023)."""

    name = "dml"
    needs_head = True
    sweep = {"norm_weight": (0.0, 0.0005, 0.002, 0.01, 0.05)}
    norm_weight: float = 0.002

    def forward(self, features: Tensor) -> Tensor:
        cosine = (unit(features) @ unit(self.head_weight).T).amax(1).double()
        return -(cosine + self.norm_weight * length(features))


@register_detector
class SHE(Detector):
    """Simplified Hopfield energy (Zhang et al., 2023).

    It is `-h . m`, where `m` is the mean of the predicted class's correctly classified training features.
    A class with no correct image takes the mean of all its images, and a class with no image is never predicted.
    """

    name = "she"

    def learn(self, training: Training) -> None:
        self.classes, index = training.labels.unique(return_inverse=True)
        is_correct = training.reduce_logits(lambda logits: logits.argmax(1)) == training.labels
        has_correct = torch.bincount(index[is_correct], minlength=len(self.classes)) > 0
        # The images that do not count are summed in one more row, which is dropped.
        rows = torch.where(is_correct | ~has_correct[index], index, len(self.classes))
        sums = training.features.new_zeros(len(self.classes) + 1, training.features.shape[1])
        sums.index_add_(0, rows, training.features)
        self.patterns = sums[:-1] / torch.bincount(rows)[: len(self.classes), None]

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        predicted = logits.index_select(1, self.classes).argmax(1)
        return -self.patterns.index_select(0, predicted).mul_(features).sum(1).double()
