"""Models of timm, torchvision and transformers, and state dicts of any backbone that has a name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import timm
import torch
from torch import nn

from ltood.checkpoints.foreign import families
from ltood.checkpoints.foreign.last_layer import OWN_NETWORK, HeadChoice, LastLayer, read_last_layer
from ltood.checkpoints.foreign.reading import Basis, LoadOptions, Reading, assemble, load_backbone
from ltood.checkpoints.state import State, locate, plain_key, roots, shapes, some
from ltood.data.preprocessing import Preprocessing
from ltood.errors import InputError, require
from ltood.models import backbones, headless, hub
from ltood.models.backbones import HUB_CONFIG, POSITION, TORCHVISION, Arguments
from ltood.models.classifier import Architecture, Classifier
from ltood.models.midlevel import inspecting
from ltood.models.networks import NETWORKS

_SIZES = ("tiny", "small", "base", "large")
_TIMM_VIT = "patch_embed.proj.weight"
# By a key of the family, the models that are recognised without --backbone. ResNets are in families.py.
FAMILIES = {
    "stem.conv_kxk.conv.weight": [f"repvgg_{size}" for size in ("a0", "a1", "a2", "b0", "b1", "b2", "b3")],
    "stages.0.blocks.0.conv_dw.weight": [f"convnext_{size}" for size in ("atto", "femto", "pico", *_SIZES)],
    _TIMM_VIT: [],
    "features.1.0.layer_scale": [f"{TORCHVISION}convnext_{size}" for size in _SIZES],
    "conv_proj.weight": [f"{TORCHVISION}vit_{size}" for size in ("b_16", "b_32", "l_16", "l_32", "h_14")],
}


@dataclass(frozen=True)
class Named:
    """A backbone that something names: the user, a config.json, a training script's arguments, or the keys."""

    name: str
    options: Arguments = field(default_factory=dict)
    timm_config: Arguments | None = None  # a `pretrained_cfg` to use in place of the name's
    changes: Arguments = field(default_factory=dict)  # fields of Preprocessing that differ from the name's
    classes: list[str] | None = None

    @property
    def library(self) -> str:
        if self.name.startswith(TORCHVISION):
            return "torchvision"
        return "timm" if backbones.is_timms(self.name) else self.name


def named_by_config(config: Arguments) -> Named:
    """Return the backbone that timm's config.json names."""
    name, classes = config["architecture"], hub.class_names(config)
    tag = config["pretrained_cfg"].get("tag") or ""
    if classes is None and config.get("num_classes") == 1000 and "in1k" in tag:
        classes = list(timm.data.ImageNetInfo().label_names())
    stock = dict(config["pretrained_cfg"])
    if isinstance(size := (config.get("model_args") or {}).get("img_size"), int):
        stock["input_size"] = (3, size, size)
    return Named(name, backbones.timm_model_args(config), stock, classes=classes)


def named_by_arguments(content: object) -> Named | None:
    """Return the backbone named by the arguments that timm's and torchvision's training scripts save, if any."""
    if not isinstance(content, Mapping):
        return None
    arguments = {key: value for key, value in getattr(content.get("args"), "__dict__", {}).items() if value is not None}
    name = arguments.get("model")
    if not isinstance(name, str):
        return None
    if "val_crop_size" in arguments:
        changes = {
            "size": arguments["val_crop_size"],
            "resize": arguments.get("val_resize_size"),
            "interpolation": arguments.get("interpolation", "bilinear"),
        }
        if "weights" not in arguments:  # from scratch, it is ImageNet's normalisation for every model
            changes |= {"mean": Preprocessing.mean, "std": Preprocessing.std}
        return Named(TORCHVISION + name, changes=changes)
    name = backbones.canonical_name(name)
    if not ({"arch", "version"} <= content.keys() and backbones.is_timms(name)):
        return None
    config = timm.data.resolve_data_config(arguments, backbones.timm_config(name))
    options = backbones.timm_model_args({"model_args": arguments.get("model_kwargs")})
    if "gp" in arguments:
        options["global_pool"] = arguments["gp"]
    return Named(name, options, config)


