"""Splitting a whole classifier, whatever its code, into a backbone and an affine head.

The last layer is found by watching the matrix products of one forward pass, so it need not be an `nn.Linear`. The
features are that product's input: for a cosine head, they are already of unit length. The head is then measured, by
feeding unit vectors into the product and reading the network's output, which takes in any scale, temperature or
offset that follows. A split counts only if it gives the network's own logits.

A network that adds or averages the logits of several experts is split in the same way, at all their last layers: its
features are the experts' side by side, and its logits are affine in those.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ltood.errors import InputError, require
from ltood.models.midlevel import inspecting, listed_midlevel

_PRODUCTS = {"linear", "mm", "matmul", "__matmul__", "conv2d"}
_SOFTMAXES = {"softmax", "log_softmax"}
_LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in grey, as in Pillow and torchvision
_BASIS_ROWS = 4100
_TRIED = 6  # products from the end; after the last layer come at most a few others, such as a projection


class _Watcher(TorchFunctionMode):
    """Records the input of each product on one vector an image, and can replace some of them."""

    def __init__(self, replacements: Mapping[int, Tensor] | None = None) -> None:
        super().__init__()
        self.replacements = replacements or {}
        self.inputs: list[Tensor] = []
        self.widths: list[int] = []  # of the products' outputs

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        name = getattr(func, "__name__", "")
        if name in _PRODUCTS and args and args[0].ndim >= 2 and all(side == 1 for side in args[0].shape[2:]):
            position = len(self.inputs)
            self.inputs.append(args[0])
            if position in self.replacements:
                args = (self.replacements[position].reshape(-1, *args[0].shape[1:]), *args[1:])
            output = func(*args, **(kwargs or {}))
            self.widths.append(output.shape[1] if output.ndim > 1 else 1)
            return output
        if name in _SOFTMAXES and args and self._has_replaced():
            return args[0]  # a network that returns probabilities is measured at its logits
        if name == "conv2d" and args and self._has_replaced() and len(args[0]) > 1:
            raise ValueError("this product is in the network's body, where going on would take gigabytes")
        return func(*args, **(kwargs or {}))

    def _has_replaced(self) -> bool:
        return any(position < len(self.inputs) for position in self.replacements)


class UpToLastLayer(nn.Module):
    """A backbone that runs a whole network and gives the input of its product number `position`.

    With several positions, it gives their inputs side by side. With none, the network has no last layer, and its
    output is the features. With `grey`, the network is given one channel.
    """

    def __init__(self, network: nn.Module, position: int | list[int] | None, grey: bool = False) -> None:
        super().__init__()
        self.network = network
        self.position = position
        self.grey = grey
        self.output_fmt = getattr(network, "output_fmt", "NCHW")
        if listed_midlevel(network):
            stages = getattr(network, "feature_info", [])
            self.feature_info = [{"module": f"network.{stage['module']}"} for stage in stages]

    def forward(self, x: Tensor) -> Tensor:
        if self.grey:
            x = torch.stack([share * x[:, channel] for channel, share in enumerate(_LUMA)], 1).sum(1, keepdim=True)
        with _Watcher() as watcher:
            output = self.network(x.contiguous())  # `view`, which much code uses, fails on channels-last maps
        if self.position is None:
            require(len(_matrices(output)) == 1, "the network does not return one feature vector for each image")
            return _matrices(output)[0]
        if isinstance(self.position, int):
            return watcher.inputs[self.position].flatten(1)
        return torch.cat([watcher.inputs[position].flatten(1) for position in self.position], 1)


@dataclass(frozen=True)
class Split:
    """A network in two parts: `backbone(x) @ weight.T + bias` is its logits, and `weight` is (K, d)."""

    backbone: UpToLastLayer
    weight: Tensor
    bias: Tensor


def takes_grey(network: nn.Module, size: int) -> bool:
    """Return whether a network takes images of one channel, and not of three."""
    for channels in (3, 1):
        with inspecting(network), suppress(Exception):  # the user's code may raise anything
            if _matrices(network(_probes(size, channels)[:2]), rows=2):
                return channels == 1
    # It takes neither at this size, which `split` will say.
    return next((part.in_channels == 1 for part in network.modules() if isinstance(part, nn.Conv2d)), False)


def split(network: nn.Module, size: int, grey: bool = False) -> Split:
    """Split a network that takes normalised images (N, 3, size, size), or with `grey` (N, 1, size, size).

    Example:
        >>> network = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 5))
        >>> torch.allclose(split(network, size=8).weight, network[4].weight, atol=1e-6)
        True
    """
    probes = _probes(size, 1 if grey else 3)
    with inspecting(network):
        try:
            with _Watcher() as watcher:
                outputs = _matrices(network(probes), len(probes))
        except NotImplementedError as error:
            raise InputError(f"{error}. Give the module that maps images to logits, such as its `model`.") from error
        except Exception as error:  # the user's code may raise anything
            raise InputError(
                f"the network cannot take {'grey' if grey else 'RGB'} images of {size} pixels ({type(error).__name__}: "
                f"{error}). If it takes another size, give that with --preprocessing '{{size: N}}'."
            ) from error
        require(outputs, "the network returns no logits (N, K)")
        require(all(output.isfinite().all() for output in outputs), "the network's output is NaN or infinite")
        splits = []
        for index, output in enumerate(outputs):
            for groups in _candidates(watcher, output):
                inputs = {group[0]: watcher.inputs[group[0]].flatten(1) for group in groups}
                widths = [features.shape[1] for features in inputs.values()]
                head = _measure_head(network, probes[:1], groups, widths, index, output.shape[1])
                if head and _agrees(nn.functional.linear(torch.cat([*inputs.values()], 1), *head), output):
                    blocks = dict(zip(inputs, head[0].split(widths, 1), strict=True))
                    used = [position for position, block in blocks.items() if block.any()] or [groups[-1][0]]
                    backbone = UpToLastLayer(network, used[0] if len(used) == 1 else used, grey)
                    splits.append(Split(backbone, torch.cat([blocks[position] for position in used], 1), head[1]))
                    break
    require(
        splits,
        "the network's output does not come from one linear or cosine layer on a feature vector, or from a sum of "
        "such layers, which the detectors need. If it does, make `forward` return that output.",
    )
    require(
        len(splits) == 1,
        f"the network returns {len(splits)} outputs that could be its logits; make `forward` return the logits alone",
    )
    return splits[0]


def _candidates(watcher: _Watcher, output: Tensor) -> Iterator[list[list[int]]]:
    """Yield the products that could be the last layer, by position, in groups that read the same features."""
    positions = [position for position, features in enumerate(watcher.inputs) if len(features) == len(output)]
    experts = [position for position in positions if watcher.widths[position] == output.shape[1]]
    groups: dict[int, list[int]] = {}
    for position in experts:
        first = next(other for other in experts if watcher.inputs[other].equal(watcher.inputs[position]))
        groups.setdefault(first, []).append(position)
    if len(experts) > 1:
        yield list(groups.values())
    for position in reversed(positions[-_TRIED:]):
        yield [[position]]


def _probes(size: int, channels: int) -> Tensor:
    """Make three unlike images. They are smooth, as noise can drive a trained network far out of its range."""
    patches = torch.randn(3, channels, 5, 5, generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(patches, size=size, mode="bilinear")


def _matrices(output: object, rows: int | None = None) -> list[Tensor]:
    """Return what could be the logits in a network's output, which may be a tensor, a tuple or a dict."""
    if isinstance(output, Tensor):
        is_matrix = output.ndim >= 2 and all(side == 1 for side in output.shape[2:]) and rows in (None, len(output))
        return [output.flatten(1)] if is_matrix else []
    if isinstance(output, Mapping):
        return _matrices(output.get("logits"), rows) or _matrices(list(output.values()), rows)
    return [matrix for part in output for matrix in _matrices(part, rows)] if isinstance(output, list | tuple) else []


