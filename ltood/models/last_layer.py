"""Reading a classifier's last layer from the weights that its backbone leaves over.

Every kind becomes one affine map z = W h + b, which the detectors can use:

    linear   z = s (W h + b)
    normed   z = s (W' h + b), where W' is W with rows of unit length
    cosine   z = W' h' + b, where the features h' are scaled to the length s
"""

import math
import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.errors import InputError, require, unknown
from ltood.models.state import State, flatten, some, without_bookkeeping
from ltood.models.weightfiles import SUFFIXES, read_weights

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
    def parse(cls, value: "str | os.PathLike[str] | dict[str, Any] | None") -> "HeadChoice":
        """From a dict of the fields, or from one text, which is a kind, a file or a name.

        Example:
            >>> HeadChoice.parse("cosine").kind, HeadChoice.parse("heads/crt.pth").file, HeadChoice.parse("fc_cb").name
            ('cosine', 'heads/crt.pth', 'fc_cb')
        """
        if value is None:
            return cls()
        if isinstance(value, dict):
            known = [field.name for field in fields(cls)]
            for key in value.keys() - known:
                raise unknown("key of head", key, known)
            return cls(**value)
        text = os.fspath(value).strip()
        if text.lower() in KINDS:
            return cls(kind=text.lower())
        is_file = "/" in text or Path(text).is_file() or text.lower().endswith(SUFFIXES)
        return cls(file=text) if is_file else cls(name=text)


@dataclass(frozen=True)
class LastLayer:
    """Logits are `weight` (K, d) times the features, plus `bias`."""

    weight: Tensor
    bias: Tensor
    feature_length: float | None = None  # as in Architecture


def read_last_layer(rest: State, beside: State, width: int, choice: HeadChoice) -> LastLayer:
    """The one layer on `width` features. Anything else that could change the logits is an error."""
    if choice.file:  # it takes the place of any last layer that the backbone's file has
        rest = _without_other_heads(without_bookkeeping(rest, beside), width, any_head=True)
        beside = flatten(read_weights(Path(choice.file).expanduser()))
        require(beside, f"{choice.file} holds no state dict")
    everything = rest | beside
    weights = without_bookkeeping(rest, beside)
    key = _weight_key(weights, everything, width, choice.name)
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
            "Say which with --head linear or --head cosine.",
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
    if choice.scale:  # which stands for whatever single numbers the file has
        others = {name: value for name, value in others.items() if name not in scalars}
    kind = kind or ("cosine" if is_transposed and bias is None else "linear")

    bias = torch.zeros(classes) if bias is None else bias.float().flatten()
    require(len(bias) == classes, f"1 weights have the wrong shape ({bias_key} has {len(bias)} values, not {classes})")
    if kind != "linear":
        weight = F.normalize(weight)
    factor = torch.full((classes,), 1.0 if kind == "cosine" else float(scale or 1))
    for name in [name for name in others if _PER_CLASS_SCALES.search(name) and others[name].numel() == classes]:
        factor *= others.pop(name).flatten()
    if others:
        only_numbers = all(value.numel() == 1 for value in others.values())
        step = f"If they scale the logits, say how with --head '{{kind: {kind}, scale: S}}'."
        raise InputError(
            f"{len(others)} weights are unexplained ({some(others)}). {step if only_numbers else OWN_NETWORK}"
        )
    require(scale is None or scale > 0, f"the scale of its last layer is {scale}")
    return LastLayer(factor[:, None] * weight, factor * bias, float(scale or 1) if kind == "cosine" else None)


def _takes(matrix: Tensor, width: int) -> bool:
    """Whether a tensor can be the weight of a layer on `width` features."""
    return (
        matrix.ndim >= 2 and matrix.shape[2:].numel() == 1 and width in matrix.shape[:2] and min(matrix.shape[:2]) > 1
    )


def _weight_key(weights: State, everything: State, width: int, name: str | None) -> str:
    candidates = [key for key, value in weights.items() if _takes(value, width) and not _PROJECTION.search(key)]
    listing = ", ".join(key.removesuffix(".weight") for key in candidates) or "none"
    if name is not None:
        named = [key for key in everything if re.search(rf"(^|\.){re.escape(name)}(\.weight)?$", key)]
        named = [key for key in named if key.removesuffix(".weight") == name] or named
        require(
            len(named) == 1 and _takes(everything[named[0]], width),
            f"--head {name} names no one layer on its {width} features; such layers are: {listing}",
        )
        return named[0]
    if not candidates:
        left = f"what is left over ({some(weights)}) is no layer on its {width} features. {OWN_NETWORK}"
        nothing = "it holds a backbone and no last layer. If that was saved apart, give its file with --head FILE."
        raise InputError(left if weights else nothing)
    parents = {key.rsplit(".", 2)[0] for key in candidates if re.search(r"\.\d+\.weight$", key)}
    is_chain = len(parents) == 1 and len(candidates) > 1
    require(not is_chain, f"its head has several layers ({listing}). {OWN_NETWORK}")
    require(
        len(candidates) == 1,
        f"it has {len(candidates)} layers on its features ({listing}). Name the one that gives the logits, "
        f"as with --head {candidates[-1].removesuffix('.weight')}",
    )
    return candidates[0]


def _without_other_heads(others: State, width: int, any_head: bool) -> State:
    """Without the branches that only training uses: a projection, and once the user has chosen, all other heads."""
    projections = [value for key, value in others.items() if _PROJECTION.search(key) and value.ndim == 2]
    # A projection back to the features' own width may be what the classifier reads.
    if projections and (any_head or len(projections[-1]) != width):
        others = {key: value for key, value in others.items() if not _PROJECTION.search(key)}
    if any_head:
        heads = tuple(key.removesuffix("weight") for key, value in others.items() if _takes(value, width))
        others = {key: value for key, value in others.items() if not key.startswith(heads)}
    return others
