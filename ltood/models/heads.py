"""Heads: from features to class logits, and to a method's own outlier score."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ltood.errors import require

TURNS = 4  # quarter turns, the upright image included


class LinearHead(nn.Module):
    """One linear layer, z = W h + b, from features (N, d) to logits (N, K).

    In every head, `forward` gives what a method trains on, and `logits` gives the K class logits.

    Example:
        >>> LinearHead(width=64, classes=10).logits(torch.zeros(2, 64)).shape
        torch.Size([2, 10])
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.width, self.classes = width, classes
        self.linear = nn.Linear(width, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features)

    def affine(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Return the weight (K, d) and bias that give the class logits, if there are such."""
        weight = self.linear.weight[: self.classes]
        if self.linear.bias is None:
            return weight, weight.new_zeros(self.classes)
        return weight, self.linear.bias[: self.classes]

    def logits(self, features: Tensor) -> Tensor:
        weight, bias = self.affine()
        return self(features) if weight is None else F.linear(features, weight, bias)

    def outlier_score(self, features: Tensor) -> Tensor | None:
        return None


class RotatedHead(LinearHead):
    """RotMix's: the classes' columns, and then as many again for each quarter turn."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, TURNS * classes)
        self.classes = classes


class OutlierClassHead(LinearHead):
    """COCL's: one more column, the last, for outliers."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes + 1)
        self.classes = classes

    def outlier_score(self, features: Tensor) -> Tensor:
        return self(features).double().softmax(1)[:, -1]


class AbstainingHead(LinearHead):
    """EAT's: three heads, each with `abstain` columns before the classes'. The logits are their mean."""

    def __init__(self, width: int, classes: int, abstain: int) -> None:
        super().__init__(width, 3 * (abstain + classes))
        self.classes = classes
        self.abstain = abstain

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features).unflatten(1, (3, -1))

    def affine(self) -> tuple[Tensor, Tensor]:
        weight, bias = (p.unflatten(0, (3, -1)).mean(0) for p in (self.linear.weight, self.linear.bias))
        return weight[self.abstain :], bias[self.abstain :]

    def outlier_score(self, features: Tensor) -> Tensor:
        return self(features).double().softmax(2)[:, :, : self.abstain].sum((1, 2))


class CalibratedHead(LinearHead):
    """PATT's: its score is the energy of features that are weighted by `calibration`."""

    calibration: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.register_buffer("calibration", torch.ones(width))

    def outlier_score(self, features: Tensor) -> Tensor:
        return -self(features * self.calibration).double().logsumexp(1)


class DividedHead(LinearHead):
    """Generalized ODIN's: cosines over a learned divisor. No weight and bias give these logits."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.linear = nn.Linear(width, classes, bias=False)
        self.divisor = nn.Sequential(nn.Linear(width, 1), nn.BatchNorm1d(1), nn.Sigmoid())

    def cosines(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), F.normalize(self.linear.weight))

    def forward(self, features: Tensor) -> Tensor:
        return self.cosines(features).float() / self.divisor(features).float().clamp(min=1e-6)

    def affine(self) -> tuple[None, None]:
        return None, None


HEADS: dict[str, type[LinearHead]] = {
    "linear": LinearHead,
    "rotated": RotatedHead,
    "outlier_class": OutlierClassHead,
    "abstaining": AbstainingHead,
    "calibrated": CalibratedHead,
    "divided": DividedHead,
}

Head = TypeVar("Head", bound=type[LinearHead])


def register_head(kind: Head) -> Head:
    """Make a subclass of `LinearHead` available to a method as `head = "NAME"`, under its own name in lower case.

    It is built with the features' width, the number of classes and the method's `head_args`.
    """
    require(isinstance(kind, type) and issubclass(kind, LinearHead), "register_head takes a subclass of LinearHead")
    name = kind.__name__.lower()
    earlier = HEADS.get(name, kind)
    require(earlier.__module__ == kind.__module__, f"There is already a head '{name}'; rename yours")
    HEADS[name] = kind
    return kind
