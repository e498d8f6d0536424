"""Backbones by name: any of timm's, `torchvision/NAME`, and the two in `networks.py`."""

import re
from contextlib import suppress
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from ltood.errors import InputError, require, unknown
from ltood.models.networks import NETWORKS
from ltood.preprocessing import Preprocessing

TORCHVISION = "torchvision/"


def _require_known(name: str) -> None:
    if ":" in name or not timm.is_model(name):
        raise unknown("backbone", name, [*NETWORKS, *timm.list_models()], show_all=False)


def create_timm(name: str, size: int | None, pretrained: bool, **options: Any) -> Any:
    _require_known(name)
    try:
        if size:
            with suppress(TypeError):  # only models with position embeddings take a size
                return timm.create_model(name, pretrained, img_size=size, **options)
        return timm.create_model(name, pretrained, **options)
    except Exception as error:  # timm and the hub's client raise many kinds
        action = "download or build" if pretrained else "build"
        raise InputError(f"Cannot {action} the timm model '{name}': {error}") from error


def _torchvision_name(name: str) -> tuple[str, str]:
    model, _, weights = name.removeprefix(TORCHVISION).partition(".")
    if model not in (known := torchvision.models.list_models(torchvision.models)):
        raise unknown("torchvision model", model, known, show_all=False)
    return model, weights or "DEFAULT"


def create_torchvision(name: str, size: int, **options: Any) -> Any:
    kind = _torchvision_name(name)[0]
    model = torchvision.models.get_model(kind, **options, **({"image_size": size} if "vit_" in kind else {}))
    # timm's way of listing the stages, for midlevel_module.
    stages = r"layer\d|encoder\.layers\.\w+" + (r"|features\.[1357]" if "convnext" in kind else "")
    model.feature_info = [{"module": key} for key, _ in model.named_modules() if re.fullmatch(stages, key)]
    return model


def last_linear(model: nn.Module) -> str:
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    require(names, "The model does not end in a linear layer")
    return names[-1]


def create_backbone(name: str, stem: str, options: dict[str, Any], size: int, pretrained: bool) -> nn.Module:
    """A module from normalised images to (N, d) features."""
    # These come from checkpoints too, and must not make timm open other files.
    require(
        not any(key.startswith(("pretrained", "checkpoint", "cache")) for key in options),
        "backbone_args cannot name other weights",
    )
    if name in NETWORKS:
        require(not pretrained, f"The backbone '{name}' has no pretrained weights")
        try:
            return NETWORKS[name](**options)
        except TypeError as error:
            raise InputError(f"backbone_args of '{name}': {error}") from error
    if name.startswith(TORCHVISION):
        require(not pretrained, "Pretrained backbones come from timm; give a timm name")
        model = create_torchvision(name, size)
        model.set_submodule(last_linear(model), nn.Identity())
        return model
    model = create_timm(name, size, pretrained, num_classes=0, **options)
    if stem == "cifar":
        keep_resolution(model, name)
    return model


def keep_resolution(model: Any, name: str) -> None:
    """Take the downsampling out of the stem, which would shrink a 32-pixel image to a 1 x 1 map."""
    stem: Any = getattr(model, "stem", None)
    is_resnet = isinstance(model, timm.models.ResNet)
    if is_resnet:
        stem = model.conv1
        if isinstance(stem, nn.Conv2d):
            stem = model.conv1 = nn.Conv2d(3, stem.out_channels, 3, 1, 1, bias=False)
            nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        model.maxpool = nn.Identity()
    require(isinstance(stem, nn.Module), f"'{name}' has no CIFAR form; set model.stem to default")
    for module in stem.modules():
        if isinstance(module, nn.Conv2d):
            module.stride = (1, 1)
        for key, child in module.named_children():
            if isinstance(child, nn.MaxPool2d):
                setattr(module, key, nn.Identity())


def feature_width(backbone: nn.Module, size: int) -> int:
    """Measured: `num_features` is not the embedding's width in models with a hidden head layer."""
    training = backbone.training
    try:
        with torch.no_grad():
            features = backbone.eval()(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(f"The backbone cannot take {size}-pixel images: {error}") from error
    backbone.train(training)
    require(features.ndim == 2, f"The backbone must give one vector an image, not {tuple(features.shape[1:])}")
    return features.shape[1]


def midlevel_module(backbone: nn.Module) -> str | None:
    """The last stage but one; in a transformer, which has blocks instead, three quarters of the way up."""
    names = [entry["module"] for entry in getattr(backbone, "feature_info", [])]
    if len(names) < 2:
        return None
    name = names[-2] if len(names) <= 6 else names[3 * len(names) // 4 - 1]
    return name if name in dict(backbone.named_modules()) else None


def stock_preprocessing(name: str, size: int | None = None) -> Preprocessing:
    """What the named stock weights were evaluated with."""
    if name.startswith(TORCHVISION):
        kind, tag = _torchvision_name(name)
        weights = torchvision.models.get_model_weights(kind).__members__
        if tag not in weights:
            raise unknown(f"weights of {kind}", tag, weights)
        t = weights[tag].transforms()
        return Preprocessing(t.crop_size[0], t.resize_size[0], t.mean, t.std, t.interpolation.value)
    _require_known(name)
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(str(error)) from error
    require(config is not None, f"timm records no preprocessing for '{name}'")
    assert config is not None
    return from_timm_config(config.to_dict(), size)


def from_timm_config(config: dict[str, Any], size: int | None = None) -> Preprocessing:
    size = size or config["input_size"][-1]
    resize = max(int(size / (config.get("crop_pct") or 0.875)), size)
    squash = config.get("crop_mode") == "squash"
    return Preprocessing(size, resize, config["mean"], config["std"], config["interpolation"], squash)
