"""Heads: from features to class logits, and to a method's own outlier score."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ltood.errors import require

TURNS = 4  # quarter turns, the upright image included


def in_float64(values: Tensor) -> Tensor:
    """Return the values as float64, on the CPU if they were on an Apple GPU, which lacks that type."""
    return (values.cpu() if values.is_mps else values).double()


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
        """Return the weight (K, d) and bias that give the class logits, if there are such.

        A head with a `forward` of its own has none unless it says so here, and its logits are then `forward`'s.
        """
        if type(self).forward is not LinearHead.forward:
            return None, None
        weight = self.linear.weight[: self.classes]
        if self.linear.bias is None:
            return weight, weight.new_zeros(self.classes)
        return weight, self.linear.bias[: self.classes]

    def logits(self, features: Tensor) -> Tensor:
        weight, bias = self.affine()
        return self(features)[:, : self.classes] if weight is None else F.linear(features, weight, bias)

    def outlier_score(self, features: Tensor) -> Tensor | None:
        """Return the head's own score (N,), larger for more OOD, which the detector `native` reports."""
        return None

    def outputs(self, features: Tensor) -> dict[str, Tensor]:
        """Return further outputs (N,) or (N, m) by name. A detector reads one by an argument of that name."""
        return {}

    def votes(self, features: Tensor) -> Tensor | None:
        """Return the log of each class's votes (N, K), if the class is predicted from those and not from the logits."""
        return None

    def calibrate(self, counts: np.ndarray) -> None:
        """Take the sizes of the training classes, if the head needs them and has none yet."""


class RotatedHead(LinearHead):
    """RotMix's: the classes' columns, and then as many again for each quarter turn."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, TURNS * classes)
        self.classes = classes


class OutlierClassHead(LinearHead):
    """COCL's: one more column, the last, for outliers. If `calibrated`, the class logits lose their log prior."""

    log_prior: Tensor  # (K + 1,), with 0 for the outliers; all 0 until `calibrate`

    def __init__(self, width: int, classes: int, calibrated: bool = False) -> None:
        super().__init__(width, classes + 1)
        self.classes = classes
        self.calibrated = calibrated
        self.register_buffer("log_prior", torch.zeros(classes + 1), persistent=calibrated)

    def calibrate(self, counts: np.ndarray) -> None:
        if self.calibrated and not self.log_prior.any():
            sizes = torch.as_tensor(counts).clamp(min=1)
            self.log_prior[:-1] = (sizes / sizes.sum()).log()

    def affine(self) -> tuple[Tensor, Tensor]:
        return self.linear.weight[:-1], (self.linear.bias - self.log_prior)[:-1]

    def outlier_score(self, features: Tensor) -> Tensor:
        return in_float64(self(features) - self.log_prior).softmax(1)[:, -1]


class AbstainingHead(LinearHead):
    """EAT's: three heads, each with `abstain` columns before the classes'. The logits are their mean.

    If `voting`, the class is predicted from the mean of their softmaxes.
    """

    def __init__(self, width: int, classes: int, abstain: int, voting: bool = False) -> None:
        super().__init__(width, 3 * (abstain + classes))
        self.classes = classes
        self.abstain = abstain
        self.voting = voting
        self.register_buffer("voters", torch.tensor(3), persistent=voting)  # so that a model that votes has its own id

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features).unflatten(1, (3, -1))

    def affine(self) -> tuple[Tensor, Tensor]:
        weight, bias = (p.unflatten(0, (3, -1)).mean(0) for p in (self.linear.weight, self.linear.bias))
        return weight[self.abstain :], bias[self.abstain :]

    def outlier_score(self, features: Tensor) -> Tensor:
        return in_float64(self(features)).softmax(2)[:, :, : self.abstain].sum((1, 2))

    def votes(self, features: Tensor) -> Tensor | None:
        return self(features).log_softmax(2)[:, :, self.abstain :].logsumexp(1) if self.voting else None


class CalibratedHead(LinearHead):
    """PATT's: its score is the energy of features weighted by `calibration`. With `in_logits`, they give the logits."""

    calibration: Tensor

    def __init__(self, width: int, classes: int, in_logits: bool = False) -> None:
        super().__init__(width, classes)
        self.in_logits = in_logits
        self.register_buffer("calibration", torch.ones(width))

    def affine(self) -> tuple[Tensor, Tensor]:
        return self.linear.weight * self.calibration if self.in_logits else self.linear.weight, self.linear.bias

    def outlier_score(self, features: Tensor) -> Tensor:
        return -in_float64(self(features * self.calibration)).logsumexp(1)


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


class ScaledCosineHead(LinearHead):
    """LDAM's and BCL's: `scale` times the cosine of the features and each class's weights."""

    def __init__(self, width: int, classes: int, scale: float = 30.0) -> None:
        super().__init__(width, classes)
        self.scale = scale
        self.linear = nn.Linear(width, classes, bias=False)
        self.linear.weight.data = F.normalize(self.linear.weight.data)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * F.linear(F.normalize(features), F.normalize(self.linear.weight))


class ClassScaledHead(LinearHead):
    """MiSLAS's: each class's logit has a learned `scale`."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.scale = nn.Parameter(torch.ones(classes))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.linear(features)

    def affine(self) -> tuple[Tensor, Tensor]:
        return self.scale[:, None] * self.linear.weight, self.scale * self.linear.bias


HEADS: dict[str, type[LinearHead]] = {
    "linear": LinearHead,
    "rotated": RotatedHead,
    "outlier_class": OutlierClassHead,
    "abstaining": AbstainingHead,
    "calibrated": CalibratedHead,
    "divided": DividedHead,
    "scaled_cosine": ScaledCosineHead,
    "class_scaled": ClassScaledHead,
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
