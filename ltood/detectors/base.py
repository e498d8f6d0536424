"""The base classes of all detectors."""

import inspect
from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import torch
from torch import Tensor, nn

from ltood.detectors.isolation import isolate
from ltood.detectors.linalg import CHUNK
from ltood.detectors.training import (
    Array,
    NotApplicable,
    Training,
    as_matrix,
    as_output,
    is_finite,
    missing_output,
    need,
)
from ltood.errors import require

if TYPE_CHECKING:
    from ltood.models.classifier import Classifier

Params = dict[str, Any]  # a detector's parameters by name; a plug-in's may have any type

_DECLARATIONS = ("name", "reads", "sweep", "replaces", "needs_head")


def named_arguments(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Return a method's arguments, less `self`, `*args` and `**kwargs`."""
    arguments = list(inspect.signature(function).parameters.values())[1:]
    return {a.name: a for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)}


class _Configured(ABCMeta):
    """Records the arguments that a detector was made with, whoever wrote its constructor."""

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        detector = super().__call__(*args, **kwargs)
        require(hasattr(detector, "config"), f"The constructor of {cls.__name__} must call super().__init__()")
        arguments = named_arguments(detector.__class__.__init__)
        defaults = {name: argument.default for name, argument in arguments.items()}
        detector.config = deepcopy(defaults | dict(zip(arguments, args, strict=False)) | kwargs)
        detector.check()
        return detector.eval()


