"""A fitted detector as a safetensors file. Loading one runs and imports nothing that the file names.

The tensors are the buffers and parameters, by their dotted paths. The metadata's `ltood` entry is JSON that describes
the detector and, under `modules`, each of its sub-modules. Plain attributes are kept as Python literals.
"""

import ast
import json
import os
import pickle
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ltood import files
from ltood.detectors.base import Detector
from ltood.detectors.isolation import is_built_in
from ltood.detectors.registry import create_detector, find_detector, source_file
from ltood.detectors.scores.mahalanobis import BLOCK
from ltood.errors import InputError, require

Description = dict[str, Any]  # of one module, as JSON

FORMAT = 2
# Attributes that hold no plain state, or state that is saved in another way.
_MACHINERY = {*vars(nn.Module()), "config", "fitted_to", "_is_fresh"}


def save_detector(detector: Detector, path: str | os.PathLike[str], fitted_to: str | None = None) -> None:
    """Save a fitted detector, or raise `InputError` if any of its state could not be loaded again.

    Args:
        fitted_to: The id of the model whose outputs it was fitted to; by default the detector's own `fitted_to`.
    """
    files.write(Path(path), detector_bytes(detector, fitted_to))


def detector_bytes(detector: Detector, fitted_to: str | None = None) -> bytes:
    """Return the content of the file that `save_detector` writes."""
    require(detector.width is not None, f"Fit {detector.name} before saving it")
    tensors: dict[str, Tensor] = {}
    try:
        about = _describe(detector, None, "", tensors)
    except InputError as error:
        raise InputError(f"Detector {detector.name} cannot be saved: {error}") from error
    about |= {"format": FORMAT, "fitted_to": fitted_to or detector.fitted_to}
    return safetensors.torch.save(tensors, {"ltood": json.dumps(about)})


def _describe(module: nn.Module, fresh: nn.Module | None, prefix: str, tensors: dict[str, Tensor]) -> Description:
    """Describe `module` and add its tensors to `tensors`. `fresh` is what its parent's constructor makes for it."""
    kind = type(module)
    about: Description = {}
    if isinstance(module, Detector) and (find_detector(getattr(kind, "name", "")) is kind or type(fresh) is not kind):
        about = _identify(module, prefix)
        fresh = kind(**module.config)
    elif getattr(nn, kind.__name__, None) is kind:
        about = {"layer": kind.__name__}
        fresh = None
    else:
        require(
            type(fresh) is kind,
            f"`{prefix[:-1]}` is a {kind.__name__}, which loading could not rebuild. Make it in the constructor, "
            "or build it from the layers of torch.nn",
        )
    # nn.Module lists a tensor or sub-module that is None nowhere in public, so look at all its names.
    empty = [key for key in dir(module) if not hasattr(kind, key) and getattr(module, key) is None]
    plain = {key: value for key, value in vars(module).items() if key not in _MACHINERY} | dict.fromkeys(empty)
    made = vars(fresh) if fresh is not None else {}
    about["values"] = {
        key: _literal(value, prefix + key)
        for key, value in plain.items()
        if key != "fitted_to" and not (key in made and _is_unchanged(value, made[key]))
    }
    parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    about["parameters"] = list(parameters)
    about["buffers"] = list(buffers)
    for key, tensor in (parameters | buffers).items():
        tensors[prefix + key] = tensor.detach().cpu().contiguous().clone()  # safetensors refuses shared memory
    about["modules"] = {
        key: _describe(child, getattr(fresh, key, None), f"{prefix}{key}.", tensors)
        for key, child in module.named_modules(remove_duplicate=False)
        if key and "." not in key
    }
    return about


def _identify(detector: Detector, prefix: str) -> Description:
    kind = type(detector)
    known = find_detector(getattr(kind, "name", ""))
    require(
        known is not None and known.__qualname__ == kind.__qualname__,
        f"put @ltood.register_detector on {kind.__name__}, so that loading can find it by its name",
    )
    params = {key: _literal(value, prefix + key) for key, value in detector.config.items()}
    return {"name": detector.name, "params": params, "plugin": None if is_built_in(kind) else source_file(kind)}


