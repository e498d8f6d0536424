"""Reading a classifier's last layer from the weights that its backbone leaves over.

Every kind becomes one affine map z = W h + b, which the detectors can use:

    linear   z = s (W h + b)
    normed   z = s (W' h + b), where W' is W with rows of unit length
    cosine   z = W' h' + b, where the features h' are scaled to the length s
"""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.checkpoints.state import State, flatten, some, without_bookkeeping
from ltood.checkpoints.weightfiles import SUFFIXES, read_weights
from ltood.errors import InputError, require, unknown
from ltood.models.backbones import Arguments

KINDS = ("linear", "normed", "cosine")
_SCALE = re.compile(r"(^|\.)(s|scale|sigma|scale_factor|scale_cls)$")
_PER_CLASS_SCALES = re.compile(r"(^|\.)(learned_norm|scales)$")  # learnable weight scaling, in MiSLAS and in cRT's code
_PROJECTION = re.compile(r"proj|contrast")
OWN_NETWORK = "Build the network in a file of your own, and give --network FILE:NAME."


@dataclass(frozen=True)
class HeadChoice:
    """What the user says of the last layer: the file that holds it, its name, its kind and its scale."""

    file: str | None = None
    name: str | None = None
    kind: str | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        if self.kind is not None and self.kind not in KINDS:
            raise unknown("kind of head", self.kind, KINDS)
        is_positive = isinstance(self.scale, int | float) and 0 < self.scale < math.inf
        require(self.scale is None or is_positive, f"The head's scale must be a number above 0, not {self.scale!r}")

    @classmethod
    def parse(cls, value: "str | os.PathLike[str] | Arguments | None") -> "HeadChoice":
        """Read a dict of the fields, or one text, which is a kind, a file or a name.

        Example:
            >>> HeadChoice.parse("cosine").kind, HeadChoice.parse("heads/crt.pth").file, HeadChoice.parse("fc_cb").name
            ('cosine', 'heads/crt.pth', 'fc_cb')
        """
        if value is None:
            return cls()
        if isinstance(value, dict):
            known = ["file", "name", "kind", "scale"]
            for key in value.keys() - known:
                raise unknown("key of head", key, known)
            return cls(**value)
        text = os.fspath(value).strip()
        if text.lower() in KINDS:
            return cls(kind=text.lower())
        is_file = "/" in text or Path(text).is_file() or text.lower().endswith(SUFFIXES)
        return cls(file=text) if is_file else cls(name=text)

    def read_file(self) -> object:
        """Return what the head's own file holds, or None if it has none."""
        return read_weights(Path(self.file).expanduser()) if self.file else None

    def read_tensors(self) -> State:
        tensors = flatten(self.read_file())
        require(tensors, f"{self.file} holds no state dict")
        return tensors


@dataclass(frozen=True)
class LastLayer:
    """Logits are `weight` (K, d) times the features, plus `bias`."""

    weight: Tensor
    bias: Tensor
    feature_length: float | None = None  # as in Architecture


def read_last_layer(rest: State, beside: State, width: int, choice: HeadChoice) -> LastLayer:
    """Return the one layer on `width` features. Anything else that could change the logits is an error."""
    weights = without_bookkeeping(rest, beside)
    stale = weights if choice.file else {}  # the head's file takes the place of any last layer in the backbone's
    everything = choice.read_tensors() if choice.file else rest | beside
    if choice.file:
        weights = without_bookkeeping({}, everything)
    layers = [key for key, value in weights.items() if _takes(value, width) and not _PROJECTION.search(key)]
    if choice == HeadChoice(kind="linear") and len(layers) > 1:  # which is also what many networks call that layer
        choice = HeadChoice(name="linear")
    key = _named_layer(everything, width, choice.name) if choice.name else _only_layer(weights, layers, width)
    hidden = _hidden_layers(stale | weights | {key: everything[key]}, key, width)
    require(not hidden, f"its head may have several layers: {key} may read the output of {some(hidden)}. {OWN_NETWORK}")
    bias_key = f"{key.removesuffix('weight')}bias"
    others = {name: value for name, value in weights.items() if name not in (key, bias_key)}
    others = _without_branches(others, width, bool(choice.name)) | _without_branches(stale, width, True)
    return _as_affine(key, everything[key].float().flatten(1), everything.get(bias_key), others, width, choice)


