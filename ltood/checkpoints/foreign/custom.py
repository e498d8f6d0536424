"""The user's own network: `--network FILE:NAME`, or a ready module."""

import copy
import importlib
import json
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ltood import plugins
from ltood.checkpoints.foreign.last_layer import HeadChoice, LastLayer, read_last_layer
from ltood.checkpoints.foreign.reading import Basis, LoadOptions, Reading, assemble
from ltood.checkpoints.state import State, load_part, locate, plain_key, roots, shapes, some, without_bookkeeping
from ltood.data.preprocessing import Preprocessing
from ltood.errors import InputError, require, unknown
from ltood.models import headless
from ltood.models.backbones import POSITION, Arguments, call_factory, feature_width
from ltood.models.classifier import Architecture

Network = str | Callable[..., nn.Module]  # a module is callable too
ARGUMENTS = "network_args"  # the entry of backbone_args that marks a user's network, and keeps its arguments
GREY = "grey"  # the entry that marks a network of one channel


def name_of(network: Network) -> str:
    """Return the name of the function or class, without the file's path."""
    if isinstance(network, str):
        return network.rpartition(":")[2].strip()
    network = _unwrapped(network) if isinstance(network, nn.Module) else network
    return getattr(network, "__name__", type(network).__name__)


def _unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside DataParallel, DDP and torch.compile."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    return module


def build(network: Network, arguments: Arguments) -> nn.Module:
    """Build a new module, from `FILE:NAME`, `package.module:NAME`, a function or class, or a module to copy."""
    factory = factory_of(network) if isinstance(network, str) else network
    if isinstance(factory, nn.Module):
        require(not arguments, f"{name_of(network)} is a module that is already built, and takes no --network_args")
        module = _copy(_unwrapped(factory))
    else:
        module = _unwrapped(call_factory(factory, name_of(network), arguments, "--network_args"))
    for part in module.modules():
        if isinstance(part, nn.DataParallel):
            part.device_ids = []  # it then calls its module directly, on whatever device that is
    require(
        not isinstance(module, torch.jit.ScriptModule),
        "its layers cannot be watched in TorchScript; give the plain module",
    )
    return module.cpu().float()


def factory_of(network: str) -> Callable[..., nn.Module]:
    """Import and return the function or class that `FILE:NAME` or `package.module:NAME` names."""
    place, _, name = network.strip().rpartition(":")
    require(place and name.isidentifier(), f"--network needs a file and a name, such as nets.py:MyNet, not '{network}'")
    if place.endswith(".py") or not all(part.isidentifier() for part in place.split(".")):
        module = plugins.import_file(place)
    else:
        try:
            module = importlib.import_module(place)
        except ImportError as error:
            raise InputError(f"--network {network}: {error}. A file's name must end in .py.") from error
    if not callable(getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown("network", name, known, show_all=len(known) < 20)
    return getattr(module, name)


def _copy(module: nn.Module) -> nn.Module:
    """Copy a module. The results that it keeps as attributes are detached, or deepcopy would refuse them."""
    values = [value for part in module.modules() for value in vars(part).values()]
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    kept = [value for value in values if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in kept})


def read_custom(network: Network, tensors: State | None, asked: LoadOptions) -> Reading:
    """Build the user's network, load `tensors` if there are any, and split it into a backbone and a head."""
    name = name_of(network)
    module = build(network, asked.network_args)
    head = {} if tensors is None else _load(module, name, tensors, asked)
    preprocessing = Preprocessing(32).changed(asked.overrides)
    grey = headless.takes_grey(module, preprocessing.size)
    require(
        not grey or all(len(set(asked.overrides.get(key, [0]))) == 1 for key in ("mean", "std")),
        "the network takes grey images, so give one mean and one std: --preprocessing '{mean: [M], std: [S]}'",
    )
    if asked.head.file and not head:
        backbone = headless.UpToLastLayer(module, None, grey)
        try:
            layer = read_last_layer({}, {}, feature_width(backbone, preprocessing.size), asked.head)
        except InputError as error:
            raise InputError(
                f"{asked.head.file} fits no layer of {name}, and as a head on its output: {error}"
            ) from error
    else:
        parts = headless.split(module, preprocessing.size, grey)
        backbone, layer = parts.backbone, LastLayer(parts.weight, parts.bias)
    options = {POSITION: backbone.position, ARGUMENTS: _storable(asked.network_args)} | ({GREY: True} if grey else {})
    classifier = assemble(backbone, Architecture(name, len(layer.weight), backbone_args=options), layer, preprocessing)
    return Reading(classifier, name, Basis.NONE, size_is_assumed=True)


