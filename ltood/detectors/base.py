"""What every detector shares. A detector is a dataclass: its fields are its parameters."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ltood.errors import InputError, require

CHUNK = 2048  # rows at a time, so that memory does not grow with the number of images


class NotApplicable(InputError):
    """The detector cannot give a right answer on this model or data; the message says why."""


def need(condition: object, reason: str) -> None:
    if not condition:
        raise NotApplicable(reason)


@dataclass
class Inputs:
    """A chunk of images, as the network saw them."""

    detector: "Detector"
    features: Tensor
    midlevel: Tensor | None
    given_logits: Tensor | None
    outlier_score: Tensor | None

    @cached_property
    def logits(self) -> Tensor:
        if self.given_logits is not None:
            return self.given_logits
        return self.detector.head(self.features)


@dataclass
class Training:
    """The training images, as the network saw them."""

    features: Tensor
    given_labels: Tensor | None
    midlevel: Tensor | None

    @property
    def labels(self) -> Tensor:
        need(self.given_labels is not None, "it needs the training labels")
        assert self.given_labels is not None
        return self.given_labels

    def chunks(self) -> Iterator[Tensor]:
        return (chunk.double() for chunk in self.features.split(CHUNK))

    def mean(self) -> Tensor:
        return torch.stack([chunk.sum(0) for chunk in self.chunks()]).sum(0) / len(self.features)


@dataclass(eq=False)
class Detector:
    """Scores are float64, one an image, and larger for more OOD. Tensor attributes are the fitted state."""

    name: ClassVar[str]
    sweep: ClassVar[dict[str, Sequence[Any]]] = {}  # what tuning tries
    needs_head: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.derived: dict[str, Any] = {}  # parameters that were left to the data
        self.width: int | None = None
        self.check()

    def check(self) -> None:
        """Refuse parameters that no data could make right."""

    @property
    def params(self) -> dict[str, Any]:
        return asdict(self) | self.derived

    def fit(
        self, features: Any, labels: Any = None, weight: Any = None, bias: Any = None, *, midlevel: Any = None
    ) -> Self:
        """Fit on unaugmented training features (N, d); `weight` (K, d) and `bias` are the model's head."""
        features = _matrix(features, "training features")
        require(len(features) > 0, "There are no training features")
        require(_is_finite(features), "The training features contain NaN or infinity")
        device, width = features.device, features.shape[1]
        for key in self.state():
            delattr(self, key)
        self.derived, self.width = {}, None
        if weight is not None:
            self.weight = _matrix(weight, "weight").to(device, copy=True)
            bias = torch.zeros(len(self.weight)) if bias is None else _tensor(bias)
            self.bias = bias.to(device, torch.float32, copy=True)
            require(
                self.weight.shape[1] == width and self.bias.shape == self.weight.shape[:1],
                f"A head of {tuple(self.weight.shape)} and {tuple(self.bias.shape)} does not fit {width} features",
            )
        need(weight is not None or not self.needs_head, "it needs a linear head (weight and bias)")
        if labels is not None:
            labels = _tensor(labels).to(device)
            require(labels.shape == features.shape[:1], f"{len(features)} features need as many labels")
            require(not labels.is_floating_point() and labels.min() >= 0, "Labels are whole numbers from 0")
            labels = labels.long()
            require(weight is None or labels.max() < len(self.weight), "A label is outside the head")
        if midlevel is not None:
            midlevel = _matrix(midlevel, "mid-level features").to(device)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            self._fit(Training(features, labels, midlevel))
        self.width, self.device = width, device
        return self

    def score(self, features: Any, *, logits: Any = None, midlevel: Any = None, outlier_score: Any = None) -> Tensor:
        """Scores (N,) on the features' device. `logits` stand in for the head's; few detectors need the rest."""
        if self.width is None:
            raise RuntimeError(f"Call fit() on {self.name} before score()")
        features = _matrix(features, "features")
        require(features.shape[1] == self.width, f"Fitted on {self.width} features, given {features.shape[1]}")
        scores = torch.empty(len(features), dtype=torch.float64, device=features.device)

        def part(values: Any, rows: slice) -> Any:
            return None if values is None else _tensor(values[rows]).to(self.device)

        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for start in range(0, len(features), CHUNK):
                rows = slice(start, start + CHUNK)
                chunk, *others = (part(values, rows) for values in (features, midlevel, logits, outlier_score))
                require(_is_finite(chunk), "The features contain NaN or infinity")
                scores[rows] = self._score(Inputs(self, chunk, *others))
        need(scores.isfinite().all(), "its scores overflow with these parameters")
        return scores

    def head(self, features: Tensor) -> Tensor:
        need(hasattr(self, "weight"), "it needs logits or a linear head (weight and bias)")
        return torch.addmm(self.bias, features, self.weight.T)

    def _fit(self, train: Training) -> None:
        """Set tensor attributes."""

    def _score(self, x: Inputs) -> Tensor:
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        return {key: value for key, value in vars(self).items() if isinstance(value, Tensor)}

    def restore(self, state: dict[str, Tensor], width: int, derived: dict[str, Any]) -> Self:
        vars(self).update(state)
        self.width, self.derived = width, derived
        return self.to("cpu")

    def to(self, device: torch.device | str) -> Self:
        vars(self).update({key: value.to(device) for key, value in self.state().items()})
        self.device = torch.device(device)
        return self


@dataclass(eq=False)
class ImageDetector(Detector):
    """A detector that runs the network itself. Images are uint8 (N, 3, S, S) on the model's device."""

    def fit_images(self, model: Any, batches: Iterable[Tensor], labels: Tensor) -> Self:
        self.width = 0
        return self

    def score_images(self, model: Any, images: Tensor) -> Tensor:
        raise NotImplementedError

    def _fit(self, train: Training) -> None:
        raise NotApplicable("it needs the network and the images, not only their features")


def _tensor(values: Any) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.as_tensor(values)


def _matrix(values: Any, what: str) -> Tensor:
    matrix = _tensor(values).float()
    require(matrix.ndim == 2, f"The {what} must be a matrix, not of shape {tuple(matrix.shape)}")
    return matrix


def _is_finite(values: Tensor) -> bool:
    return bool(values.sum().isfinite())  # one pass, and no mask of the same size
