"""The data that a detector is fitted to, and the error that it raises where that data does not suit it."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import chain

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ltood.detectors.linalg import CHUNK, ClassStatistics, principal, scatter
from ltood.errors import InputError, require

Array = Tensor | ArrayLike

MAX_LOGITS = 1 << 22  # in one chunk


class NotApplicable(InputError):
    """The detector cannot give a right answer on this model or data; the message says why."""


def need(condition: object, reason: str) -> None:
    """Raise `NotApplicable` with `reason` unless `condition` holds."""
    if not condition:
        raise NotApplicable(reason)


def missing_output(name: str) -> NotApplicable:
    """Return the error for a network output that a detector reads and does not get."""
    if name == "logits":
        return NotApplicable("it needs logits or a linear head (weight and bias)")
    return NotApplicable(f"it reads the network's `{name}` output, and this model or feature bank has none")


class Training:
    """What a detector is fitted to. Detectors that are fitted to one `Training` share its statistics.

    ltood's own detectors change nothing that it holds. Any other detector is handed a `copy()`.

    Args:
        outputs: The network's outputs by name, for N unaugmented images. `features` (N, d) is required, and the
            others are moved to its device.
        labels: (N,) whole numbers from 0.
        weight: (K, d), the weights of the model's head, if that is linear.
        bias: (K,), zero if left out.

    Example:
        >>> training = Training({"features": [[1.0, 0.0], [3.0, 0.0], [0.0, 4.0]]}, labels=[0, 0, 1])
        >>> training.statistics().means.tolist()
        [[2.0, 0.0], [0.0, 4.0]]
    """

    def __init__(
        self,
        outputs: Mapping[str, Array],
        labels: Array | None = None,
        weight: Array | None = None,
        bias: Array | None = None,
    ) -> None:
        require(outputs.get("features") is not None, "The training outputs must include `features`")
        self.features = as_matrix(outputs["features"], "training features")
        require(len(self.features) > 0, "There are no training features")
        require(is_finite(self.features), "The training features contain NaN or infinity")
        self._outputs = {name: values for name, values in outputs.items() if values is not None}
        self._borrowed: set[str] = set()  # the outputs that a copy still shares with its original
        self._statistics: dict[tuple[str, bool], ClassStatistics] = {}
        self._head = None if weight is None else self._checked_head(weight, bias)
        self._labels = None if labels is None else self._checked_labels(labels)

    def _checked_head(self, weight: Array, bias: Array | None) -> tuple[Tensor, Tensor]:
        weight = as_matrix(weight, "weight").to(self.features.device)
        bias = weight.new_zeros(len(weight)) if bias is None else as_tensor(bias).to(weight)
        width = self.features.shape[1]
        require(
            weight.shape[1] == width and bias.shape == weight.shape[:1],
            f"A head of {tuple(weight.shape)} and {tuple(bias.shape)} does not fit {width} features",
        )
        return weight, bias

    def _checked_labels(self, labels: Array) -> Tensor:
        labels = as_tensor(labels).to(self.features.device)
        require(labels.shape == self.features.shape[:1], f"{len(self.features)} features need as many labels")
        require(not labels.is_floating_point() and labels.long().min() >= 0, "Labels are whole numbers from 0")
        require(self._head is None or labels.long().max() < len(self.weight), "A label is outside the head")
        return labels.long()

    def copy(self) -> "Training":
        """Return the same data in memory of its own. An output besides the features is copied when first read."""
        labels = self.labels.clone() if self.has_labels else None
        head = [part.clone() for part in self._head or ()]
        copy = Training({**self._outputs, "features": self.features.clone()}, labels, *head)
        copy._borrowed = set(self._outputs)
        return copy

    @property
    def has_labels(self) -> bool:
        return self._labels is not None

    @property
    def has_head(self) -> bool:
        return self._head is not None

    @property
    def labels(self) -> Tensor:
        if self._labels is None:
            raise NotApplicable("it needs the training labels")
        return self._labels

    @property
    def smallest_class(self) -> int:
        """The number of images in the smallest class that has any; 1 without labels, as nothing more is certain."""
        return int(self.labels.unique(return_counts=True)[1].min()) if self.has_labels else 1

    @property
    def head(self) -> tuple[Tensor, Tensor]:
        if self._head is None:
            raise NotApplicable("it needs a linear head (weight and bias)")
        return self._head

    @property
    def weight(self) -> Tensor:
        return self.head[0]

    @property
    def bias(self) -> Tensor:
        return self.head[1]

    @property
    def logits(self) -> Tensor:
        """The logits (N, K) of all images."""
        return self.output("logits")

    def has_output(self, name: str) -> bool:
        return name in self._outputs or (name == "logits" and self.has_head)

    def output(self, name: str) -> Tensor:
        """Return one of the network's outputs, (N, ...). Logits that were not given come from the head."""
        if name == "features":
            return self.features
        if not self.has_output(name):
            raise missing_output(name)
        if name not in self._outputs:
            return torch.addmm(self.bias, self.features, self.weight.T)
        if name in self._borrowed:
            self._outputs[name] = as_tensor(self._outputs[name]).clone()
            self._borrowed.remove(name)
        return as_output(self._outputs[name], name, len(self.features)).to(self.features.device)

    def chunks(self) -> Iterator[Tensor]:
        """Yield the features in float64, some rows at a time."""
        return (chunk.double() for chunk in self.features.split(CHUNK))

    @property
    def num_logits(self) -> int:
        """The number of logits that an image has."""
        return len(self.weight) if self.has_head and "logits" not in self._outputs else self.logits.shape[1]

    def reduce_logits(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `function(logits)`, one value an image, without ever computing all images' logits at once."""
        pieces = len(self.features) * self.num_logits // MAX_LOGITS + 1
        if "logits" in self._outputs:
            chunks = iter(self.logits.tensor_split(pieces))
        else:
            chunks = (torch.addmm(self.bias, rows, self.weight.T) for rows in self.features.tensor_split(pieces))
        # One tensor for all: small results that outlive each chunk would keep its memory from being reused.
        first = function(next(chunks))
        values = first.new_empty(len(self.features))
        for place, found in zip(values.tensor_split(pieces), chain([first], map(function, chunks)), strict=True):
            place.copy_(found)
        return values

    def statistics(self, on_sphere: bool = False, of: str = "features") -> ClassStatistics:
        """Return the class means and covariances of one output, or of its directions."""
        if (of, on_sphere) not in self._statistics:
            self._statistics[of, on_sphere] = ClassStatistics(as_matrix(self.output(of), of), self.labels, on_sphere)
        return self._statistics[of, on_sphere]

    @cached_property
    def mean(self) -> Tensor:
        """The mean feature (d,), in float64."""
        if self.has_labels:
            return self.statistics().overall_mean
        return torch.stack([chunk.sum(0) for chunk in self.chunks()]).sum(0) / len(self.features)

    @cached_property
    def covariance(self) -> Tensor:
        """The covariance (d, d) of all features, with divisor N."""
        if self.has_labels:
            return self.statistics().total_covariance
        return scatter(chunk - self.mean for chunk in self.chunks()) / len(self.features)

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues of `covariance`, largest first, and their vectors as columns."""
        return principal(self.covariance)


def as_tensor(values: Array) -> Tensor:
    """Return a tensor with no gradient. Floats become float32, except for one float64 score an image."""
    tensor = values.detach() if isinstance(values, Tensor) else torch.as_tensor(values)
    is_precise_score = tensor.ndim == 1 and tensor.dtype == torch.float64
    return tensor.float() if tensor.is_floating_point() and not is_precise_score else tensor


def as_matrix(values: Array, what: str) -> Tensor:
    matrix = as_tensor(values).float()
    require(matrix.ndim == 2, f"The {what} must be a matrix, not of shape {tuple(matrix.shape)}")
    return matrix


def as_output(values: Array, name: str, count: int) -> Tensor:
    """Return a network output as a tensor, and refuse it unless it has sound values for `count` images."""
    output = as_tensor(values)
    require(output.shape[:1] == (count,), f"`{name}` has shape {tuple(output.shape)}, but there are {count} images")
    # A logit of minus infinity is a class that has been ruled out.
    is_sound = not output.sum().isnan() if name == "logits" else is_finite(output)
    require(is_sound, f"The network's `{name}` output contains NaN or infinity")
    return output


def is_finite(values: Tensor) -> bool:
    return bool(values.sum().isfinite())  # one pass, and no mask of the same size
