"""A classifier, a fitted detector and a threshold as one module."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ltood.detectors import Detector, ImageDetector
from ltood.models.classifier import Classifier, Output


class Decision(NamedTuple):
    """The answers for a batch of N images."""

    label: Tensor  # (N,) int64: the likeliest known class
    score: Tensor  # (N,) float64: larger is more OOD
    accepted: Tensor  # (N,) bool: whether the score is at most the threshold


class OpenSetClassifier(nn.Module):
    """The module from uint8 images (N, 3, S, S) to a `Decision`. `Predictor` runs it, and `ltood export` saves it."""

    threshold: Tensor

    def __init__(self, classifier: Classifier, detector: Detector, threshold: float) -> None:
        super().__init__()
        self.classifier = classifier
        self.detector = detector
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float64))

    def forward(self, images: Tensor) -> Decision:
        return self.decide(images, self.classifier.look(images))

    def decide(self, images: Tensor, output: Output) -> Decision:
        """Return the decision for images whose `output` the classifier has already given."""
        if isinstance(self.detector, ImageDetector):
            score = self.detector.score_images(self.classifier.in_float32(), images)
        else:
            named = output.named()
            score = self.detector(**{name: named[name].to(self.threshold.device) for name in self.detector.reads})
        score = score.to(self.threshold.device).double()
        return Decision(output.class_logits.argmax(1), score, score <= self.threshold)
