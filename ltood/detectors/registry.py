"""Detectors by name, and the configs that choose them."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import isfinite
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ltood import plugins
from ltood.detectors.base import Detector, ImageDetector, Params, named_arguments
from ltood.errors import InputError, require, unknown

DEFAULT = ("fusion", "hpm", "encore", "encore_centred", "energy", "msp", "mahalanobis", "rp_md", "hc_md")
# Each belongs to one method's head. A model that has such a head gets it without asking, and `all` leaves it out.
OF_A_METHOD = ("native", "godin", "guarded_odds")

DetectorsConfig = str | Sequence[str | Mapping[str, Any]]
Kind = TypeVar("Kind", bound=type[Detector])

_REGISTRY: dict[str, type[Detector]] = {}
_RESERVED = {"label", "head_weight", "head_bias", "name", *dir(Detector())}


def register_detector(kind: Kind) -> Kind:
    """Make a subclass of `Detector` known by its `name`, in configs and saved files. It is a class decorator."""
    require(
        isinstance(kind, type) and issubclass(kind, Detector),
        f"register_detector takes a subclass of ltood.Detector, not {kind!r}",
    )
    _check_class(kind)
    earlier = _REGISTRY.get(kind.name, kind)
    require(
        earlier.__qualname__ == kind.__qualname__ and source_file(earlier) == source_file(kind),
        f"The name '{kind.name}' of {kind.__name__} is taken by {earlier.__name__} in {source_file(earlier)}; "
        "give it a name of its own",
    )
    _REGISTRY[kind.name] = kind
    return kind


def _check_class(kind: type[Detector]) -> None:
    """Refuse a class that could not be configured, fitted or run."""
    name = getattr(kind, "name", None)
    require(
        isinstance(name, str) and re.fullmatch("[a-z][a-z0-9_]*", name) and name != "all",
        f"{kind.__name__} needs a `name` of a-z, 0-9 and _ that starts with a letter and is not 'all'; it has {name!r}",
    )
    if issubclass(kind, ImageDetector):
        require(kind.score_images is not ImageDetector.score_images, f"{kind.__name__} needs a `score_images` method")
        require(
            kind.fit_images is ImageDetector.fit_images, f"{kind.__name__} must define `learn_images`, not `fit_images`"
        )
    else:
        require(kind.forward is not Detector.forward, f"{kind.__name__} needs a `forward` method")
        require(kind.fit is Detector.fit, f"{kind.__name__} must define `learn`, not `fit`")
        require(
            kind.reads and not isinstance(kind.reads, str),
            f"{kind.__name__} must say which outputs it reads, as a tuple such as `reads = ('features',)`",
        )
    parameters = named_arguments(kind.__init__)
    for key in parameters:
        require(key not in _RESERVED, f"{kind.__name__} cannot have a parameter `{key}`: ltood uses that name")
    for key in kind.sweep:
        require(
            key in parameters,
            f"{kind.__name__} sweeps `{key}`, which is no parameter of it; declare one as in `{key}: int = 1`",
        )


def source_file(kind: type) -> str:
    """Return the file that defines a class; for one from a notebook or a prompt, the name of its module."""
    try:
        return str(Path(inspect.getfile(kind)).resolve())
    except (TypeError, OSError):
        return kind.__module__


def find_detector(name: str) -> type[Detector] | None:
    if name not in _REGISTRY:
        plugins.load_installed()
    return _REGISTRY.get(name)


def list_detectors() -> list[str]:
    """Return the names that `all` stands for, plug-ins included, with the defaults first."""
    plugins.load_installed()
    return [*DEFAULT, *sorted(_REGISTRY.keys() - {*DEFAULT, *OF_A_METHOD})]


def create_detector(name: str, **params: object) -> Detector:
    """Return an unfitted detector. Unknown names and parameters, and values of a wrong type, raise `InputError`.

    >>> create_detector("energy", temperature=2).params
    {'temperature': 2.0}
    """
    kind = find_detector(str(name).strip().lower())
    if kind is None:
        cause = unknown("detector", name, [*list_detectors(), *OF_A_METHOD])
        raise InputError(f"{cause} A detector of your own needs --plugin FILE.")
    arguments = named_arguments(kind.__init__)
    for key in params:
        if key not in arguments:
            raise unknown(f"parameter of {kind.name}", key, arguments)
    types = {key: argument.annotation for key, argument in arguments.items()}
    with suppress(NameError):  # an annotation that only a type checker can resolve
        types |= get_type_hints(kind.__init__)
    try:
        for key, argument in arguments.items():
            require(key in params or argument.default is not argument.empty, f"{key} has no default, so set it")
        return kind(**{key: _typed(key, value, types[key]) for key, value in params.items()})
    except InputError as error:
        raise InputError(f"Detector {kind.name}: {error}") from error


def _typed(key: str, value: object, annotation: object) -> object:
    """Return `value`, checked against an annotation of numbers, strings and None. The detector checks other types."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if get_origin(annotation) is Literal:
        require(value in get_args(annotation), f"{key} must be one of {get_args(annotation)}, not {value!r}")
        return value
    allowed = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if not set(allowed) <= {int, float, bool, str, NoneType}:
        return value
    if type(value) is int and float in allowed and int not in allowed:
        value = float(value)
    fits = type(value) in allowed and (type(value) is not float or isfinite(value))
    require(fits, f"{key} must be {allowed[0].__name__}, not {value!r}")
    return value


def open_sweep(config: Mapping[str, Any]) -> dict[str, Sequence[object]]:
    """Return what tuning may try for a detector's config: its sweep, less the parameters that the config settles.

    >>> list(open_sweep({"name": "encore", "dim": 20}))
    ['lam']
    """
    detector = create_detector(**config)
    idle = {other for key, other in detector.replaces.items() if config.get(key) is not None}
    return {key: values for key, values in detector.sweep.items() if key not in config and key not in idle}


def parse_detectors(config: DetectorsConfig) -> dict[str, Params]:
    """Check a choice of detectors, and return each one's arguments for `create_detector` by its label.

    The choice is `all`, or names and `{name: ..., parameter: ...}` entries.
    An entry's `label` tells apart two settings of one detector; it defaults to the name.

    >>> parse_detectors(["msp", {"name": "knn", "k": 50, "label": "knn50"}])
    {'msp': {'name': 'msp'}, 'knn50': {'name': 'knn', 'k': 50}}
    """
    entries = config.split(",") if isinstance(config, str) else config
    chosen: dict[str, Params] = {}
    everything = False
    for entry in entries:
        if isinstance(entry, str) and entry.strip().lower() == "all":
            everything = True
            continue
        params = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
        require("name" in params, f"The detector entry {entry} needs a `name`")
        label = params.pop("label", None)
        params["name"] = create_detector(**params).name
        label = str(label or params["name"])
        require(label.isidentifier() and label.isascii(), f"The detector label '{label}' may hold a-z, 0-9 and _")
        require(label == params["name"] or label not in _REGISTRY, f"The label '{label}' is another detector's name")
        require(label not in chosen, f"The detector '{label}' is listed twice; give one of them a `label`")
        chosen[label] = params
    if everything:
        chosen = {name: {"name": name} for name in list_detectors()} | chosen
    require(chosen, "No detector is chosen")
    return chosen
