"""The checkpoints of research projects. No file records its normalisation; where a project has one, this table does."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ltood.checkpoints.foreign.families import M2M_MARKER, Recognised
from ltood.checkpoints.foreign.last_layer import read_last_layer
from ltood.checkpoints.foreign.reading import COMMON, Basis, LoadOptions, Reading, assemble, load_backbone
from ltood.checkpoints.state import Located, State
from ltood.data.preprocessing import Preprocessing
from ltood.errors import InputError, require
from ltood.models import backbones
from ltood.models.classifier import Architecture

PLAIN = "cifar"  # a small network of no particular project


def _small(normalisation: str, squash: bool = False) -> Preprocessing:
    return Preprocessing(32, None, *COMMON[normalisation], squash=squash)


_RAW = _small("none", squash=True)
_CIFAR = _small("CIFAR-10, std 0.20", squash=True)
_OE = Preprocessing(32, mean=(125.3 / 255, 123.0 / 255, 113.9 / 255), std=(63.0 / 255, 62.1 / 255, 66.7 / 255))
_IMAGENET = Preprocessing(224, 256)
_EAT_ABSTENTIONS = {13: 3, 130: 30, 1030: 30}  # by the heads' width
_INATURALIST_CLASSES = 8142


@dataclass(frozen=True)
class Layout:
    """How one project saves its models.

    Attributes:
        small: The preprocessing of its 32-pixel models, which may depend on the number of classes.
        marker: A key that only this project's ResNets have.
        folder: The entry of the file under which this project keeps its backbone.
        unused: A pattern of the keys that inference does not need. The one layer that remains is the classifier.
        own_detector: The score that its authors use.
    """

    small: Preprocessing | Mapping[int, Preprocessing] | None
    marker: str | None = None
    folder: str | None = None
    unused: str = "$^"
    own_detector: str | None = None


_PROJECTION = r"projection\.[02]\.(weight|bias)"
LAYOUTS = {
    "eat": Layout(_RAW, "linear_classfier0.weight", unused=rf"{_PROJECTION}|fc\.\w+", own_detector="native"),
    "cocl": Layout(_small("ImageNet", squash=True), "weight", unused="weight", own_detector="native"),
    "patt": Layout(_CIFAR, "finalScore", unused=r"finalScore|head\.[013]\.\w+", own_detector="energy"),
    "pascl": Layout(_RAW, "projection.0.weight", unused=rf"{_PROJECTION}|aux_linear\.\w+", own_detector="msp"),
    "pascl_aux": Layout(_RAW, "aux_linear.weight", unused=rf"{_PROJECTION}|linear\.\w+", own_detector="msp"),
    "adaptod": Layout(_CIFAR, own_detector="class_energy"),
    "oe": Layout(_OE, own_detector="msp"),
    "openood": Layout({10: _small("CIFAR-10, std 0.25"), 100: _small("CIFAR-100")}),
    "glmc": Layout({10: _small("CIFAR-10, std 0.25"), 100: _CIFAR}, unused=r"fc\.\w+|(contrast|projection)_head\..+"),
    "mislas": Layout(_CIFAR, folder="state_dict_model"),
    "balms": Layout(_CIFAR, folder="feat_model"),
    "m2m": Layout({10: _CIFAR, 100: _small("CIFAR-100")}),
    "ldam": Layout(_CIFAR),  # too many projects share its keys for them to tell the normalisation
    PLAIN: Layout(None),
}


def marked(located: Located, network: Recognised) -> list[str]:
    """Return the formats that a file is known to be one of, from a key or an entry that only they have."""
    if "fc_cb.weight" in located.inside:
        return ["glmc"]
    found = [name for name, layout in LAYOUTS.items() if layout.folder in located.root.split(".")]
    if found:
        return found
    if network.name == "wrn" and "fc.bias" in located.inside:
        return ["oe"]
    if not network.is_standard_resnet:
        return []
    found = [name for name, layout in LAYOUTS.items() if layout.marker in located.inside]
    return ["eat"] if "eat" in found else found  # EAT's ImageNet model keeps PASCL's projection


def candidates(located: Located, network: Recognised) -> list[str]:
    """Return the formats that a file's keys fit. torchvision and timm stand for any plain state dict."""
    if found := marked(located, network):
        return found
    if located.root == "net." and M2M_MARKER in located.inside:
        return ["m2m"]
    if network.is_standard_resnet and "fc.bias" in located.inside and network.is_small:
        if located.root.split(".")[-2:] == ["encoder", ""] and not located.beside:
            return ["adaptod"]
        if "layer2.0.shortcut.0.weight" in located.inside:
            return ["openood"]
    return [PLAIN] if network.is_small else ["openood", "torchvision", "timm"]


