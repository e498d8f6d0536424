"""Deciding which reader a checkpoint from elsewhere goes to."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ltood.checkpoints import state, weightfiles
from ltood.checkpoints.foreign import baselines, custom, families, libraries
from ltood.checkpoints.foreign.last_layer import OWN_NETWORK
from ltood.checkpoints.foreign.reading import Reading, Request
from ltood.errors import require
from ltood.models import backbones, hub


def read_foreign(source: str, content: Any, request: Request, network: custom.Network | None) -> Reading:
    """The model in a file's `content`. With no content, `source` is a library's model, or `network` a ready module."""
    if content is None and not isinstance(network, nn.Module):
        require(network is None, "--network needs the file of the weights, and this is a whole model")
        return _read_from_library(source, request)
    tensors = None if content is None else state.with_listed_average_named(state.flatten(content), request.weights)
    require(tensors is None or tensors, "it holds no state dict")
    if network is not None:
        require(request.format is None, "--network builds the whole model; leave out --format")
        allowed = ["preprocessing", "network_args", *([] if tensors is None else ["weights"])]
        if request.head.file and tensors is not None:
            allowed.append("head")
        request.refuse_others("the network's own code is the whole model", *allowed)
        return custom.read_custom(network, tensors, request)
    assert tensors is not None
    require(request.format != "transformers", "give the folder that has its config.json and preprocessor_config.json")
    if request.format not in baselines.LAYOUTS and (named := _named(source, content, tensors, request)):
        return libraries.read_named(tensors, named, request)
    request.refuse_others("the keys decide the network", "preprocessing", "weights", "head", "stem", "backbone")
    return _read_by_keys(tensors, request)


def _read_from_library(source: str, request: Request) -> Reading:
    config = None if backbones.is_timms(source) else hub.read_config(source)
    library = "timm" if config is None or hub.is_timms(config) else "transformers"
    require(request.format in (None, library), f"it is a model of {library}, not of {request.format}")
    request.refuse_others(f"{library} knows its network", "preprocessing")
    if library == "timm":
        return libraries.read_pretrained_timm(source, request)
    assert config is not None
    require(hub.is_transformers(config), "its config.json is neither timm's nor transformers'; download its weights")
    return libraries.read_transformers(source, config, request)


def _named(source: str, content: Any, tensors: state.State, request: Request) -> libraries.Named | None:
    """The backbone, if the user, a config.json or a training script's arguments name it."""
    file = Path(source)
    recorded = libraries.named_by_arguments(content)
    if file.name in weightfiles.HUB_NAMES and (file.parent / "config.json").is_file():
        config = hub.read_config(str(file.parent))
        recorded = libraries.named_by_config(config) if hub.is_timms(config) else None
    name = request.backbone
    if name is None:
        return recorded
    if request.format == "torchvision":
        name = backbones.canonical_name(backbones.TORCHVISION + name.removeprefix(backbones.TORCHVISION))
    if recorded and name in (recorded.name, recorded.name.partition(".")[0]):
        return recorded
    if backbones.is_on_hub(name):
        config = hub.read_config(name)
        require(
            hub.is_timms(config), f"to read weights of {name}, save the model with save_pretrained, and give the folder"
        )
        return replace(libraries.named_by_config(config), classes=None)
    if name in families.SMALL and not request.network_args and state.roots(tensors, families.MARKERS):
        return None  # the keys say more than the name: the widths, and the kind of shortcut
    return libraries.Named(name, classes=recorded.classes if recorded else None)


def _read_by_keys(tensors: state.State, request: Request) -> Reading:
    found = state.roots(tensors, [*families.MARKERS, *libraries.FAMILIES])
    require(
        found,
        f"its {len(tensors)} keys ({state.some(tensors)}) fit no known format. For a timm or torchvision model, give "
        f"--backbone NAME. For any other: {OWN_NETWORK}",
    )
    located = state.locate(tensors, found, request.weights)
    if not located.inside.keys() & set(families.MARKERS):
        named = libraries.named_by_keys(located.inside)
        require(request.format in (None, named.library), f"its keys are those of {named.library}, not {request.format}")
        return libraries.read_named(tensors, named, request)
    network = families.recognise(located.inside)
    require(
        request.backbone in (None, network.name) or request.backbone == "cifar_resnet",
        f"its keys are those of a {network.name}, not of a {request.backbone}",
    )
    name = request.format or _only_candidate(baselines.candidates(located, network))
    if name not in baselines.LAYOUTS:
        return libraries.read_named(tensors, libraries.named_resnet(network, name), request)
    marked = baselines.marked(located, network)
    is_right = not marked or name in (*marked, baselines.PLAIN) or (marked == ["oe"] and name == "openood")
    require(is_right, f"its keys are those of {' or '.join(marked)}, not {name}")
    return baselines.read_baseline(located, network, name, request)


def _only_candidate(found: list[str]) -> str:
    differ = "the head that was trained (linear or aux_linear)" if "pascl_aux" in found else "preprocessing"
    require(len(found) == 1, f"its keys fit {' and '.join(found)}, which differ in {differ}. Choose with --format.")
    return found[0]
