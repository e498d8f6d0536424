"""Energy after changing the activations, the head's weights or the logits' scale."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import energy
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training, need
from ltood.errors import require


def percentile_of(values: Tensor, percentile: float) -> float:
    """Return a percentile of all values, as `np.percentile` does in several times as long."""
    flat = values.flatten().cpu().numpy()
    place = (len(flat) - 1) * percentile / 100
    low = int(place)
    ordered = np.partition(flat, low)
    above = ordered[low + 1 :].min() if low + 1 < len(flat) else ordered[low]
    return float(ordered[low]) + (float(above) - float(ordered[low])) * (place - low)


def count_above(percentile: float, width: int) -> int:
    """Return how many of `width` values lie above a percentile."""
    return width - round(width * percentile / 100)


def largest(h: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` largest values of each row and their places, in any order."""
    if not h.is_cpu or torch.compiler.is_exporting():
        return h.topk(count, sorted=False)
    # NumPy selects with SIMD, several times faster than topk.
    cut = h.shape[1] - count
    places = torch.from_numpy(np.argpartition(h.detach().numpy(), cut, axis=1)[:, cut:])
    return h.gather(1, places), places


class Shaping(Detector):
    """The base of the scores that treat the values above a `percentile` apart."""

    needs_head = True
    sweep = {"percentile": [65, 70, 75, 80, 85, 90, 95]}
    percentile: float = 90

    def check(self) -> None:
        require(0 <= self.percentile <= 100, "percentile runs from 0 to 100")


@register_detector
class ReAct(Shaping):
    """Clip at a percentile of all training activations (Sun et al., 2021)."""

    name = "react"
    sweep = {"percentile": [85, 90, 95, 99]}

    def learn(self, training: Training) -> None:
        self.ceiling = training.features.new_tensor(percentile_of(training.features, self.percentile))
        need(self.ceiling > training.features.min(), "that percentile is the least activation: all would be clipped")

    def forward(self, features: Tensor) -> Tensor:
        return energy(self.apply_head(features.clamp(max=self.ceiling)))


@register_detector
class DICE(Shaping):
    """Keep the weights that contribute most to the mean training image (Sun and Li, 2022)."""

    name = "dice"
    sweep = {"percentile": [10, 30, 50, 70, 90]}

    def learn(self, training: Training) -> None:
        contribution = self.head_weight * training.features.mean(0)
        kept = contribution.double() > percentile_of(contribution, self.percentile)
        need(kept.any(), "no weight is above that percentile")
        self.head_weight = self.head_weight * kept

    def forward(self, features: Tensor) -> Tensor:
        return energy(self.apply_head(features))


@register_detector
class AshP(Shaping):
    """Keep each image's largest activations (Djurisic et al., 2023)."""

    name = "ash_p"

    def learn(self, training: Training) -> None:
        width = training.features.shape[1]
        need(count_above(self.percentile, width) > 0, f"percentile {self.percentile} keeps none of {width} features")

    def _top(self, h: Tensor) -> tuple[Tensor, Tensor]:
        return largest(h, count_above(self.percentile, h.shape[1]))

    def forward(self, features: Tensor) -> Tensor:
        values, places = self._top(features)
        return energy(self.apply_head(torch.zeros_like(features).scatter_(1, places, values)))


@register_detector
class AshB(AshP):
    """`ash_p`, with the sum of all activations shared equally among those that are kept."""

    name = "ash_b"

    def forward(self, features: Tensor) -> Tensor:
        places = self._top(features)[1]
        level = features.sum(1, keepdim=True) / places.shape[1]
        return energy(self.apply_head(torch.zeros_like(features).scatter_(1, places, level.expand(places.shape))))


@register_detector
class AshS(AshP):
    """`ash_p`, scaled by `exp(sum of all activations / sum of those that are kept)`."""

    name = "ash_s"

    def forward(self, features: Tensor) -> Tensor:
        values, places = self._top(features)
        return self._scaled_energy(torch.zeros_like(features).scatter_(1, places, values), features, values)

    def _scaled_energy(self, shaped: Tensor, h: Tensor, top: Tensor) -> Tensor:
        """Return the energy of `shaped` times `exp(sum of h / sum of top)`. The bias is not scaled."""
        kept = top.sum(1).double()
        factor = torch.where(kept != 0, h.sum(1).double() / kept, 1).exp()
        return energy((shaped @ self.head_weight.T) * factor[:, None] + self.head_bias)


@register_detector
class Scale(AshS):
    """The largest activations set a factor for all of them (Xu et al., 2024)."""

    name = "scale"
    percentile: float = 85

    def forward(self, features: Tensor) -> Tensor:
        return self._scaled_energy(features, features, self._top(features)[0])


@register_detector
class LTS(Shaping):
    """Logit scaling (Djurisic, Liu and Nikolic, 2025).

    It is `-logsumexp(r^2 l)`, where `r` is the sum of `relu(h)` over the sum of its entries above `percentile`.
    """

    name = "lts"
    needs_head = False
    sweep = {"percentile": [80, 90, 95, 98]}
    percentile: float = 95

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        active = features.relu()
        top = largest(active, max(count_above(self.percentile, features.shape[1]), 1))[0].sum(1)
        ratio = torch.where(top > 0, active.sum(1) / top, 1)
        return energy(logits * ratio.square()[:, None])


@register_detector
class VRA(Detector):
    """Clip the features to their `lower` and `upper` percentiles over the training images (Xu et al., 2023).

    The sources differ, and `form` chooses one. `pytorch_ood` clips each feature to its own percentiles. `authors` does
    too, but sets a value below the lower one to 0. `openood` clips to the percentiles of all features together.
    """

    name = "vra"
    needs_head = True
    sweep = {"lower": (1, 5, 10, 15), "upper": (85, 90, 95, 99)}
    lower: float = 1
    upper: float = 99
    form: Literal["pytorch_ood", "authors", "openood"] = "pytorch_ood"

    def check(self) -> None:
        require(0 <= self.lower < self.upper <= 100, "lower must be below upper, and both run from 0 to 100")

    def learn(self, training: Training) -> None:
        axis = None if self.form == "openood" else 0
        bounds = np.percentile(training.features.cpu().numpy(), [self.lower, self.upper], axis=axis)
        self.floor, self.ceiling = training.features.new_tensor(bounds)
        need((self.ceiling > self.floor).any(), "those percentiles are equal in every feature: all would be clipped")

    def forward(self, features: Tensor) -> Tensor:
        clipped = features.clamp(self.floor, self.ceiling)
        return energy(self.apply_head(clipped * (features >= self.floor) if self.form == "authors" else clipped))
