"""Backbones by name: ltood's own, registered ones, timm's, `torchvision/NAME`, and Hugging Face models."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import timm
import torch
import torchvision
from torch import nn

from ltood import plugins
from ltood.data.preprocessing import Preprocessing
from ltood.errors import InputError, require, unknown
from ltood.models import hub
from ltood.models.headless import UpToLastLayer
from ltood.models.midlevel import inspecting
from ltood.models.networks import NETWORKS

TORCHVISION = "torchvision/"
STEMS = ("default", "unpooled", "cifar", "cifar_pooled")
HUB_CONFIG = "hub_config"  # the entry of backbone_args that keeps a Hugging Face model's config.json
POSITION = "last_layer"  # the entry that says where a whole classifier was split
# These have side heads for their own training recipe, and their stock weights expect pixels from -1 to 1,
# which torchvision makes inside the model (`transform_input`).
_INCEPTIONS = ("googlenet", "inception_v3")

Arguments = dict[str, Any]  # keyword arguments or a config, as they come from YAML or JSON
Factory = TypeVar("Factory", bound=Callable[..., nn.Module])
_registered: dict[str, Callable[..., nn.Module]] = {}


def register_backbone(factory: Factory) -> Factory:
    """Make a function or class available as `--model.backbone NAME`, under its own name in any letter case.

    It is called with `backbone_args`, and gives a module from normalised images (N, 3, S, S) to features (N, d).

    Example:
        >>> @register_backbone
        ... def one_layer(width: int = 32):
        ...     return nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        >>> feature_width(create_backbone("one_layer", "default", {"width": 8}, size=32, pretrained=False), size=32)
        8
    """
    require(callable(factory), "Write @register_backbone with no arguments: the function's name is the backbone's")
    name = factory.__name__.lower()
    # A checkpoint records only the name, so a name must never mean two networks.
    require(name not in NETWORKS and not timm.is_model(name), f"There is already a backbone '{name}'; rename yours")
    earlier = _registered.get(name, factory)
    require(
        earlier.__module__ == factory.__module__,
        f"Both {earlier.__module__} and {factory.__module__} register a backbone '{name}'",
    )
    _registered[name] = factory
    return factory


def registered_factory(name: str) -> Callable[..., nn.Module] | None:
    """Return the function or class that a plug-in registered under this name, or None."""
    plugins.load_installed()
    return _registered.get(name.strip().lower())


def canonical_name(name: str) -> str:
    """Return the one spelling of a backbone's name. Letter case counts only in paths and on the Hugging Face Hub.

    Example:
        >>> [canonical_name(name) for name in ("ResNet18", "timm/resnet18.a1_in1k", "hf-hub:facebook/dinov2-small")]
        ['resnet18', 'resnet18.a1_in1k', 'facebook/dinov2-small']
    """
    name = name.strip()
    folder = Path(name).expanduser()
    is_plain = "/" not in name and (name.lower() in (*NETWORKS, *_registered) or timm.is_model(name.lower()))
    if (folder / "config.json").is_file() and not is_plain:
        return str(folder.resolve())
    if name.lower().startswith(TORCHVISION):
        model, dot, weights = name.partition(".")
        return model.lower() + dot + weights.upper()
    name = re.sub(r"(?i)^(hf[-_]hub:|hf:)?(timm[:/])?", "", name)
    return name if "/" in name else name.lower()


def is_on_hub(name: str) -> bool:
    """Return whether a canonical name is that of a Hugging Face model or folder."""
    return "/" in name and not name.startswith(TORCHVISION)


def is_timms(name: str) -> bool:
    """Return whether a canonical name is that of a timm model."""
    return ":" not in name and "/" not in name and timm.is_model(name)


def is_known(name: str) -> bool:
    """Return whether a canonical name can be built."""
    if "/" in name or name in NETWORKS or is_timms(name):
        return True
    plugins.load_installed()
    return name in _registered


def _require_known(name: str) -> None:
    if not is_known(name):
        error = unknown("backbone", name, [*NETWORKS, *_registered, *timm.list_models()], show_all=False)
        raise InputError(f"{error} A backbone of your own needs --plugin FILE.")


def resolve(name: str, options: Arguments) -> tuple[str, Arguments]:
    """Return the name and options from which the same backbone can be built again with no download."""
    if HUB_CONFIG in options:
        return name, options
    name = canonical_name(name)
    return name, ({HUB_CONFIG: hub.read_config(name), **options} if is_on_hub(name) else options)


def create_backbone(name: str, stem: str, options: Arguments, size: int, pretrained: bool) -> nn.Module:
    """Build a module from normalised images to (N, d) features."""
    name, options = resolve(name, options)
    if stem not in STEMS:
        raise unknown("stem", stem, STEMS)
    if HUB_CONFIG in options:
        backbone = _create_from_hub(name, stem, options, size, pretrained)
    elif name.startswith(TORCHVISION):
        require(not pretrained, "Pretrained backbones come from timm or Hugging Face; give such a name")
        backbone = create_torchvision(name, size)
        backbone.set_submodule(last_linear(backbone), nn.Identity())
        if stem == "unpooled":  # their filters stay as they are: the CIFAR stems are for timm's models
            _set_max_pool(backbone, name, False)
    elif is_timms(name):
        backbone = create_timm(name, size, pretrained, **options | {"num_classes": 0})
        _set_stem(backbone, name, stem)
    else:
        _require_known(name)
        if name in _registered:
            backbone = call_factory(_registered[name], name, options, "backbone_args")
            backbone.register_forward_pre_hook(_contiguous_input)
            return backbone
        require(not pretrained, f"The backbone '{name}' has no pretrained weights")
        backbone = call_factory(NETWORKS[name], name, options, "backbone_args")
        if stem == "cifar_pooled":
            _set_max_pool(backbone, name, True)
    # Filters only: .to(memory_format=...) on the whole would fail on the odd 4-D buffer of some backbones.
    # Unlike .contiguous, .to also gives a 1 x 1 filter the strides that its gradient will have, as DDP wants.
    for module in backbone.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    return backbone


def call_factory(factory: Callable[..., nn.Module], name: str, options: Arguments, option_name: str) -> nn.Module:
    """Build a module with a function or class that may be the user's."""
    try:
        module = factory(**options)
    except InputError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"Cannot build '{name}' with {option_name} {options}: {type(error).__name__}: {error}"
        ) from error
    require(isinstance(module, nn.Module), f"'{name}' must give an nn.Module, not {type(module).__name__}")
    return module


