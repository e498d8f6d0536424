"""Splitting a whole classifier, whatever its code, into a backbone and an affine head.

The last layer is found by watching the matrix products of one forward pass, so it need not be an `nn.Linear`. The
features are that product's input: for a cosine head, they are already of unit length. The head is then measured, by
feeding unit vectors into the product and reading the network's output, which takes in any scale, temperature or
offset that follows. A split counts only if it gives the network's own logits.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ltood.errors import InputError, require
from ltood.models.midlevel import inspecting, listed_midlevel

_PRODUCTS = {"linear", "mm", "matmul", "__matmul__", "conv2d"}
_SOFTMAXES = {"softmax", "log_softmax"}
_BASIS_ROWS = 4100
_TRIED = 6  # products from the end; after the last layer come at most a few others, such as a projection


class _Watcher(TorchFunctionMode):
    """Records the input of each product on one vector an image, and can replace one of them."""

    def __init__(self, replacements: Mapping[int, Tensor] | None = None) -> None:
        super().__init__()
        self.replacements = replacements or {}
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        name = getattr(func, "__name__", "")
        if name in _PRODUCTS and args and args[0].ndim >= 2 and all(side == 1 for side in args[0].shape[2:]):
            position = len(self.inputs)
            self.inputs.append(args[0])
            if position in self.replacements:
                args = (self.replacements[position].reshape(-1, *args[0].shape[1:]), *args[1:])
        elif name in _SOFTMAXES and args and self._has_replaced():
            return args[0]  # a network that returns probabilities is measured at its logits
        elif name == "conv2d" and self._has_replaced():
            raise ValueError("this product is in the network's body, where going on would take gigabytes")
        return func(*args, **(kwargs or {}))

    def _has_replaced(self) -> bool:
        return any(position < len(self.inputs) for position in self.replacements)


class UpToLastLayer(nn.Module):
    """A backbone that runs a whole network and gives the input of its product number `position`.

    With no position, the network has no last layer, and its output is the features.
    """

    def __init__(self, network: nn.Module, position: int | None) -> None:
        super().__init__()
        self.network = network
        self.position = position
        self.output_fmt = getattr(network, "output_fmt", "NCHW")
        if listed_midlevel(network):
            stages = getattr(network, "feature_info", [])
            self.feature_info = [{"module": f"network.{stage['module']}"} for stage in stages]

    def forward(self, x: Tensor) -> Tensor:
        with _Watcher() as watcher:
            output = self.network(x.contiguous())  # `view`, which much code uses, fails on channels-last maps
        if self.position is None:
            require(len(_matrices(output)) == 1, "the network does not return one feature vector for each image")
            return _matrices(output)[0]
        return watcher.inputs[self.position].flatten(1)


@dataclass(frozen=True)
class Split:
    """A network in two parts: `backbone(x) @ weight.T + bias` is its logits, and `weight` is (K, d)."""

    backbone: UpToLastLayer
    weight: Tensor
    bias: Tensor


def split(network: nn.Module, size: int) -> Split:
    """Split a network that takes normalised images (N, 3, size, size).

    Example:
        >>> network = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 5))
        >>> torch.allclose(split(network, size=8).weight, network[4].weight, atol=1e-6)
        True
    """
    probes = _probes(size)
    with inspecting(network):
        try:
            with _Watcher() as watcher:
                outputs = _matrices(network(probes), len(probes))
        except Exception as error:  # the user's code may raise anything
            raise InputError(
                f"the network cannot take RGB images of {size} pixels ({type(error).__name__}: {error}). "
                "Give its size with --preprocessing '{size: N}'."
            ) from error
        require(outputs, "the network returns no logits (N, K)")
        require(all(output.isfinite().all() for output in outputs), "the network's output is NaN or infinite")
        splits = []
        for index, output in enumerate(outputs):
            for position in reversed(range(len(watcher.inputs))[-_TRIED:]):
                features = watcher.inputs[position].flatten(1)
                head = _measure_head(network, probes[:1], position, features.shape[1], index, output.shape[1])
                if head and len(features) == len(output) and _agrees(nn.functional.linear(features, *head), output):
                    splits.append(Split(UpToLastLayer(network, position), *head))
                    break
    require(
        splits,
        "the network's output does not come from one linear or cosine layer on a feature vector, which the detectors "
        "need. If it does, make `forward` return that layer's output.",
    )
    require(
        len(splits) == 1,
        f"the network returns {len(splits)} outputs that could be its logits; make `forward` return the logits alone",
    )
    return splits[0]


def _probes(size: int) -> Tensor:
    """Make three unlike images. They are smooth, as noise can drive a trained network far out of its range."""
    patches = torch.randn(3, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(patches, size=size, mode="bilinear")


def _matrices(output: object, rows: int | None = None) -> list[Tensor]:
    """Return what could be the logits in a network's output, which may be a tensor, a tuple or a dict."""
    if isinstance(output, Tensor):
        is_matrix = output.ndim >= 2 and all(side == 1 for side in output.shape[2:]) and rows in (None, len(output))
        return [output.flatten(1)] if is_matrix else []
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    return [matrix for part in output for matrix in _matrices(part, rows)] if isinstance(output, list | tuple) else []


def _measure_head(
    network: nn.Module, image: Tensor, position: int, width: int, index: int, classes: int
) -> tuple[Tensor, Tensor] | None:
    """Measure the affine map from a product's input to output `index`: b = f(0), and column i of W is f(e_i) - b."""
    parts = []
    try:
        for start in range(0, width + 1, _BASIS_ROWS):
            rows = torch.arange(start, min(start + _BASIS_ROWS, width + 1))
            basis = (rows[:, None] == torch.arange(1, width + 1)).float()  # row 0 is the zero vector
            with _Watcher({position: basis}):
                parts.append(_matrices(network(image))[index].reshape(len(rows), classes))
    except Exception:  # what follows this product is more than a head
        return None
    answers = torch.cat(parts)
    return (answers[1:] - answers[0]).T.contiguous(), answers[0].clone()


def _agrees(logits: Tensor, output: Tensor) -> bool:
    forms = (logits, logits.log_softmax(1), logits.softmax(1))
    spread = float((output - output.mean(1, keepdim=True)).abs().max())
    return any(torch.allclose(form, output, rtol=1e-5, atol=1e-3 * spread) for form in forms)