def _measure_head(
    network: nn.Module, image: Tensor, groups: Sequence[list[int]], widths: list[int], index: int, classes: int
) -> tuple[Tensor, Tensor] | None:
    """Measure the affine map from the products' inputs to output `index`: b = f(0), column i of W is f(e_i) - b."""
    width = sum(widths)
    parts = []
    try:
        for start in range(0, width + 1, _BASIS_ROWS):
            rows = torch.arange(start, min(start + _BASIS_ROWS, width + 1))
            basis = (rows[:, None] == torch.arange(1, width + 1)).float()  # row 0 is the zero vector
            blocks = zip(groups, basis.split(widths, 1), strict=True)
            with _Watcher({position: block for group, block in blocks for position in group}):
                parts.append(_matrices(network(image))[index].reshape(len(rows), classes))
    except Exception:  # what follows this product is more than a head
        return None
    answers = torch.cat(parts)
    return (answers[1:] - answers[0]).T.contiguous(), answers[0].clone()


def _agrees(logits: Tensor, output: Tensor) -> bool:
    forms = (logits, logits.log_softmax(1), logits.softmax(1))
    spread = float((output - output.mean(1, keepdim=True)).abs().max())
    return any(torch.allclose(form, output, rtol=1e-5, atol=1e-3 * spread) for form in forms)
