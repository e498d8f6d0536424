"""Detectors that version 0.1.0 saved, brought to the present format with the same scores."""

from typing import Any

from torch import Tensor

from ltood.detectors.scores import mahalanobis

_RENAMED = {"weight": "head_weight", "bias": "head_bias"}


def migrate(about: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A file's description and tensors, as `storage` writes them now."""
    tensors = {_RENAMED.get(key, key): tensor for key, tensor in tensors.items()}
    params = about["params"]
    values = {"width": about["width"], "derived": about["derived"]}
    if about["name"] == "fusion":
        params |= {"cosine_weight": 0.0, "by_class": False}
    if about["name"] in ("mahalanobis", "hc_md"):
        tensors["origin"] = tensors["means"].new_zeros(about["width"])
        values["first_columns"] = [0 for _ in range(0, len(tensors["basis"]), mahalanobis.BLOCK)]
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
