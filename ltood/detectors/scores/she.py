"""Simplified Hopfield energy (Zhang et al., 2023)."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training


@register_detector
class SHE(Detector):
    """`-h . m`, where `m` is the mean of the predicted class's correctly classified training features.

    A class with no correct image takes the mean of all its images, and a class with no image is never predicted.
    """

    name = "she"

    def learn(self, training: Training) -> None:
        self.classes, index = training.labels.unique(return_inverse=True)
        is_correct = training.logits.argmax(1) == training.labels
        has_correct = torch.bincount(index[is_correct], minlength=len(self.classes)) > 0
        # The images that do not count are summed in one more row, which is dropped.
        rows = torch.where(is_correct | ~has_correct[index], index, len(self.classes))
        sums = training.features.new_zeros(len(self.classes) + 1, training.features.shape[1])
        sums.index_add_(0, rows, training.features)
        self.patterns = sums[:-1] / torch.bincount(rows)[: len(self.classes), None]

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        predicted = logits.index_select(1, self.classes).argmax(1)
        return -self.patterns.index_select(0, predicted).mul_(features).sum(1).double()