def read_baseline(located: Located, network: Recognised, name: str, asked: LoadOptions) -> Reading:
    """Read a recognised network, with the head and the preprocessing of the format `name`."""
    layout = LAYOUTS[name]
    stem = asked.stem or network.stem
    size = asked.overrides.get("size", 32 if network.is_small else _IMAGENET.size)
    options = network.options | asked.network_args
    backbone = backbones.create_backbone(network.name, stem, options, size, pretrained=False)
    rest = load_backbone(backbone, network.name, network.state)
    rest = {key: value for key, value in rest.items() if not re.fullmatch(layout.unused, key)}
    width = backbones.feature_width(backbone, size)
    layer = read_last_layer(_with_heads_joined(rest) if name == "eat" else rest, located.beside, width, asked.head)
    architecture = _with_head(name, Architecture(network.name, len(layer.weight), stem, options))

    stock = _preprocessing(name, network, architecture.num_classes)
    classifier = assemble(backbone, architecture, layer, (stock or Preprocessing(32)).changed(asked.overrides))
    classifier.provenance = replace(classifier.provenance, own_detector=layout.own_detector)
    is_certain = asked.format is not None or layout.marker is not None
    basis = Basis.NONE if stock is None else Basis.FORMAT if is_certain else Basis.GUESS
    method = network.name if name == PLAIN else name
    needs_shortcut = network.needs_shortcut and "shortcut" not in options
    return Reading(classifier, method, basis, size_is_assumed=name == PLAIN, needs_shortcut=needs_shortcut)


def _with_heads_joined(rest: State) -> State:
    """Make one layer of EAT's three heads."""
    parts = [f"linear_classfier{index}" for index in range(3)]
    try:
        joined = {key: torch.cat([rest[f"{part}.{key}"] for part in parts]) for key in ("weight", "bias")}
    except KeyError as error:
        raise InputError(f"weights are missing ({error.args[0]})") from error
    return {key: value for key, value in rest.items() if key.partition(".")[0] not in parts} | joined


def _with_head(name: str, architecture: Architecture) -> Architecture:
    """Give the architecture COCL's or EAT's head, which have more outputs than there are classes."""
    outputs = architecture.num_classes
    if name == "cocl":
        return replace(architecture, num_classes=outputs - 1, head="outlier_class", head_args={"calibrated": True})
    if name == "eat":
        columns = outputs // 3
        require(columns in _EAT_ABSTENTIONS, f"it does not record how many of its {columns} columns abstain")
        abstain = _EAT_ABSTENTIONS[columns]
        head_args = {"abstain": abstain, "voting": True}
        return replace(architecture, num_classes=columns - abstain, head="abstaining", head_args=head_args)
    return architecture


def _preprocessing(name: str, network: Recognised, classes: int) -> Preprocessing | None:
    if not network.is_small:
        is_inaturalist = classes == _INATURALIST_CLASSES and name in ("glmc", "mislas", "balms")
        return Preprocessing(224, 256, *COMMON["iNaturalist"]) if is_inaturalist else _IMAGENET
    small = LAYOUTS[name].small
    return small.get(classes) if isinstance(small, Mapping) else small