def _as_affine(
    key: str, matrix: Tensor, bias: Tensor | None, others: State, width: int, choice: HeadChoice
) -> LastLayer:
    """Combine a layer with the scales among `others`, which must hold nothing else."""
    is_transposed = matrix.shape[1] != width  # LDAM's cosine layer keeps (d, K), as no nn.Linear does
    require(
        choice.kind or bias is not None or is_transposed,
        f"{key} has no bias, so its keys do not show whether that layer is linear, cosine or normed. Say which with "
        f"{_option(choice, 'kind: linear')} or {_option(choice, 'kind: cosine, scale: S')}; a `scale` that the file "
        f"stores can be left out. Or let ltood measure it: {OWN_NETWORK}",
    )
    kind = choice.kind or ("cosine" if bias is None else "linear")
    if matrix.shape == (width, width):  # only the name then tells LDAM's layer
        is_transposed = kind == "cosine" and bias is None and key == "linear.weight"
    weight = matrix.T if is_transposed else matrix
    bias = torch.zeros(len(weight)) if bias is None else bias.float().flatten()
    require(len(bias) == len(weight), f"the bias of {key} has the wrong shape: {len(bias)} values, not {len(weight)}")

    scale, factor, unexplained = choice.scale, torch.ones(len(weight)), []
    is_kind_known = choice.kind is not None or kind == "cosine"
    for name, value in others.items():
        if _PER_CLASS_SCALES.search(name) and value.numel() == len(weight):
            factor *= value.flatten()
        elif value.numel() == 1 and is_kind_known and scale is None and _SCALE.search(name):
            scale = float(value)
        elif not (value.numel() == 1 and is_kind_known and choice.scale):  # a stated scale stands for all such numbers
            unexplained.append(f"{name} = {float(value):g}" if value.numel() == 1 else name)
    step = OWN_NETWORK
    if all(" = " in name for name in unexplained):
        step = (
            f"They may scale the logits. Give the last layer's kind (cosine, normed or linear) with "
            f"{_option(choice, 'kind: KIND, scale: S')}, where S multiplies the logits (1 / T for a temperature T, "
            f"exp(L) for a logarithm L). Or let ltood measure both: {step}"
        )
    require(not unexplained, f"{len(unexplained)} weights are unexplained ({some(unexplained)}). {step}")
    require(scale is None or scale > 0, f"the scale of its last layer is {scale}")
    if kind != "cosine":
        factor *= scale or 1
    weight = weight if kind == "linear" else F.normalize(weight)
    return LastLayer(factor[:, None] * weight, factor * bias, float(scale or 1) if kind == "cosine" else None)


def _option(choice: HeadChoice, values: str) -> str:
    """Return the option to paste, with the user's file and name kept."""
    kept = [f"{key}: {value}, " for key, value in [("file", choice.file), ("name", choice.name)] if value]
    return f"--head '{{{''.join(kept)}{values}}}'"


def _takes(matrix: Tensor, width: int) -> bool:
    """Return whether a tensor can be the weight of a layer on `width` features."""
    return (
        matrix.ndim >= 2 and matrix.shape[2:].numel() == 1 and width in matrix.shape[:2] and 1 not in matrix.shape[:2]
    )


def _named_layer(weights: State, width: int, name: str) -> str:
    layers = {key.removesuffix(".weight"): key for key, value in weights.items() if _takes(value, width)}
    name = name.removesuffix(".weight")
    named = [name] if name in layers else [layer for layer in layers if layer.endswith(f".{name}")]
    listing = ", ".join(layers) or "none"
    require(len(named) == 1, f"--head {name} names no one layer on its {width} features; such layers are: {listing}")
    return layers[named[0]]


def _only_layer(weights: State, layers: list[str], width: int) -> str:
    require(weights, "it holds a backbone and no last layer. If that was saved apart, give its file with --head FILE.")
    require(layers, f"what is left over ({some(weights)}) is no layer on its {width} features. {OWN_NETWORK}")
    if len(layers) == 1:
        return layers[0]
    options = []
    for key in layers:
        outputs = len(weights[key]) if f"{key.removesuffix('weight')}bias" in weights else weights[key].numel() // width
        inputs = [value.shape[1] for value in weights.values() if value.ndim >= 2 and value.shape != weights[key].shape]
        if outputs not in inputs and not _hidden_layers(weights, key, width):
            options.append(f"--head {key.removesuffix('.weight')} ({outputs} outputs)")
    require(options, f"its head may have several layers, one after another ({some(layers)}). {OWN_NETWORK}")
    raise InputError(
        f"it has {len(layers)} layers on its features. Name the one that gives the logits: {' or '.join(options)}. "
        f"If it is another: {OWN_NETWORK}"
    )


def _hidden_layers(weights: State, key: str, width: int) -> list[str]:
    """Return the other layers whose output could be the input of the layer `key`."""
    classes = weights[key].numel() // width
    layers = {name: value for name, value in weights.items() if value.ndim >= 2 and name != key}
    if classes != width:  # a second head that is stored transposed has no such output
        layers = {name: value for name, value in layers.items() if value.shape != (width, classes)}
    # A branch that ends in a width of its own, as a contrastive projection does, leads away from the classifier.
    ends = {_branch(name): len(value) for name, value in layers.items()}
    return [
        name
        for name, value in layers.items()
        if len(value) == width and (_branch(name) == _branch(key) or ends[_branch(name)] in (width, classes))
    ]


def _branch(key: str) -> str:
    """Return the projection or the `nn.Sequential` that a weight is part of, or else the weight itself."""
    projection = re.match(rf".*?({_PROJECTION.pattern})\w*", key)
    return projection[0] if projection else re.sub(r"(?<![^.])\d+\.weight$", "", key)


def _without_branches(others: State, width: int, is_chosen: bool) -> State:
    """Leave out what only training uses: a projection, and once the user has chosen a head, all other heads."""
    if any(_PROJECTION.search(key) and value.ndim == 2 for key, value in others.items()):
        others = {key: value for key, value in others.items() if not _PROJECTION.search(key)}
    if is_chosen:
        heads = tuple(key.removesuffix("weight") for key, value in others.items() if _takes(value, width))
        others = {key: value for key, value in others.items() if not key.startswith(heads)}
    return others