def named_by_keys(state: State) -> Named:
    """Return the common model whose keys and shapes a state dict has."""
    require(
        _TIMM_VIT not in state,
        "it is one of timm's vision transformers, which share their keys but not their normalisation. Name it, as in "
        "--backbone vit_tiny_patch16_224.augreg_in21k_ft_in1k or --backbone deit_tiny_patch16_224",
    )
    names = [name for marker, names in FAMILIES.items() if marker in state for name in names]
    given = shapes(state)
    for name in names:
        with torch.device("meta"):
            backbone = backbones.create_backbone(name, "default", {}, backbones.stock_preprocessing(name).size, False)
        own = shapes(backbone.state_dict())
        # A head leaves a few keys over; a deeper model of the same widths leaves at least a block's.
        if own.items() <= given.items() and len(given) - len(own) < 8:
            return Named(name)
    raise InputError(
        "its keys are like those of a timm or torchvision model, but of none of the common sizes, or some are missing "
        "or extra. Name the model with --backbone NAME."
    )


def named_resnet(network: families.Recognised, library: str) -> Named:
    """Name a recognised ResNet for 224-pixel images, with the library's preprocessing."""
    if library == "timm" or network.is_small:
        return Named(network.name, network.options)
    if network.is_standard_resnet:
        return Named(f"{TORCHVISION}{network.name}.IMAGENET1K_V1")
    config = {"input_size": (3, 224, 224), "interpolation": "bilinear"}
    return Named(network.name, network.options, config | {"mean": Preprocessing.mean, "std": Preprocessing.std})


def read_named(tensors: State, named: Named, asked: LoadOptions) -> Reading:
    """Read a state dict of the named backbone, with a last layer inside it or beside it."""
    name, options = named.name, named.options | asked.network_args
    preprocessing = _preprocessing(named, asked)
    backbone = backbones.create_backbone(name, "default", options, preprocessing.size, pretrained=False)
    keys = [plain_key(key) for key in shapes(backbone.state_dict())]
    found = roots(tensors, keys) or families.find(tensors)
    require(found, f"none of its keys ({some(tensors)}) is one of {name}'s ({some(keys)}). {OWN_NETWORK}")
    located = locate(tensors, found, asked.weights)

    stem = asked.stem or "default"
    has_no_stock = named.library == name
    is_resnet = "layer1.0.conv1.weight" in keys and not any(".shortcut." in key for key in keys)
    inside = families.with_resnet_names(located.inside) if is_resnet else located.inside
    own, given = (state.get("conv1.weight", torch.empty(0)).shape[-1] for state in (backbone.state_dict(), inside))
    if (own, given) == (7, 3):  # the sides of the first filters
        if name.startswith(TORCHVISION):  # timm's ResNets are the same networks, and can take that stem
            name = name.removeprefix(TORCHVISION).partition(".")[0]
        stem = asked.stem or "cifar"
        if named.timm_config is None:
            has_no_stock = True
            preprocessing = Preprocessing(32).changed(asked.overrides)
    if stem != "default":
        backbone = backbones.create_backbone(name, stem, options, preprocessing.size, pretrained=False)
    rest = load_backbone(backbone, name, inside)
    layer = read_last_layer(rest, located.beside, backbones.feature_width(backbone, preprocessing.size), asked.head)
    architecture = Architecture(name, len(layer.weight), stem, options)
    classifier = assemble(backbone, architecture, layer, preprocessing)
    if named.library in ("timm", "torchvision"):
        _check_against_whole_model(classifier, architecture)
    # timm copies the stock weights' normalisation into a config.json, whatever the training used: it is not STATED.
    return Reading(classifier, named.library, Basis.NONE if has_no_stock else Basis.FORMAT, has_no_stock, named.classes)


