"""Energy after changing the activations or the head's weights."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ltood.detectors.base import CHUNK, Detector, Inputs, Training, need
from ltood.detectors.linalg import energy
from ltood.errors import require


def percentile_of(values: Tensor, percentile: float) -> float:
    """By linear interpolation. torch.quantile refuses more than 2^24 values."""
    flat = values.flatten().cpu().numpy()
    place = (len(flat) - 1) * percentile / 100
    ordered = np.partition(flat, low := int(place))
    above = ordered[low + 1 :].min() if low + 1 < len(flat) else ordered[low]
    return float(ordered[low]) + (float(above) - float(ordered[low])) * (place - low)


@dataclass(eq=False)
class Shaping(Detector):
    needs_head = True
    sweep = {"percentile": (65, 70, 75, 80, 85, 90, 95)}
    percentile: float = 90

    def check(self) -> None:
        require(0 <= self.percentile <= 100, "percentile runs from 0 to 100")


@dataclass(eq=False)
class ReAct(Shaping):
    """Clip at a percentile of all training activations (Sun et al., 2021)."""

    name = "react"
    sweep = {"percentile": (85, 90, 95, 99)}

    def _fit(self, train: Training) -> None:
        self.ceiling = train.features.new_tensor(percentile_of(train.features, self.percentile))
        need(self.ceiling > train.features.min(), "that percentile is the least activation: all would be clipped")

    def _score(self, x: Inputs) -> Tensor:
        return energy(self.head(x.features.clamp(max=self.ceiling)))


@dataclass(eq=False)
class DICE(Shaping):
    """Keep the weights that contribute most to the mean training image (Sun and Li, 2022)."""

    name = "dice"
    sweep = {"percentile": (10, 30, 50, 70, 90)}

    def _fit(self, train: Training) -> None:
        contribution = self.weight * train.features.mean(0)
        kept = contribution.double() > percentile_of(contribution, self.percentile)
        need(kept.any(), "no weight is above that percentile")
        self.weight = self.weight * kept

    def _score(self, x: Inputs) -> Tensor:
        return energy(self.head(x.features))


@dataclass(eq=False)
class AshP(Shaping):
    """Keep each image's largest activations (Djurisic et al., 2023)."""

    name = "ash_p"

    def _fit(self, train: Training) -> None:
        width = train.features.shape[1]
        need(self._kept(width) > 0, f"percentile {self.percentile} keeps none of {width} features")

    def _kept(self, width: int) -> int:
        return width - round(width * self.percentile / 100)

    def _top(self, h: Tensor) -> tuple[Tensor, Tensor]:
        if h.is_cuda:
            return h.topk(self._kept(h.shape[1]), sorted=False)
        # NumPy selects with SIMD, several times faster than topk.
        cut = h.shape[1] - self._kept(h.shape[1])
        places = torch.from_numpy(np.argpartition(h.numpy(), cut, axis=1)[:, cut:])
        return h.gather(1, places), places

    def _score(self, x: Inputs) -> Tensor:
        values, places = self._top(x.features)
        return energy(self.head(torch.zeros_like(x.features).scatter_(1, places, values)))


@dataclass(eq=False)
class Rescaling(AshP):
    """Scaling by a sum of activations, which means nothing where they cancel."""

    def _fit(self, train: Training) -> None:
        super()._fit(train)
        if train.features.min() < 0:
            mass = sum(float(chunk.abs().sum()) for chunk in train.features.split(CHUNK))
            need(
                train.features.sum() > 0.5 * mass,
                "it needs activations that are mostly non-negative, and these are signed (as in ViT and ConvNeXt)",
            )

    def _scaled_energy(self, shaped: Tensor, h: Tensor, top: Tensor) -> Tensor:
        total, kept = h.sum(1).double(), top.sum(1).double()
        factor = torch.where(kept > 0, total / kept, 1).exp()
        return energy((shaped @ self.weight.T) * factor[:, None] + self.bias)


@dataclass(eq=False)
class AshB(Rescaling):
    name = "ash_b"

    def _score(self, x: Inputs) -> Tensor:
        places = self._top(x.features)[1]
        level = x.features.sum(1, keepdim=True) / places.shape[1]
        return energy(self.head(torch.zeros_like(x.features).scatter_(1, places, level.expand(places.shape))))


@dataclass(eq=False)
class AshS(Rescaling):
    name = "ash_s"

    def _score(self, x: Inputs) -> Tensor:
        values, places = self._top(x.features)
        return self._scaled_energy(torch.zeros_like(x.features).scatter_(1, places, values), x.features, values)


@dataclass(eq=False)
class Scale(Rescaling):
    """The largest activations set a factor for all of them (Xu et al., 2024)."""

    name = "scale"
    percentile: float = 85

    def _score(self, x: Inputs) -> Tensor:
        return self._scaled_energy(x.features, x.features, self._top(x.features)[0])
