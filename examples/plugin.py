"""A detector of your own, in one file.

ltood train --config demo --plugin examples/plugin.py --detectors '[hpm, nearest_mean]' --output runs/plugin
"""

import torch

import ltood


@ltood.register_detector
class NearestMean(ltood.Detector):
    """The distance from an image's features to the nearest class mean. Larger is more OOD."""

    name = "nearest_mean"
    reads = ("features",)  # the network's outputs that `forward` takes
    sweep = {"order": (1.0, 2.0, 4.0)}  # what `--tune true` tries

    order: float = 2.0  # a parameter, set with {name: nearest_mean, order: 1}

    def learn(self, training):
        means = [training.features[training.labels == label].mean(0) for label in training.labels.unique()]
        self.means = torch.stack(means)  # (K, d); a tensor becomes a buffer, and is saved with the detector

    def forward(self, features):
        differences = features[:, None] - self.means  # (N, K, d)
        return torch.linalg.vector_norm(differences, self.order, dim=2).amin(1)
