"""The rule that keeps one detector from changing another's inputs: a detector from outside ltood works on copies.

ltood's own detectors share the originals, which costs nothing. Their tests hold them to changing none.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from functools import wraps
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from ltood.detectors.training import Training

# The methods that are handed shared data.
ENTRY_POINTS = ("fit_on", "learn", "score", "forward", "learn_images", "score_images")

_owner: ContextVar[nn.Module | None] = ContextVar("owner", default=None)
_wrappers: WeakSet[object] = WeakSet()


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("ltood.detectors.")


@contextmanager
def owning_inputs(detector: nn.Module) -> Iterator[None]:
    """Hand `detector` its arguments uncopied, as they are its own already."""
    token = _owner.set(detector)
    try:
        yield
    finally:
        _owner.reset(token)


def isolate(kind: type[nn.Module]) -> None:
    """Make the entry points of a detector's class copy their arguments, whoever calls them."""
    for name in ENTRY_POINTS:
        method = inspect.getattr_static(kind, name, None)
        is_default = method is None or method.__module__ in ("ltood.detectors.base", nn.Module.__module__)
        if not is_default and method not in _wrappers:
            setattr(kind, name, _on_copies(method))


def _on_copies(method: Callable[..., object]) -> Callable[..., object]:
    @wraps(method)
    def call(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        bound = method.__get__(self)
        if is_built_in(type(self)) or _owner.get() is self:
            return bound(*args, **kwargs)
        with owning_inputs(self):
            return bound(*map(_copy, args), **{name: _copy(value) for name, value in kwargs.items()})

    _wrappers.add(call)
    return call


def _copy(value: object) -> object:
    """Copy an output, a `Training`, a model, or batches of images."""
    match value:
        case Tensor():
            return value.clone()
        case Training() | np.ndarray():
            return value.copy()
        case nn.Module():
            with torch.inference_mode(False):  # or no gradient could pass through the copy
                return deepcopy(value)
        case list() | tuple():
            return [_copy(item) for item in value]
        case Iterator():
            return map(_copy, value)
    return value