def _preprocessing(named: Named, asked: LoadOptions) -> Preprocessing:
    size = asked.overrides.get("size")
    if named.timm_config is not None:
        stock = backbones.from_timm_config(named.timm_config, size)
    elif named.library == "timm":
        stock = backbones.stock_preprocessing(named.name, size)
    elif named.library == "torchvision" or named.name in NETWORKS:
        stock = backbones.stock_preprocessing(named.name)
    else:
        require(size, f"nothing says what size {named.name} takes; give it with --preprocessing '{{size: N}}'")
        stock = Preprocessing(32)
    return stock.changed(named.changes).changed(asked.overrides)


def _check_against_whole_model(classifier: Classifier, architecture: Architecture) -> None:
    """Make sure that the library's whole model is its backbone followed by one linear layer."""
    name, size, linear = architecture.backbone, classifier.preprocessing.size, classifier.head.linear
    if architecture.stem != "default":  # only ResNets have another, and they do end so
        return
    if name.startswith(TORCHVISION):
        whole = backbones.create_torchvision(name, size, num_classes=len(linear.weight))
        last = whole.get_submodule(backbones.last_linear(whole))
    else:
        options = architecture.backbone_args | {"num_classes": len(linear.weight)}
        whole = backbones.create_timm(name, size, False, **options)
        last = whole.get_classifier()
    unsplittable = f"{name} does not end in one linear layer on its features, which the detectors need"
    require(isinstance(last, nn.Linear | nn.Conv2d) and last.weight.numel() == linear.weight.numel(), unsplittable)
    whole.load_state_dict(classifier.backbone.state_dict(), strict=False)
    last.weight, last.bias = nn.Parameter(linear.weight.detach().reshape_as(last.get_parameter("weight"))), linear.bias
    probe = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    with inspecting(whole):
        ours, theirs = linear(classifier.backbone(probe)), whole(probe)
    require(torch.allclose(ours, theirs, atol=1e-3 * float(theirs.abs().max())), unsplittable)


def read_pretrained_timm(name: str, asked: LoadOptions) -> Reading:
    """Read a timm model by its name, or by its name on the Hub, with the weights that timm downloads."""
    if backbones.is_on_hub(name):
        named = named_by_config(hub.read_config(name))
        source = name
    else:
        stock = backbones.timm_config(name)
        named = named_by_config({"architecture": name, "num_classes": stock["num_classes"], "pretrained_cfg": stock})
        source = None
    model = backbones.create_timm(named.name, asked.overrides.get("size"), True, source, **named.options)
    require(
        model.num_classes > 0,
        f"it is a backbone with no last layer. To use it: ltood train --config frozen --model.backbone {name}",
    )
    if source is None and model.pretrained_cfg.get("label_names"):  # timm reads them from the Hub with the weights
        named = replace(named, classes=hub.class_names(model.pretrained_cfg))
    reading = read_named(model.state_dict(), named, replace(asked, head=HeadChoice(kind="linear")))
    return replace(reading, method=name, basis=Basis.PUBLISHED)


def read_transformers(source: str, config: Arguments, asked: LoadOptions) -> Reading:
    """Read a transformers image classifier, from a folder or the Hub."""
    try:
        stock = hub.preprocessing(source)
    except InputError as error:
        if not (asked.states_normalisation and "size" in asked.overrides):
            require(
                not isinstance(error.__cause__, OSError),
                "it has no image processor (preprocessor_config.json) that can be read. Give the size and the "
                "normalisation that it was trained with: --preprocessing '{size: N, mean: [R, G, B], std: [R, G, B]}'",
            )
            raise
        stock = Preprocessing(32)
    preprocessing = stock.changed(asked.overrides)
    parts = headless.split(hub.whole_classifier(config, preprocessing.size, source), preprocessing.size)
    options = {HUB_CONFIG: config, POSITION: parts.backbone.position}
    architecture = Architecture(source, len(parts.weight), backbone_args=options)
    classifier = assemble(parts.backbone, architecture, LastLayer(parts.weight, parts.bias), preprocessing)
    method, basis = (config["model_type"], Basis.STATED) if Path(source).is_dir() else (source, Basis.PUBLISHED)
    return Reading(classifier, method, basis, classes=hub.class_names(config))
