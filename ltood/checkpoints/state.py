"""State dicts: finding a network's weights and class names in a file, and loading the weights exactly."""

import argparse
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ltood.errors import InputError, require

State = dict[str, Tensor]

_TRAINING_ENTRIES = re.compile(r"optim|sched|scaler|callbacks|loops|rng|hyper_?param|^(args|opt|amp)$", re.IGNORECASE)
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)", re.IGNORECASE)
_SIDE_HEADS = re.compile(r"(?<![^.])(aux[12]\.(conv|fc[12])|AuxLogits)\.")  # GoogLeNet's and Inception's, for training
# What losses, metrics, weight averaging and profilers keep in a state dict. None of it takes part in a prediction.
_BOOKKEEPING = re.compile(
    r"criteri|loss|metric|(?<![a-z])(acc|accuracy|queue|prior)(?![a-z])|(class|cls)_(weight|count|num|freq)"
    r"|n_averaged|total_(ops|params)|num_batches_tracked|" + _SIDE_HEADS.pattern,
    re.IGNORECASE,
)
_LISTED = "shadow_params"  # the entry in which torch_ema keeps the averaged parameters, as a list without names
_ACTS_ON_OUTPUT = re.compile(r"(bias|running_\w+|mean|std|scale\w*|temp\w*|tau|sigma|learned_norm|\bs)$")
_CLASS_ENTRIES = ("class_to_idx", "idx_to_class", "classes", "class_names")  # those that state the numbers come first


@dataclass(frozen=True)
class Located:
    """One network's weights, and what lies beside them in the file."""

    root: str  # the prefix of the network's keys
    inside: State  # without that prefix
    beside: State


def plain_key(key: str) -> str:
    """Return a key without what DataParallel, weight averaging and torch.compile add.

    Example:
        >>> plain_key("module.net._orig_mod.fc.weight")
        'net.fc.weight'
    """
    return re.sub(r"(?<![^.])((module|_orig_mod)\.)+", "", key)


def flatten(content: object, prefix: str = "") -> State:
    """Return the tensors of all state dicts in a file, each under its path with dots, without an optimiser's."""
    if isinstance(content, list | tuple):
        content = {index: part for index, part in enumerate(content) if isinstance(part, Mapping)}
    if not isinstance(content, Mapping) or "param_groups" in content:
        return {}
    if {"current_model_state", "state_dict"} <= content.keys():  # as Lightning's WeightAveraging saves
        content = {"model": content["current_model_state"], "averaged": content["state_dict"]}
    if any(isinstance(value, np.ndarray) and str(key).rpartition(".")[2] == "weight" for key, value in content.items()):
        content = {key: torch.tensor(value) if _is_numeric(value) else value for key, value in content.items()}
    # A tensor among other values, such as the best accuracy, is no weight. A weight's name has a dot, or neighbours do.
    is_state = all(isinstance(value, Tensor) for value in content.values()) or any(
        isinstance(value, Tensor) and "." in str(key) for key, value in content.items()
    )
    tensors = {}
    for key, value in content.items():
        if isinstance(value, Tensor):
            if is_state:
                tensors[plain_key(f"{prefix}{key}")] = value
        elif key == _LISTED and isinstance(value, list):
            tensors |= flatten(dict(enumerate(value)), f"{prefix}{key}.")
        elif not _TRAINING_ENTRIES.search(str(key)):
            tensors |= flatten(value, f"{prefix}{key}.")
    return tensors


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub"


def with_listed_average_named(tensors: State, choice: str | None) -> State:
    """Give averaged parameters that are only a list the names of the plain ones, which are in the same order."""
    listed = {key: value for key, value in tensors.items() if re.search(rf"{_LISTED}\.\d+$", key)}
    if not listed:
        return tensors
    plain = {key: value for key, value in tensors.items() if key not in listed}
    parameters = [key for key in without_bookkeeping(plain, {}) if ".running_" not in key]
    if [plain[key].shape for key in parameters] != [value.shape for value in listed.values()]:
        require(
            choice is not None and not _AVERAGED.search(choice),
            f"its averaged weights ({_LISTED}) have no names, and do not match the plain ones one by one. Read the "
            "plain ones with --weights model, or copy the average into the model and save its state dict.",
        )
        return plain
    prefix = next(iter(listed)).rpartition(".")[0]
    return plain | {f"{prefix}.{key}": value for key, value in zip(parameters, listed.values(), strict=True)}


def roots(tensors: State, keys: Collection[str]) -> list[str]:
    """Return the prefixes under which most of `keys` are found: one for each copy of the network."""
    wanted = set(keys)
    hits: Counter[str] = Counter()
    for key in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        hits.update(key[:start] for start in starts if key[start:] in wanted)
    found = [root for root, count in hits.items() if count > max(hits.values()) / 2]
    # A part of a network can have the same names as the whole.
    return [
        root
        for root in found
        if _AVERAGED.search(root) or not any(root.startswith(other) and hits[other] > hits[root] for other in found)
    ]


def locate(tensors: State, found: list[str], choice: str | None) -> Located:
    """Return the copy of a network that `choice` names, of those whose prefixes are `found`."""
    root = _choose(found, choice)
    scopes = _scopes(found)
    own, is_averaged = scopes[root], bool(_AVERAGED.search(root))
    unlike = [scopes[other] for other in found if bool(_AVERAGED.search(other)) != is_averaged]
    kept = {}
    for key, value in tensors.items():
        scope = prefix_of(key, scopes.values())
        if scope == own or (scope is None and not (unlike and bool(_AVERAGED.search(key)) != is_averaged)):
            kept[key] = value
        elif is_averaged and scope is not None and unlike == [scope] and not key.endswith(("weight", "bias")):
            # An average often has only the parameters, and is used with the plain model's buffers.
            kept.setdefault(own + key.removeprefix(scope), value)
    inside = {key.removeprefix(root): value for key, value in kept.items() if key.startswith(root)}
    return Located(root, inside, {key: value for key, value in kept.items() if not key.startswith(root)})


