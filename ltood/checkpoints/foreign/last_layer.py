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
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.checkpoints.state import State, flatten, some, without_bookkeeping
from ltood.checkpoints.weightfiles import SUFFIXES, read_weights
from ltood.errors import InputError, require, unknown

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
    kind_may_be_name: bool = False  # the one word "linear" is a kind, and also what many networks call their last layer

    def __post_init__(self) -> None:
        if self.kind is not None and self.kind not in KINDS:
            raise unknown("kind of head", self.kind, KINDS)
        is_positive = isinstance(self.scale, int | float) and 0 < self.scale < math.inf
        require(self.scale is None or is_positive, f"The head's scale must be a number above 0, not {self.scale!r}")

    @classmethod
    def parse(cls, value: "str | os.PathLike[str] | dict[str, Any] | None") -> "HeadChoice":
        """From a dict of the fields, or from one text, which is a kind, a file or a name.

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
            return cls(kind=text.lower(), kind_may_be_name=True)
        is_file = "/" in text or Path(text).is_file() or text.lower().endswith(SUFFIXES)
        return cls(file=text) if is_file else cls(name=text)

    def read_file(self) -> Any:
        """What the head's own file holds, or None if it has none."""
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
    assumption: str | None = None  # as in Classifier


def read_last_layer(rest: State, beside: State, width: int, choice: HeadChoice) -> LastLayer:
    """The one layer on `width` features. Anything else that could change the logits is an error."""
    replaced: State = {}
    if choice.file:  # it takes the place of any last layer that the backbone's file has
        replaced = without_bookkeeping(rest, beside)
        rest = _without_other_heads(replaced, width, any_head=True)
        beside = choice.read_tensors()
    everything = rest | beside
    weights = without_bookkeeping(rest, beside)
    candidates = _candidates(weights, width)
    if choice.kind_may_be_name and len(candidates) > 1 and any(choice.kind in key.split(".") for key in candidates):
        choice = HeadChoice(name=choice.kind)
    key = _only_layer(weights, width) if choice.name is None else _named_layer(weights, everything, width, choice.name)
    hidden = _hidden_layers(replaced | weights | {key: everything[key]}, key, width)
    require(not hidden, f"its head may have several layers: {key} may read the output of {some(hidden)}. {OWN_NETWORK}")
    matrix = everything[key].float().flatten(1)
    bias_key = f"{key.removesuffix('weight')}bias"
    bias = everything.get(bias_key)
    others = {name: value for name, value in weights.items() if name not in (key, bias_key)}
    others = _without_other_heads(others, width, any_head=choice.name is not None)

    is_transposed = matrix.shape[1] != width  # LDAM's NormedLinear keeps (d, K), as no nn.Linear does
    if matrix.shape == (width, width) and bias is None and choice.kind != "linear":
        # Rows and columns cannot be told apart, but for NormedLinear's name and its lack of a scale.
        require(
            choice.kind is not None,
            f"{key} is square and has no bias, so it may be a linear layer or LDAM's cosine layer. "
            f"Say which with {_option(choice, 'kind: linear')} or {_option(choice, 'kind: cosine')}.",
        )
        is_transposed = choice.kind == "cosine" and key == "linear.weight"
    weight = matrix.T if is_transposed else matrix
    classes = len(weight)

    kind, scale = choice.kind, choice.scale
    scalars = {name: value for name, value in others.items() if value.numel() == 1}
    stored = [name for name in scalars if _SCALE.search(name)]
    if len(stored) == 1 and (bias is None or kind):
        kind = kind or "cosine"
        scale = scale or float(others.pop(stored[0]))
    if is_transposed and bias is None:
        kind = kind or "cosine"
    if choice.scale and kind:  # which stand for whatever single numbers the file has
        others = {name: value for name, value in others.items() if name not in scalars}
    kind = kind or "linear"
    assumption = None
    if bias is None and choice.kind is None:
        other = _option(choice, "kind: normed" if kind == "cosine" else "kind: cosine, scale: S")
        assumption = f"assumed from its keys; if it is {'normed' if kind == 'cosine' else 'cosine'}, give {other}"

    bias = torch.zeros(classes) if bias is None else bias.float().flatten()
    require(len(bias) == classes, f"1 weights have the wrong shape ({bias_key} has {len(bias)} values, not {classes})")
    if kind != "linear":
        weight = F.normalize(weight)
    factor = torch.full((classes,), 1.0 if kind == "cosine" else float(scale or 1))
    for name in [name for name in others if _PER_CLASS_SCALES.search(name) and others[name].numel() == classes]:
        factor *= others.pop(name).flatten()
    if others:
        step = OWN_NETWORK
        if all(value.numel() == 1 for value in others.values()):
            step = (
                "They may scale the logits, and the file does not tell whether its last layer is cosine, normed or "
                f"linear. Give that kind with {_option(choice, 'kind: KIND, scale: S')}, where S multiplies the logits "
                f"(1 / T for a temperature T, exp(L) for a logarithm L). Or let ltood measure both: {OWN_NETWORK}"
            )
        shown = [f"{name} = {float(others[name]):g}" if name in scalars else name for name in others]
        raise InputError(f"{len(others)} weights are unexplained ({some(shown)}). {step}")
    require(scale is None or scale > 0, f"the scale of its last layer is {scale}")
    feature_length = float(scale or 1) if kind == "cosine" else None
    return LastLayer(factor[:, None] * weight, factor * bias, feature_length, assumption)