def _is_unchanged(value: object, made: object) -> bool:
    """Whether an attribute is what the constructor gives anyway."""
    if isinstance(value, FunctionType) and isinstance(made, FunctionType):
        return value.__code__ is made.__code__
    try:
        return pickle.dumps(value) == pickle.dumps(made)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False


def _literal(value: object, name: str) -> str:
    with np.printoptions(legacy="1.25"):  # NumPy's numbers print as plain ones
        text = repr(value.item() if isinstance(value, np.generic) else value)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise InputError(
            f"`{name}` is a {type(value).__name__} whose content would be lost. State must be a tensor, "
            "a sub-module, or finite numbers and strings, which may be in lists and dicts"
        ) from None
    return text


def load_detector(path: str | os.PathLike[str]) -> Detector:
    """Load a fitted detector onto the CPU. A plug-in's class must have been registered already."""
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as stored:
            about = json.loads(stored.metadata()["ltood"])
            tensors = {key: stored.get_tensor(key).clone() for key in stored.keys()}  # noqa: SIM118
        require(about["format"] <= FORMAT, f"it has format {about['format']}, from a newer ltood; upgrade")
        if about["format"] == 1:
            about, tensors = _from_format1(about, tensors)
        detector = _rebuild(about, None, "", tensors)
        if not isinstance(detector, Detector):
            raise InputError("it holds no detector")
        detector.fitted_to = about["fitted_to"]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, SafetensorError, AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a saved detector ({error})") from error
    return detector.eval()


def _rebuild(about: Description, fresh: nn.Module | None, prefix: str, tensors: dict[str, Tensor]) -> nn.Module:
    """Make the module that `about` describes. `fresh` is what its parent's constructor put in its place."""
    module = fresh
    if "name" in about:
        if about["plugin"] and find_detector(about["name"]) is None:
            raise InputError(
                f"the detector '{about['name']}' is a plug-in that is not loaded. Pass `--plugin FILE`, or import that "
                f"file in Python. It came from {about['plugin']}"
            )
        params = {key: ast.literal_eval(text) for key, text in about["params"].items()}
        module = create_detector(about["name"], **params)
    elif "layer" in about:
        kind = getattr(nn, about["layer"])
        require(isinstance(kind, type) and issubclass(kind, nn.Module), f"torch.nn has no layer {about['layer']}")
        module = object.__new__(kind)
        nn.Module.__init__(module)
    if not isinstance(module, nn.Module):
        raise InputError(f"the detector's class no longer makes the sub-module `{prefix[:-1]}`")
    state = {key: ast.literal_eval(text) for key, text in about["values"].items()}
    for key in about["parameters"]:
        state[key] = nn.Parameter(tensors[prefix + key], requires_grad=False)
    for key in about["buffers"]:
        state[key] = nn.Buffer(tensors[prefix + key])
    for key, child in about["modules"].items():
        state[key] = _rebuild(child, getattr(module, key, None), f"{prefix}{key}.", tensors)
    for key, value in state.items():
        setattr(module, key, value)
    return module


def _from_format1(about: Description, tensors: dict[str, Tensor]) -> tuple[Description, dict[str, Tensor]]:
    """Bring the description and tensors of a format 1 file to the present format, with the same scores."""
    renamed = {"weight": "head_weight", "bias": "head_bias"}
    tensors = {renamed.get(key, key): tensor for key, tensor in tensors.items()}
    params = about["params"]
    values = {"width": about["width"], "derived": about["derived"]}
    if about["name"] == "fusion":
        params |= {"cosine_weight": 0.0, "by_class": False}
    if about["name"] in ("mahalanobis", "hc_md"):
        tensors["origin"] = tensors["means"].new_zeros(about["width"])
        values["first_columns"] = [0 for _ in range(0, len(tensors["basis"]), BLOCK)]
    return {
        "name": about["name"],
        "params": {key: repr(value) for key, value in params.items()},
        "plugin": None,
        "fitted_to": None,
        "values": {key: repr(value) for key, value in values.items()},
        "parameters": [],
        "buffers": list(tensors),
        "modules": {},
    }, tensors
