"""The user's own network: `--network FILE:NAME`, or a ready module."""

import copy
import importlib
import json
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ltood import plugins
from ltood.errors import InputError, require, unknown
from ltood.models import splitting
from ltood.models.backbones import POSITION, call_factory
from ltood.models.classifier import Architecture
from ltood.models.last_layer import LastLayer
from ltood.models.reading import Basis, Reading, Request, assemble
from ltood.models.state import State, load_part, locate, plain_key, roots, shapes, some, without_bookkeeping
from ltood.preprocessing import Preprocessing

Network = str | Callable[..., nn.Module]  # a module is callable too
ARGUMENTS = "network_args"  # the entry of backbone_args that marks a user's network, and keeps its arguments


def name_of(network: Network) -> str:
    """The name of the function or class, without the file's path."""
    if isinstance(network, str):
        return network.rpartition(":")[2].strip()
    return getattr(network, "__name__", type(network).__name__)


def build(network: Network, arguments: dict[str, Any]) -> nn.Module:
    """A new module, from `FILE:NAME`, `package.module:NAME`, a function or class, or a module to copy."""
    factory = _import(network) if isinstance(network, str) else network
    if isinstance(factory, nn.Module):
        require(not arguments, f"{name_of(network)} is a module that is already built, and takes no --network_args")
        module = _copy(factory)
    else:
        module = call_factory(factory, name_of(network), arguments, "--network_args")
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    return module.cpu().float()


def _import(network: str) -> Any:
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
    """So that the user's module keeps its mode and device. deepcopy refuses results kept in it, unless detached."""
    kept = [value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in kept})


def read_custom(network: Network, tensors: State | None, request: Request) -> Reading:
    """The user's network, with the weights in `tensors` if there are any, split into a backbone and a head."""
    name = name_of(network)
    module = build(network, request.network_args)
    if tensors is not None:
        _load(module, name, tensors, request.weights)
    preprocessing = Preprocessing(32).changed(request.overrides)
    parts = splitting.split(module, preprocessing.size)
    options = {POSITION: parts.backbone.position, ARGUMENTS: _storable(request.network_args)}
    architecture = Architecture(name, len(parts.weight), backbone_args=options)
    classifier = assemble(parts.backbone, architecture, LastLayer(parts.weight, parts.bias), preprocessing)
    return Reading(classifier, name, Basis.NONE, size_is_assumed=True)


def _load(module: nn.Module, name: str, tensors: State, choice: str | None) -> None:
    keys = [plain_key(key) for key in shapes(module.state_dict())]
    found = roots(tensors, keys)
    require(found, f"none of its keys ({some(tensors)}) is one of {name}'s ({some(keys)})")
    located = locate(tensors, found, choice)
    try:
        rest = without_bookkeeping(load_part(module, located.inside), located.beside)
        require(not rest, f"{len(rest)} weights are unexplained ({some(rest)})")
    except InputError as error:
        raise InputError(f"read as a {name}, {error}. Give what it was built with in --network_args.") from error


def _storable(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """A checkpoint holds plain values only. Other arguments have to be given again."""
    try:
        return json.loads(json.dumps(arguments))
    except TypeError:
        return None


def rebuild(architecture: Architecture, network: Network | None, arguments: dict[str, Any] | None) -> nn.Module:
    """The backbone of a saved model that was read with `--network`, without its weights."""
    if network is None:
        raise InputError(
            f"its network, {architecture.backbone}, is your own code, which a checkpoint never imports. "
            f"Pass --network FILE:{architecture.backbone}"
        )
    stored = {} if isinstance(network, nn.Module) else architecture.backbone_args[ARGUMENTS]
    module = build(network, arguments or stored or {})
    return splitting.UpToLastLayer(module, architecture.backbone_args[POSITION])