def _load(module: nn.Module, name: str, tensors: State, asked: LoadOptions) -> State:
    """Load all of the module's weights, and return those that came from the head's own file."""
    own = {plain_key(key): shape for key, shape in shapes(module.state_dict()).items()}
    found = roots(tensors, own)
    require(found, f"none of its keys ({some(tensors)}) is one of {name}'s ({some(own)})")
    located = locate(tensors, found, asked.weights)
    head = _head_in(own, located.inside, asked.head) if asked.head.file else {}
    replaced = {key.rpartition(".")[0] for key in head}
    kept = {key: value for key, value in located.inside.items() if key.rpartition(".")[0] not in replaced}
    try:
        rest = without_bookkeeping(load_part(module, kept | head), located.beside)
        require(not rest, f"{len(rest)} weights are unexplained ({some(rest)})")
    except InputError as error:
        step = "Give what it was built with in --network_args"
        if not asked.head.file and own.keys() - kept.keys():
            step += ", or, if its last layer was saved apart, that file with --head FILE"
        raise InputError(f"read as a {name}, {error}. {step}.") from error
    return head


def _head_in(own: dict[str, tuple[int, ...]], given: State, choice: HeadChoice) -> State:
    """Return the head's weights under the network's own keys, or none if no part of it has their shapes."""
    tensors = without_bookkeeping(choice.read_tensors(), {})
    while len({key.partition(".")[0] for key in tensors}) == 1 and all("." in key for key in tensors):
        tensors = {key.partition(".")[2]: value for key, value in tensors.items()}
    starts = sorted({key.removesuffix(end) for key in own for end in tensors if f".{key}".endswith(f".{end}")})
    places = [start for start in starts if all(own.get(start + key) == value.shape for key, value in tensors.items())]
    if not places:
        return {}
    require(not (choice.kind or choice.scale), "the network's own code gives its head's kind and scale; leave them out")
    if choice.name:
        chosen = [place for place in places if place == f"{choice.name}."]
    else:
        chosen = [place for place in places if any(place + key not in given for key in tensors)] or places
    require(
        len(chosen) == 1,
        f"{choice.file} fits the layers {', '.join(place.removesuffix('.') for place in places)}. "
        f"Name one with --head '{{file: {choice.file}, name: NAME}}'",
    )
    return {chosen[0] + key: value for key, value in tensors.items()}


def _storable(arguments: Arguments) -> Arguments | None:
    """Return the arguments as plain values for a checkpoint, or None if the user will have to give them again."""
    try:
        return json.loads(json.dumps(arguments))
    except TypeError:
        return None


def rebuild(architecture: Architecture, network: Network | None, arguments: Arguments | None) -> nn.Module:
    """Build the backbone of a saved model that was read with `--network`, without its weights."""
    if network is None:
        raise InputError(
            f"its network, {architecture.backbone}, is your own code, which a checkpoint never imports. "
            f"Pass --network FILE:{architecture.backbone}"
        )
    stored = {} if isinstance(network, nn.Module) else architecture.backbone_args[ARGUMENTS]
    module = build(network, arguments or stored or {})
    return headless.UpToLastLayer(module, architecture.backbone_args[POSITION], GREY in architecture.backbone_args)