def prefix_of(key: str, prefixes: Collection[str]) -> str | None:
    """Return the longest of `prefixes` that a key begins with, if any."""
    return max((prefix for prefix in prefixes if key.startswith(prefix)), key=len, default=None)


def _scopes(found: list[str]) -> dict[str, str]:
    """Return the prefix of each copy's whole model, whose head may lie beside the backbone.

    Example:
        >>> _scopes(["model.backbone.", "ema.backbone."])
        {'model.backbone.': 'model.', 'ema.backbone.': 'ema.'}
    """
    paths = [root.split(".")[:-1] for root in found]
    while all(paths) and len({path[-1] for path in paths}) == 1:
        paths = [path[:-1] for path in paths]
    return {root: ".".join([*path, ""]) for root, path in zip(found, paths, strict=True)}


def _choose(found: list[str], choice: str | None) -> str:
    """Return the prefix that `choice` names: whole, by a part, or as the averaged or the plain one."""
    names = {root: root.removesuffix(".") or "model" for root in found}
    listing = ", ".join(names.values())
    if choice is None:
        require(
            len(found) == 1,
            f"it holds {len(found)} sets of weights ({listing}). Choose one, as with --weights {names[found[-1]]}",
        )
        return found[0]
    wanted = choice.strip().lower()
    alike = [root for root in found if bool(_AVERAGED.search(root)) == bool(_AVERAGED.search(wanted))]
    for matches in (
        [root for root in found if names[root].lower() == wanted],
        [root for root in alike if wanted in names[root].lower().split(".")],
        alike if _AVERAGED.fullmatch(wanted) or wanted in ("model", "plain", "raw") else [],
    ):
        if len(matches) == 1:
            return matches[0]
    raise InputError(f"--weights {choice} names no one set of its weights, which are: {listing}")


def without_bookkeeping(rest: State, beside: State) -> State:
    """Return what could take part in a prediction, of what is left over inside a network and what lies beside it."""
    # A vector beside a network is as a rule a loss's class weights, unless its name says otherwise.
    beside = {key: value for key, value in beside.items() if value.ndim > 1 or _ACTS_ON_OUTPUT.search(key)}
    return {key: value for key, value in (rest | beside).items() if not _BOOKKEEPING.search(key)}


def shapes(state: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Return each tensor's shape, leaving out BatchNorm's step counters, which old files lack."""
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    return {key: tuple(value.shape) for key, value in tensors.items() if not key.endswith("num_batches_tracked")}


def some(keys: Collection[str]) -> str:
    """List the first few keys, for a message."""
    return "; ".join([*keys][:3]) + ("; ..." if len(keys) > 3 else "")


def load_exactly(module: nn.Module, state: State) -> None:
    """Load a state dict. A missing, unexplained, misshapen or non-finite weight is an error."""
    wanted, given = shapes(module.state_dict()), shapes(state)
    faults = {
        "weights are missing": [key for key in wanted if key not in given],
        "weights are unexplained": [key for key in given if key not in wanted and not _SIDE_HEADS.search(key)],
        "weights have the wrong shape": [
            f"{key} is {given[key]}, not {shape}" for key, shape in wanted.items() if given.get(key, shape) != shape
        ],
        "weights hold NaN or infinity": [key for key in given if not state[key].isfinite().all()],
    }
    found = [f"{len(keys)} {fault} ({some(keys)})" for fault, keys in faults.items() if keys]
    require(not found, " and ".join(found))
    module.load_state_dict(state, strict=False)


def load_part(module: nn.Module, state: State) -> State:
    """Load all of a module's weights from a state dict with plain keys, and return the entries that are left."""
    own = {plain_key(key): key for key, value in module.state_dict().items() if isinstance(value, Tensor)}
    load_exactly(module, {own[key]: value for key, value in state.items() if key in own})
    return {key: value for key, value in state.items() if key not in own}


def stored_classes(content: object, count: int) -> list[str] | None:
    """Return the names of `count` outputs, in order, if a file's `content` has that many.

    Example:
        >>> stored_classes({"hyper_parameters": {"class_to_idx": {"cat": 1, "dog": 0}}}, count=2)
        ['dog', 'cat']
    """
    entries = list(_entries(content, depth=3))
    found = (_in_order(value) for wanted in _CLASS_ENTRIES for key, value in entries if key == wanted)
    return next((names for names in found if len(names) == count), None)


def _entries(content: object, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(content, argparse.Namespace):
        content = vars(content)
    if isinstance(content, Mapping) and depth:
        yield from ((str(key).lower(), value) for key, value in content.items())
        for value in content.values():
            yield from _entries(value, depth - 1)


def _in_order(value: object) -> list[str]:
    """Return the names in a list, or in a dict from names to numbers or the reverse. Anything else gives none."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        is_by_name = all(isinstance(number, int | np.integer) for number in value.values())
        pairs = zip(value.values(), value, strict=True) if is_by_name else value.items()
        numbered = {str(number): name for number, name in pairs}
        value = [numbered.get(str(index)) for index in range(len(value))]
    names = value if isinstance(value, list | tuple) else []
    return [str(name) for name in names] if all(isinstance(name, str) for name in names) else []