@dataclass_transform(eq_default=False)
class Detector(nn.Module, metaclass=_Configured):
    """A score for each image, larger for more OOD, from the network's outputs for that image alone.

    A subclass has a `name` and a `forward`, and `learn` if there is anything to fit. Its parameters are its fields,
    each with a type and a default, or the arguments of its own `__init__`; they cannot be changed afterwards. `forward`
    takes network outputs by name, each (N, ...), and returns (N,). A tensor assigned to an attribute becomes a buffer.
    A subclass from outside ltood is handed copies of its inputs, so it may change them in place.

    Attributes:
        reads: The outputs that `forward` takes. Left out, they are the names of its arguments.
        sweep: The values that tuning tries for each parameter.
        replaces: Parameters that, once set, make another one idle, so that tuning leaves that one out.
        needs_head: Whether it refuses a model with no linear head. The head is `head_weight` and `head_bias`.
        config: The parameters that it was made with.
        derived: The values that `learn` chose for parameters that were left to the data.
        width: The number of features that it was fitted to; None before that.
        fitted_to: The id of the model, if it was loaded from a file that names one.

    Example:
        >>> class Distance(Detector):
        ...     name = "distance"
        ...     order: float = 2.0
        ...
        ...     def learn(self, training):
        ...         self.centre = training.features.mean(0)
        ...
        ...     def forward(self, features):
        ...         return (features - self.centre).norm(self.order, dim=1)
        >>> Distance(order=1).fit([[0.0, 0.0], [2.0, 0.0]]).score([[4.0, 4.0]]).tolist()
        [7.0]
    """

    name: ClassVar[str]
    reads: ClassVar[tuple[str, ...]] = ()
    sweep: ClassVar[Mapping[str, Sequence[object]]] = {}
    replaces: ClassVar[Mapping[str, str]] = {}
    needs_head: ClassVar[bool] = False
    _has_own_constructor: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls) and "reads" not in vars(cls):
            cls.reads = tuple(named_arguments(cls.forward))
        isolate(cls)
        # Stated in the class, they survive a `@dataclass` on it, which would make the module unhashable.
        cls.__eq__ = object.__eq__  # type: ignore[method-assign]
        cls.__hash__ = object.__hash__  # type: ignore[method-assign]
        if "__init__" in vars(cls):
            cls._has_own_constructor = True
        if not cls._has_own_constructor:
            # An annotation with no value declares a buffer, and one of `name` or `sweep` declares no parameter.
            annotations = inspect.get_annotations(cls)
            fields = {key: kind for key, kind in annotations.items() if key in vars(cls) and key not in _DECLARATIONS}
            cls.__annotations__ = fields
            dataclass(cls, eq=False, repr=False)

    def __init__(self) -> None:
        super().__init__()
        self.config: Params = {}
        self.derived: Params = {}
        self.width: int | None = None
        self.fitted_to: str | None = None
        self._is_fresh = True

    def __post_init__(self) -> None:
        Detector.__init__(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("config", ()):
            raise AttributeError(
                f"`{name}` is a parameter of {type(self).__name__} and cannot be changed; make a new detector. "
                f"A value that `learn` chooses belongs in `self.derived['{name}']`."
            )
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            vars(self).pop(name, None)  # a placeholder from the constructor
            self.register_buffer(name, value)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self.params.items())

    @property
    def params(self) -> Params:
        """The parameters in use, with those that were left to the data."""
        return self.config | self.derived

    def check(self) -> None:
        """Raise `InputError` for parameters that no data could make right."""

    def learn(self, training: Training) -> None:
        """Set what `forward` needs, or raise `NotApplicable`. It runs with gradients off."""

    def fit(
        self,
        features: Array,
        labels: Array | None = None,
        weight: Array | None = None,
        bias: Array | None = None,
        **outputs: Array,
    ) -> Self:
        """Fit to unaugmented training features (N, d). The arguments are those of `Training`."""
        return self.fit_on(Training({"features": features, **outputs}, labels, weight, bias))

    def fit_on(self, training: Training) -> Self:
        """Fit to a `Training`, on its device. Any earlier fit is forgotten."""
        self._forget()
        device = training.features.device
        self.to(device)
        if self.needs_head or ("logits" in self.reads and training.has_head):
            self.head_weight = training.weight.clone()
            self.head_bias = training.bias.clone()
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            self.learn(training)
        width = training.features.shape[1]
        require(self.width in (None, width), f"{type(self).__name__} cannot set `width`: it is the number of features")
        self.width = width
        return self.eval()

    def _forget(self) -> None:
        """Go back to the state that the constructor gives, if there has been a fit."""
        if not self._is_fresh or self.width is not None:
            self.__dict__ = vars(type(self)(**self.config))
        self._is_fresh = False

    def apply_head(self, features: Tensor) -> Tensor:
        """Return the logits (N, K) of features (N, d)."""
        return torch.addmm(self.head_bias, features, self.head_weight.T)

    def score(self, features: Array, **outputs: Array | None) -> Tensor:
        """Return scores (N,) in float64 on the features' device, by running `forward` on some rows at a time.

        It takes tensors or arrays, and ignores the outputs that it does not read. Logits that are not given come from
        the head.
        """
        if self.width is None:
            raise RuntimeError(f"Call fit() on {self.name} before score()")
        features = as_matrix(features, "features")
        require(features.shape[1] == self.width, f"Fitted on {self.width} features, given {features.shape[1]}")
        given = self._select(outputs | {"features": features})
        device = next(chain(self.buffers(), self.parameters()), features).device
        scores = features.new_empty(len(features), dtype=torch.float64)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for start in range(0, len(features), CHUNK):
                rows = slice(start, start + CHUNK)
                scores[rows] = self._score_chunk({name: values[rows] for name, values in given.items()}, device)
        need(is_finite(scores), "its scores overflow or are NaN")
        return scores

    def _select(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Return the features, and those of the given outputs that it reads."""
        count = len(outputs["features"])
        given = {name: outputs[name] for name in ("features", *self.reads) if outputs.get(name) is not None}
        for name in self.reads:
            if name in given:
                require(len(given[name]) == count, f"There are {count} images, and {len(given[name])} rows of `{name}`")
            elif name != "logits" or not hasattr(self, "head_weight"):
                raise missing_output(name)
        return given

    def _score_chunk(self, given: dict[str, Any], device: torch.device) -> Tensor:
        count = len(given["features"])
        outputs = {name: as_output(values, name, count).to(device) for name, values in given.items()}
        if "logits" in self.reads and "logits" not in outputs:
            outputs["logits"] = self.apply_head(outputs["features"])
        scores = self(**{name: outputs[name] for name in self.reads})
        is_one_each = isinstance(scores, Tensor) and scores.shape == (count,)
        require(is_one_each, f"The forward of {self.name} must return a tensor of shape (N,), one score an image")
        return scores


class ImageDetector(Detector):
    """A detector that runs the network itself. Images are uint8 (N, 3, S, S) on the model's device.

    A subclass has `score_images` in place of `forward`, and `learn_images` in place of `learn`. One from outside
    ltood gets a fresh copy of the model at each call.
    """

    def learn_images(self, model: "Classifier", batches: Iterable[Tensor], labels: Tensor) -> None:
        """Set what `score_images` needs, or raise `NotApplicable`. It runs with gradients off."""

    def fit_images(self, model: "Classifier", batches: Iterable[Tensor], labels: Tensor) -> Self:
        """Fit to batches of unaugmented training images; `labels` (N,) covers all batches."""
        self._forget()
        with torch.no_grad():
            self.learn_images(model, batches, labels)
        self.width = 0
        return self.eval()

    def score_images(self, model: "Classifier", images: Tensor) -> Tensor:
        """Return scores (N,) in float64."""
        raise NotImplementedError

    def fit_on(self, training: Training) -> Self:
        raise NotApplicable("it needs the network and the images, not only their features")
