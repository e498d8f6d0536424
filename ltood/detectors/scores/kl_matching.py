"""KL matching (Hendrycks et al., 2022)."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import CHUNK
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training


@register_detector
class KLMatching(Detector):
    """The least `KL(p, t_c)`, where `t_c` is the mean softmax of the training images that are predicted as class c.

    A class that is never predicted has no template.
    """

    name = "kl_matching"

    def learn(self, training: Training) -> None:
        logits = training.logits
        _, index, counts = logits.argmax(1).unique(return_inverse=True, return_counts=True)
        sums = logits.new_zeros(len(counts), logits.shape[1], dtype=torch.float64)
        for chunk, rows in zip(logits.split(CHUNK), index.split(CHUNK), strict=True):
            sums.index_add_(0, rows, chunk.double().softmax(1))
        self.log_templates = _log(sums / counts[:, None])

    def forward(self, logits: Tensor) -> Tensor:
        p = logits.double().softmax(1)
        return (p * _log(p)).sum(1) - (p @ self.log_templates.T).amax(1)


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=1e-30).log()
