"""OpenMax (Bendale and Boult, 2016), with libmr's Weibull fit."""

import numpy as np
import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import CHUNK, squared_distances
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training, need
from ltood.errors import require


def fit_weibull(values: np.ndarray) -> tuple[float, float]:
    """Return the maximum-likelihood (scale, shape) of positive values that are not all equal.

    scipy's `weibull_min.fit` is several times slower, and agrees to only five digits.
    """
    from scipy.optimize import brentq

    logs = np.log(values / values.max())

    def slope(shape: float) -> float:
        return np.average(logs, weights=np.exp(shape * logs)) - 1 / shape - logs.mean()

    shape = brentq(slope, 1e-3, 1e12)
    return values.max() * np.exp(shape * logs).mean() ** (1 / shape), shape


@register_detector
class OpenMax(Detector):
    """The probability of an extra class, fed by the top `alpha` logits as far as they are atypical."""

    name = "openmax"
    needs_head = True
    sweep = {"tail_size": (5, 20, 50), "alpha": (1, 3, 10)}
    tail_size: int = 20
    alpha: int = 3

    def check(self) -> None:
        require(self.tail_size >= 2 and self.alpha >= 1, "tail_size is at least 2, and alpha at least 1")

    def learn(self, training: Training) -> None:
        predicted = torch.cat([self.apply_head(chunk).argmax(1) for chunk in training.features.split(CHUNK)])
        correct = torch.where(predicted == training.labels, predicted, -1)
        means = []
        fits = []
        for label in range(len(self.head_weight)):
            logits = self.apply_head(training.features[correct == label]).double()
            tail = (logits - logits.mean(0)).norm(dim=1).sort().values[-self.tail_size :].cpu().numpy()
            need(
                len(logits) >= 3 and tail[-1] - tail[0] > 1e-6,
                f"class {label} has {len(logits)} correctly classified training images, "
                "and a Weibull fit needs three different ones",
            )
            means.append(logits.mean(0))
            fits.append((tail[0], *fit_weibull(tail - tail[0] + 1)))
        self.means = torch.stack(means)
        self.weibull = self.means.new_tensor(fits)

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits.double()
        top, classes = logits.topk(min(self.alpha, logits.shape[1]))
        distance = squared_distances(logits, self.means).gather(1, classes).clamp(min=0).sqrt()
        shift, scale, shape = self.weibull[classes].unbind(2)
        atypical = -torch.expm1(-(((distance - shift + 1).clamp(min=0) / scale) ** shape))
        moved = top * atypical * (1 - torch.arange(top.shape[1], device=top.device) / self.alpha)
        revised = logits.scatter_add(1, classes, -moved)
        return torch.cat([revised, moved.sum(1, keepdim=True)], 1).softmax(1)[:, -1]