def _contiguous_input(module: nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    """Undo the channels-last layout, on which `view` fails."""
    return (inputs[0].contiguous(),)


def _create_from_hub(name: str, stem: str, options: Arguments, size: int, pretrained: bool) -> nn.Module:
    config = options[HUB_CONFIG]
    changes = {key: value for key, value in options.items() if key not in (HUB_CONFIG, POSITION)}
    if hub.is_timms(config):
        model_args = timm_model_args(config) | changes | {"num_classes": 0}
        model = create_timm(config["architecture"], size, pretrained, name if pretrained else None, **model_args)
        _set_stem(model, name, stem)
        return model
    require(hub.is_transformers(config), f"The config.json of {name} is neither timm's nor transformers'")
    if POSITION in options:
        return UpToLastLayer(hub.whole_classifier(config, size), options[POSITION])
    return hub.backbone(config | changes, size, name if pretrained else None)


def timm_model_args(config: Arguments) -> Arguments:
    """Return what a timm config.json passes to the constructor, but for the class count and the image size."""
    return {k: v for k, v in (config.get("model_args") or {}).items() if k not in ("num_classes", "img_size")}


def create_timm(name: str, size: int | None, pretrained: bool, source: str | None = None, /, **options: Any) -> Any:
    """Build a timm model. `source` is the folder or Hub model that has its weights, if they are not timm's own."""
    if not is_timms(name):
        raise unknown("timm model", name, timm.list_models(), show_all=False)
    # These come from checkpoints too, and must not make timm open other files.
    require(
        not any(key.startswith(("pretrained", "checkpoint", "cache")) for key in options),
        "backbone_args cannot name other weights",
    )
    if source:
        name = f"local-dir:{source}" if Path(source).is_dir() else f"hf-hub:{source}"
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


def create_torchvision(name: str, size: int, **options: object) -> nn.Module:
    """Build torchvision's whole model, without weights."""
    kind = _torchvision_name(name)[0]
    if "vit_" in kind:
        options["image_size"] = size
    if kind in _INCEPTIONS:
        options |= {"aux_logits": False, "init_weights": True}
    model = torchvision.models.get_model(kind, **options)
    # timm's way of listing the stages, for the mid-level output.
    stages = r"layer\d|encoder\.layers\.\w+" + (r"|features\.[1357]" if "convnext" in kind else "")
    model.feature_info = [{"module": key} for key, _ in model.named_modules() if re.fullmatch(stages, key)]
    return model


def last_linear(model: nn.Module) -> str:
    """Return the name of a model's last `nn.Linear`."""
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    require(names, "The model does not end in a linear layer")
    return names[-1]


def _set_stem(model: nn.Module, name: str, stem: str) -> None:
    """Give a network for 224-pixel images one of `STEMS`. Its own would shrink a 32-pixel image to a 1 x 1 map."""
    if stem.startswith("cifar"):
        _keep_resolution(model, name)
    if stem in ("unpooled", "cifar_pooled"):
        _set_max_pool(model, name, stem == "cifar_pooled")


def _set_max_pool(resnet: nn.Module, name: str, present: bool) -> None:
    require(hasattr(resnet, "maxpool"), f"'{name}' is no ResNet, and has no choice of a max-pool in its stem")
    resnet.maxpool = nn.MaxPool2d(3, stride=2, padding=1) if present else nn.Identity()


def _keep_resolution(model: nn.Module, name: str) -> None:
    """Take the strides and the pooling out of a timm model's stem."""
    stem = getattr(model, "stem", None)
    if isinstance(model, timm.models.ResNet):
        stem = model.conv1
        if isinstance(stem, nn.Conv2d):
            stem = nn.Conv2d(3, stem.out_channels, 3, 1, 1, bias=False)
            model.add_module("conv1", stem)
            nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        _set_max_pool(model, name, False)
    if not isinstance(stem, nn.Module):
        raise InputError(f"'{name}' has no CIFAR form; set model.stem to default")
    for module in stem.modules():
        if isinstance(module, nn.Conv2d):
            module.stride = (1, 1)
        for key, child in module.named_children():
            if isinstance(child, nn.MaxPool2d):
                setattr(module, key, nn.Identity())


def feature_width(backbone: nn.Module, size: int) -> int:
    """Measure how many features a backbone gives. timm's `num_features` is wrong if the head has a hidden layer."""
    try:
        with inspecting(backbone):
            features = backbone(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError, ValueError, IndexError, TypeError) as error:
        raise InputError(f"The backbone cannot take {size}-pixel images: {error}") from error
    found = tuple(features.shape[1:]) if isinstance(features, torch.Tensor) else f"a {type(features).__name__}"
    require(isinstance(found, tuple) and len(found) == 1, f"The backbone must give one vector an image, not {found}")
    return features.shape[1]


def stock_preprocessing(name: str, size: int | None = None) -> Preprocessing:
    """Return what the named backbone's stock weights were evaluated with, at their own size or at `size`.

    Example:
        >>> print(stock_preprocessing("timm/vit_base_patch16_224.augreg_in1k"))
        224 pixels, mean (0.5, 0.5, 0.5), std (0.5, 0.5, 0.5)
    """
    name = canonical_name(name)
    _require_known(name)
    if is_timms(name):
        return from_timm_config(timm_config(name), size)
    if is_on_hub(name):
        config = hub.read_config(name)
        if hub.is_timms(config):
            return from_timm_config(config["pretrained_cfg"], size)
        stock = hub.preprocessing(name)
    elif name.startswith(TORCHVISION):
        stock = _torchvision_preprocessing(name)
    else:  # no weights come with these, so this is a convention
        stock = Preprocessing(32) if name in NETWORKS else Preprocessing(224, 256)
    return stock.changed({"size": size}) if size else stock


def _torchvision_preprocessing(name: str) -> Preprocessing:
    kind, tag = _torchvision_name(name)
    weights = torchvision.models.get_model_weights(kind).__members__
    if tag not in weights:
        raise unknown(f"weights of {kind}", tag, weights)
    steps = weights[tag].transforms()
    mean, std = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)) if kind in _INCEPTIONS else (steps.mean, steps.std)
    return Preprocessing(steps.crop_size[0], steps.resize_size[0], mean, std, steps.interpolation.value)


def timm_config(name: str) -> Arguments:
    """Return timm's record (`pretrained_cfg`) of a model's stock weights."""
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(str(error)) from error
    if config is None:
        raise InputError(f"timm records no preprocessing for '{name}'")
    return config.to_dict()


def from_timm_config(config: Arguments, size: int | None = None) -> Preprocessing:
    """Translate a `pretrained_cfg`. As in timm, the crop keeps the same share of the image at every size."""
    require({"input_size", "mean", "std", "interpolation"} <= config.keys(), "its pretrained_cfg is incomplete")
    height, width = config["input_size"][-2:]
    require(size or height == width, f"it takes images of {height} x {width} pixels, and ltood gives it squares only")
    size = size or width
    resize = max(int(size / (config.get("crop_pct") or 0.875)), size)
    squash = config.get("crop_mode") == "squash"
    return Preprocessing(size, resize, config["mean"], config["std"], config["interpolation"], squash)
