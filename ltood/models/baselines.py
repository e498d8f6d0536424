"""The checkpoint layouts of the published baselines. No file records its normalisation; this table does."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from ltood.errors import InputError, require
from ltood.models.classifier import Architecture, Classifier
from ltood.models.state import State, load_exactly
from ltood.preprocessing import Preprocessing

_CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
_RAW = Preprocessing(32, mean=(0, 0, 0), std=(1, 1, 1), squash=True)
_CIFAR = Preprocessing(32, mean=_CIFAR_MEAN, std=(0.2023, 0.1994, 0.2010), squash=True)
_OE = Preprocessing(32, mean=(125.3 / 255, 123.0 / 255, 113.9 / 255), std=(63.0 / 255, 62.1 / 255, 66.7 / 255))
_OPENOOD = {
    10: Preprocessing(32, mean=_CIFAR_MEAN, std=(0.2470, 0.2435, 0.2616)),
    100: Preprocessing(32, mean=(0.5071, 0.4867, 0.4408), std=(0.2675, 0.2565, 0.2761)),
}
_IMAGENET = Preprocessing(224, 256)
_EAT_ABSTENTIONS = {13: 3, 130: 30, 1030: 30}  # by the heads' width
_RESNETS = {(8, False): 18, (16, False): 34, (16, True): 50, (33, True): 101, (50, True): 152}


@dataclass(frozen=True)
class Layout:
    marker: str  # a key that only this project's files have
    heads: tuple[str, ...]  # the classifier is the first of these that is there
    small: Preprocessing | None  # of its 32-pixel models
    unused: str = "$^"  # keys that inference does not need
    own_detector: str | None = None


_PROJECTION = r"projection\.[02]\.(weight|bias)"
LAYOUTS = {
    "eat": Layout("linear_classfier0.weight", ("linear_classfier0",), _RAW, rf"{_PROJECTION}|fc\.\w+", "native"),
    "cocl": Layout("weight", ("linear", "fc"), Preprocessing(32, squash=True), "weight", "native"),
    "patt": Layout("finalScore", ("linear", "fc"), _CIFAR, r"finalScore|head\.[013]\.\w+", "energy"),
    "pascl": Layout("projection.0.weight", ("linear", "fc"), _RAW, rf"{_PROJECTION}|aux_linear\.\w+", "msp"),
    "pascl_aux": Layout("aux_linear.weight", ("aux_linear",), _RAW, rf"{_PROJECTION}|linear\.\w+", "msp"),
    "adaptod": Layout("encoder.fc.weight", ("fc",), _CIFAR),
    "oe": Layout("block1.layer.0.convShortcut.weight", ("fc",), _OE, own_detector="msp"),
    "openood": Layout("", ("fc",), None),
}


def candidates(state: State) -> list[str]:
    """The formats whose files have these keys. torchvision and timm stand for any plain state dict."""
    marked = [name for name, layout in LAYOUTS.items() if layout.marker in state]
    if marked:
        return ["eat"] if "eat" in marked else marked  # EAT's ImageNet model keeps PASCL's projection
    if "layer2.0.shortcut.0.weight" in state:
        return ["openood"] if "fc.weight" in state else ["pascl", "patt"]
    if "layer2.0.downsample.0.weight" in state and "conv1.weight" in state:
        return ["openood", "torchvision", "timm"] if state["conv1.weight"].shape[-1] == 7 else ["adaptod", "timm"]
    return []


def _backbone(state: State) -> tuple[str, str, dict[str, Any]]:
    require("conv1.weight" in state, "weights are missing (conv1.weight)")
    if "block1.layer.0.conv1.weight" in state:
        blocks = sum(bool(re.fullmatch(r"block1\.layer\.\d+\.conv1\.weight", key)) for key in state)
        return "wrn", "default", {"depth": 6 * blocks + 4, "widen": len(state["block1.layer.0.conv1.weight"]) // 16}
    blocks = len({key.rsplit(".", 2)[0] for key in state if re.fullmatch(r"layer\d\.\d+\.(conv|bn)\d\.\w+", key)})
    depth = _RESNETS.get((blocks, "layer1.0.conv3.weight" in state))
    require(depth, f"its {blocks} blocks are no ResNet-18, 34, 50, 101 or 152; weights may be missing")
    return f"resnet{depth}", "cifar" if state["conv1.weight"].shape[-1] == 3 else "default", {}


def read_baseline(state: State, name: str, overrides: dict[str, Any]) -> Classifier:
    layout = LAYOUTS[name]
    prefix = "encoder." if name == "adaptod" else ""
    state = {key.removeprefix(prefix).replace(".shortcut.", ".downsample."): v for key, v in state.items()}
    state = {key: value for key, value in state.items() if not re.fullmatch(layout.unused, key)}
    first = next((head for head in layout.heads if f"{head}.weight" in state), layout.heads[0])
    heads = [f"linear_classfier{i}" for i in range(3)] if name == "eat" else [first]
    try:
        linear = {part: torch.cat([state.pop(f"{h}.{part}") for h in heads]) for part in ("weight", "bias")}
    except KeyError as error:
        raise InputError(f"weights are missing ({error.args[0]})") from error
    backbone, stem, backbone_args = _backbone(state)
    columns = len(linear["bias"]) // len(heads)
    architecture = Architecture(backbone, columns, stem, backbone_args)
    if name == "cocl":
        architecture = replace(architecture, num_classes=columns - 1, head="outlier_class")
    elif name == "eat":
        require(columns in _EAT_ABSTENTIONS, f"it does not record how many of its {columns} columns abstain")
        abstain = _EAT_ABSTENTIONS[columns]
        architecture = replace(
            architecture, num_classes=columns - abstain, head="abstaining", head_args={"abstain": abstain}
        )
    preprocessing = _IMAGENET if state["conv1.weight"].shape[-1] == 7 else layout.small or _OPENOOD.get(columns)
    require(
        preprocessing or {"mean", "std"} <= overrides.keys(),
        f"OpenOOD's normalisation for {columns} classes is unknown; give mean and std with --preprocessing",
    )
    uncropped: dict[str, Any] = {"resize": None} if "size" in overrides else {}
    classifier = Classifier.build(architecture, replace(preprocessing or Preprocessing(32), **uncropped | overrides))
    load_exactly(classifier.backbone, state)
    load_exactly(classifier.head.linear, linear)
    classifier.provenance = replace(classifier.provenance, own_detector=layout.own_detector)
    return classifier
