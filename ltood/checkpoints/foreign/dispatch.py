"""Deciding which reader a checkpoint from elsewhere goes to."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from ltood.checkpoints import state, weightfiles
from ltood.checkpoints.foreign import baselines, custom, families, libraries
from ltood.checkpoints.foreign.last_layer import OWN_NETWORK
from ltood.checkpoints.foreign.reading import LoadOptions, Reading
from ltood.errors import require
from ltood.models import backbones, hub


def read_foreign(source: str, content: object, asked: LoadOptions, network: custom.Network | None) -> Reading:
    """Read the model in a file's `content`. With none, `source` is a library's model or `network` a ready module."""
    if content is None and not isinstance(network, nn.Module):
        require(network is None, "--network needs the file of the weights, and this is a whole model")
        return _read_from_library(source, asked)
    tensors = None if content is None else state.with_listed_average_named(state.flatten(content), asked.weights)
    require(tensors is None or tensors, "it holds no state dict")
    if network is not None:
        require(asked.format is None, "--network builds the whole model; leave out --format")
        allowed = ["preprocessing", "network_args", *([] if tensors is None else ["weights"])]
        if asked.head.file and tensors is not None:
            allowed.append("head")
        asked.refuse_others("the network's own code is the whole model", *allowed)
        return custom.read_custom(network, tensors, asked)
    assert tensors is not None
    require(asked.format != "transformers", "give the folder that has its config.json and preprocessor_config.json")
    if asked.format not in baselines.LAYOUTS and (named := _named(source, content, tensors, asked)):
        return libraries.read_named(tensors, named, asked)
    require(asked.network_args.keys() <= {"shortcut"}, "the keys decide the network; leave out --network_args")
    return _read_by_keys(tensors, asked)


def _read_from_library(source: str, asked: LoadOptions) -> Reading:
    config = None if backbones.is_timms(source) else hub.read_config(source)
    library = "timm" if config is None or hub.is_timms(config) else "transformers"
    require(asked.format in (None, library), f"it is a model of {library}, not of {asked.format}")
    asked.refuse_others(f"{library} knows its network", "preprocessing")
    if library == "timm":
        return libraries.read_pretrained_timm(source, asked)
    assert config is not None
    require(hub.is_transformers(config), "its config.json is neither timm's nor transformers'; download its weights")
    return libraries.read_transformers(source, config, asked)


def _named(source: str, content: object, tensors: state.State, asked: LoadOptions) -> libraries.Named | None:
    """Return the backbone, if the user, a config.json or a training script's arguments name it."""
    file = Path(source)
    recorded = libraries.named_by_arguments(content)
    if file.name in weightfiles.HUB_NAMES and (file.parent / "config.json").is_file():
        config = hub.read_config(str(file.parent))
        recorded = libraries.named_by_config(config) if hub.is_timms(config) else None
    name = asked.backbone
    if name is None:
        return recorded
    if asked.format == "torchvision":
        name = backbones.canonical_name(backbones.TORCHVISION + name.removeprefix(backbones.TORCHVISION))
    if recorded and name in (recorded.name, recorded.name.partition(".")[0]):
        return recorded
    if backbones.is_on_hub(name):
        config = hub.read_config(name)
        require(
            hub.is_timms(config), f"to read weights of {name}, save the model with save_pretrained, and give the folder"
        )
        return replace(libraries.named_by_config(config), classes=None)
    if name in families.SMALL and not asked.network_args and families.find(tensors):
        return None  # the keys say more than the name: the widths, and the kind of shortcut
    return libraries.Named(name, classes=recorded.classes if recorded else None)


def _read_by_keys(tensors: state.State, asked: LoadOptions) -> Reading:
    found = state.roots(tensors, [*families.MARKERS, *libraries.FAMILIES]) or families.find(tensors)
    require(
        found,
        f"its {len(tensors)} keys ({state.some(tensors)}) fit no known format. For a timm or torchvision model, give "
        f"--backbone NAME. For any other: {OWN_NETWORK}",
    )
    located = state.locate(tensors, found, asked.weights)
    if located.inside.keys() & libraries.FAMILIES.keys():
        named = libraries.named_by_keys(located.inside)
        require(asked.format in (None, named.library), f"its keys are those of {named.library}, not {asked.format}")
        return libraries.read_named(tensors, named, asked)
    network = families.recognise(located.inside)
    require(
        asked.backbone in (None, network.name) or asked.backbone == "cifar_resnet",
        f"its keys are those of a {network.name}, not of a {asked.backbone}",
    )
    name = asked.format or _only_candidate(baselines.candidates(located, network))
    if name not in baselines.LAYOUTS:
        return libraries.read_named(tensors, libraries.named_resnet(network, name), asked)
    marked = baselines.marked(located, network)
    is_right = not marked or name in (*marked, baselines.PLAIN) or (marked == ["oe"] and name == "openood")
    require(is_right, f"its keys are those of {' or '.join(marked)}, not {name}")
    return baselines.read_baseline(located, network, name, asked)


def _only_candidate(found: list[str]) -> str:
    differ = "the head that was trained (linear or aux_linear)" if "pascl_aux" in found else "preprocessing"
    require(len(found) == 1, f"its keys fit {' and '.join(found)}, which differ in {differ}. Choose with --format.")
    return found[0]
