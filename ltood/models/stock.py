"""Plain timm and torchvision models: state dicts, and timm's pretrained weights by name."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from ltood.errors import InputError, require
from ltood.models import backbones
from ltood.models.backbones import TORCHVISION
from ltood.models.classifier import Architecture, Classifier
from ltood.models.state import State, load_exactly, shapes
from ltood.preprocessing import Preprocessing

_SIZES = ("tiny", "small", "base", "large")
_RESNETS = [f"resnet{depth}" for depth in (18, 34, 50, 101, 152)]
# By a key of the family, the models that are recognised without --backbone.
_FAMILIES = {
    "timm": {
        "layer1.0.conv1.weight": _RESNETS,
        "stem.conv_kxk.conv.weight": [f"repvgg_{size}" for size in ("a0", "a1", "a2", "b0", "b1", "b2", "b3")],
        "stages.0.blocks.0.conv_dw.weight": [f"convnext_{size}" for size in ("atto", "femto", "pico", *_SIZES)],
        "patch_embed.proj.weight": [f"vit_{size}_patch16_224" for size in _SIZES],
    },
    "torchvision": {
        "layer1.0.conv1.weight": [f"{TORCHVISION}{name}.IMAGENET1K_V1" for name in _RESNETS],
        "features.1.0.layer_scale": [f"{TORCHVISION}convnext_{size}" for size in _SIZES],
        "conv_proj.weight": [f"{TORCHVISION}vit_{size}" for size in ("b_16", "b_32", "l_16", "l_32", "h_14")],
    },
}


def libraries_with(state: State) -> list[str]:
    return [library for library, families in _FAMILIES.items() if families.keys() & state.keys()]


def _create(name: str, size: int, **options: Any) -> Any:
    if name.startswith(TORCHVISION):
        return backbones.create_torchvision(name, size, **options)
    return backbones.create_timm(name, size, False, **options)


def _classifier_key(model: Any) -> str:
    layer = model.get_classifier() if hasattr(model, "get_classifier") else None
    return next((n for n, m in model.named_modules() if m is layer), None) or backbones.last_linear(model)


def _recognise(state: State, library: str) -> str:
    for name in (name for key, names in _FAMILIES[library].items() if key in state for name in names):
        with torch.device("meta"):
            model = _create(name, backbones.stock_preprocessing(name).size)
        free = (_classifier_key(model), "conv1.")  # the class count and a CIFAR stem may differ
        own, given = (
            {k: v for k, v in shapes(s).items() if not k.startswith(free)} for s in (model.state_dict(), state)
        )
        if own == given:
            tags = timm.list_pretrained(f"{name}.*") if "vit_" in name else []
            require(
                len({backbones.stock_preprocessing(tag).mean for tag in tags}) < 2,
                f"it is a {name}, whose weights differ in normalisation; give --backbone, such as {tags[:1]}",
            )
            return name
    raise InputError(
        f"its keys match no common {library} model, or some are missing or extra. Name the model with --backbone."
    )


def hub_config(file: Path) -> dict[str, Any] | None:
    """The config.json that timm writes beside a model's weights."""
    try:
        config = json.loads((file.parent / "config.json").read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return None
    is_its_own = file.name in ("model.safetensors", "pytorch_model.bin") and isinstance(config, dict)
    return config if is_its_own and {"architecture", "pretrained_cfg"} <= config.keys() else None


def read_stock(
    state: State, library: str, backbone: str | None, overrides: dict[str, Any], config: dict[str, Any] | None
) -> Classifier:
    if config and not backbone:
        name, preprocessing = config["architecture"], backbones.from_timm_config(config["pretrained_cfg"])
    else:
        name = backbone or _recognise(state, library)
        name = TORCHVISION + name.removeprefix(TORCHVISION) if library == "torchvision" else name
        preprocessing = backbones.stock_preprocessing(name, overrides.get("size"))
    with torch.device("meta"):
        model = _create(name, overrides.get("size", preprocessing.size))
    head, stem = _classifier_key(model), "default"
    require(f"{head}.weight" in state, f"weights are missing ({head}.weight)")
    if isinstance(model, timm.models.ResNet) and state.get("conv1.weight", torch.empty(0)).shape[-1] == 3:
        require({"mean", "std"} <= overrides.keys(), "it has a CIFAR stem; give mean and std with --preprocessing")
        stem, preprocessing = "cifar", Preprocessing(32)
    preprocessing = replace(preprocessing, **overrides)
    model = _create(name, preprocessing.size, num_classes=len(state[f"{head}.weight"]))
    if stem == "cifar":
        backbones.set_stem(model, name, stem)
    load_exactly(model, state)
    return _adopt(model, name, stem, preprocessing)


def read_pretrained(name: str, overrides: dict[str, Any]) -> Classifier:
    preprocessing = replace(backbones.stock_preprocessing(name, overrides.get("size")), **overrides)
    model = backbones.create_timm(name, overrides.get("size"), True)
    classifier = _adopt(model, name, "default", preprocessing)
    if classifier.num_classes == 1000 and "in1k" in (model.pretrained_cfg.get("tag") or ""):
        classifier.provenance = replace(classifier.provenance, classes=list(timm.data.ImageNetInfo().label_names()))
    return classifier


@torch.no_grad()
def _adopt(model: Any, name: str, stem: str, preprocessing: Preprocessing) -> Classifier:
    """Split a whole model into backbone and head, and make sure that the parts give its logits."""
    unsplittable = f"{name} does not end in one linear layer on its features, which the detectors need"
    key = _classifier_key(model)
    head = model.get_submodule(key)
    require(isinstance(head, nn.Linear | nn.Conv2d), unsplittable)
    classifier = Classifier.build(Architecture(name, len(head.weight), stem), preprocessing).eval()
    load_exactly(classifier.backbone, {k: v for k, v in model.state_dict().items() if not k.startswith(f"{key}.")})
    bias = torch.zeros(len(head.weight)) if head.bias is None else head.bias
    load_exactly(classifier.head.linear, {"weight": head.weight.flatten(1), "bias": bias})
    probe = torch.rand(1, 3, preprocessing.size, preprocessing.size, generator=torch.Generator().manual_seed(0))
    theirs = model.eval()((probe - classifier.mean) / classifier.std)
    require(torch.allclose(classifier(probe).logits, theirs, atol=1e-3 * float(theirs.abs().max())), unsplittable)
    return classifier