def _option(choice: HeadChoice, values: str) -> str:
    """The option to paste, with the user's file and name kept."""
    kept = [f"{key}: {value}, " for key, value in [("file", choice.file), ("name", choice.name)] if value]
    return f"--head '{{{''.join(kept)}{values}}}'"


def _takes(matrix: Tensor, width: int) -> bool:
    """Whether a tensor can be the weight of a layer on `width` features."""
    return (
        matrix.ndim >= 2 and matrix.shape[2:].numel() == 1 and width in matrix.shape[:2] and min(matrix.shape[:2]) > 1
    )


def _candidates(weights: State, width: int) -> list[str]:
    return [key for key, value in weights.items() if _takes(value, width) and not _PROJECTION.search(key)]


def _listing(keys: list[str]) -> str:
    return ", ".join(key.removesuffix(".weight") for key in keys) or "none"


def _named_layer(weights: State, everything: State, width: int, name: str) -> str:
    named = [key for key in everything if re.search(rf"(^|\.){re.escape(name)}(\.weight)?$", key)]
    named = [key for key in named if key.removesuffix(".weight") == name] or named
    require(
        len(named) == 1 and _takes(everything[named[0]], width),
        f"--head {name} names no one layer on its {width} features; such layers are: "
        f"{_listing(_candidates(weights, width))}",
    )
    return named[0]


def _only_layer(weights: State, width: int) -> str:
    candidates = _candidates(weights, width)
    if not candidates:
        left = f"what is left over ({some(weights)}) is no layer on its {width} features. {OWN_NETWORK}"
        nothing = "it holds a backbone and no last layer. If that was saved apart, give its file with --head FILE."
        raise InputError(left if weights else nothing)
    if len(candidates) == 1:
        return candidates[0]
    options = []
    for key in candidates:
        has_bias = f"{key.removesuffix('weight')}bias" in weights
        outputs = len(weights[key]) if has_bias else weights[key].numel() // width
        inputs = [value.shape[1] for value in weights.values() if value.ndim >= 2 and value.shape != weights[key].shape]
        if outputs not in inputs and not _hidden_layers(weights, key, width):
            options.append(f"--head {key.removesuffix('.weight')} ({outputs} outputs)")
    require(options, f"its head may have several layers, one after another ({_listing(candidates)}). {OWN_NETWORK}")
    raise InputError(
        f"it has {len(candidates)} layers on its features ({_listing(candidates)}). Name the one that gives the "
        f"logits: {' or '.join(options)}. If it is another: {OWN_NETWORK}"
    )


def _hidden_layers(weights: State, key: str, width: int) -> list[str]:
    """The other layers whose output could be the input of the layer `key`, in place of the backbone's features."""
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
    """The projection or the `nn.Sequential` that a weight is part of, or else the weight itself."""
    projection = re.match(rf".*?({_PROJECTION.pattern})\w*", key)
    return projection[0] if projection else re.sub(r"(?<![^.])\d+\.weight$", "", key)


def _without_other_heads(others: State, width: int, any_head: bool) -> State:
    """Without the branches that only training uses: a projection, and once the user has chosen, all other heads."""
    if any(_PROJECTION.search(key) and value.ndim == 2 for key, value in others.items()):
        others = {key: value for key, value in others.items() if not _PROJECTION.search(key)}
    if any_head:
        heads = tuple(key.removesuffix("weight") for key, value in others.items() if _takes(value, width))
        others = {key: value for key, value in others.items() if not key.startswith(heads)}
    return others
