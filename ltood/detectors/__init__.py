"""Post-hoc scores over tensors. To add one, write its class and list it in `_CLASSES`."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from math import isfinite
from typing import Any, get_args

from ltood.detectors import head, logits, mahalanobis, perturbation, shaping, subspace
from ltood.detectors.base import Detector, ImageDetector, NotApplicable
from ltood.detectors.fusion import Fusion
from ltood.detectors.gram import Gram
from ltood.detectors.knn import KNN
from ltood.detectors.openmax import OpenMax
from ltood.errors import InputError, require, unknown

__all__ = ["Detector", "ImageDetector", "NotApplicable", "create_detector", "list_detectors", "parse_detectors"]

_CLASSES: tuple[type[Detector], ...] = (
    Fusion, mahalanobis.HPM, subspace.ENCORE, logits.Energy, logits.MSP,
    mahalanobis.PerClass, mahalanobis.RawPooled, mahalanobis.SpherePerClass, mahalanobis.MDS, mahalanobis.RMDS,
    KNN, logits.MaxLogit, logits.GEN, logits.GradNorm,
    shaping.ReAct, shaping.AshP, shaping.AshB, shaping.AshS, shaping.Scale, shaping.DICE,
    subspace.ViM, subspace.NECO, subspace.CoP, subspace.CoRP, head.FDBD, head.DML, head.NCI, OpenMax,
    perturbation.ODIN, Gram,
)  # fmt: skip
# These belong to one method's head. A model that has one gets it without asking.
_OF_A_METHOD: tuple[type[Detector], ...] = (logits.Native, perturbation.GODIN)
_REGISTRY = {kind.name: kind for kind in _CLASSES + _OF_A_METHOD}

PAPER_SIX = ("energy", "msp", "mahalanobis", "rp_md", "hc_md", "hpm")
DEFAULT = ("fusion", "hpm", "encore", "energy", "msp", "mahalanobis", "rp_md", "hc_md")

DetectorsConfig = str | Sequence[str | Mapping[str, Any]]


def list_detectors() -> list[str]:
    return [kind.name for kind in _CLASSES]


def create_detector(name: str, **params: Any) -> Detector:
    kind = _REGISTRY.get(str(name).strip().lower())
    if kind is None:
        raise unknown("detector", name, _REGISTRY)
    types = {field.name: field.type for field in fields(kind)}
    for key in params:
        if key not in types:
            raise unknown(f"parameter of {kind.name}", key, types)
    try:
        return kind(**{key: _typed(key, value, types[key]) for key, value in params.items()})
    except InputError as error:
        raise InputError(f"Detector {kind.name}: {error}") from error


def _typed(key: str, value: Any, annotation: Any) -> Any:
    allowed = get_args(annotation) or (annotation,)
    if value is None and type(None) in allowed:
        return None
    value = value.item() if hasattr(value, "item") else value
    if float in allowed and type(value) in (int, float) and isfinite(value):
        return float(value)
    require(type(value) in allowed and type(value) is not float, f"{key} must be {allowed[0].__name__}, not {value!r}")
    return value


def parse_detectors(config: DetectorsConfig) -> dict[str, dict[str, Any]]:
    """`all`, or names and `{name: ..., parameter: ...}` entries, checked, as keyword arguments by label.

    An entry's `label` tells apart two settings of one detector; it defaults to the name.
    """
    entries = config.split(",") if isinstance(config, str) else config
    chosen: dict[str, dict[str, Any]] = {}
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
