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
        correct = training.logits.argmax(1) == training.labels
        self.classes = training.labels.unique()
        patterns = []
        for label in self.classes:
            members = training.labels == label
            chosen = members & correct if correct[members].any() else members
            patterns.append(training.features[chosen].mean(0))
        self.patterns = torch.stack(patterns)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        predicted = logits[:, self.classes].argmax(1)
        return -(features * self.patterns[predicted]).sum(1).double()
