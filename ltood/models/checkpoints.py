"""`load_classifier` for anybody's checkpoint, and ltood's own format."""

import io
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import timm
import torch

from ltood import files
from ltood.errors import InputError, require, unknown
from ltood.models import baselines, stock, weightfiles
from ltood.models.classifier import Architecture, Classifier
from ltood.models.provenance import Progress, Provenance
from ltood.models.state import load_exactly, unwrap
from ltood.preprocessing import Preprocessing

FORMAT = 2
FORMATS = ("ltood", *baselines.LAYOUTS, "timm", "torchvision")
PREFIX = "classifier."  # as in a Lightning checkpoint of a Method, so that one reader opens both


def entry(classifier: Classifier) -> dict[str, Any]:
    """What a checkpoint holds under the key `ltood`."""
    return {"format": FORMAT, **classifier.describe()}


def write_torch(content: Any, path: Path) -> None:
    buffer = io.BytesIO()  # torch would turn a full disk into an obscure RuntimeError
    torch.save(content, buffer)
    files.write(path, buffer.getvalue())


def save_classifier(classifier: Classifier, path: str | os.PathLike[str]) -> None:
    state = {PREFIX + key: value.cpu() for key, value in classifier.state_dict().items()}
    write_torch({"ltood": entry(classifier), "state_dict": state}, Path(path))


def load_classifier(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    backbone: str | None = None,
    preprocessing: dict[str, Any] | None = None,
    sha256: str | None = None,
) -> Classifier:
    """A model in eval mode, from a file, a run's folder, a URL or the name of a pretrained timm model.

    Args:
        format: One of `FORMATS`; needed only where the keys leave a doubt.
        backbone: The timm or torchvision model that a plain state dict belongs to.
        preprocessing: Fields of `Preprocessing` that differ from the format's.
        sha256: The file's checksum.
    """
    source, overrides = os.fspath(path), dict(preprocessing or {})
    format = format and format.strip().lower()
    if format and format not in FORMATS:
        raise unknown("checkpoint format", format, FORMATS)
    for key in overrides.keys() - (known := [field.name for field in fields(Preprocessing)]):
        raise unknown("key of preprocessing", key, known)
    file, config = Path(source).expanduser(), None
    if source.startswith(("http://", "https://")):
        content, source = weightfiles.download_weights(source, sha256), weightfiles.public_url(source)
    elif not file.exists() and _is_timm_name(source):
        name = source.removeprefix("timm:").removeprefix("timm/")
        return _described(stock.read_pretrained(name, overrides), name, f"timm's pretrained {name}")
    else:
        file = file / "model.ckpt" if file.is_dir() else file
        content, config = weightfiles.read_weights(file), stock.hub_config(file)
        if sha256:
            weightfiles.check_sha256(file, sha256)
    try:
        if format == "ltood" or (isinstance(content, dict) and "ltood" in content):
            require(format in (None, "ltood"), f"it is ltood's own checkpoint, not {format}'s")
            require(not overrides and not backbone, "it records its own backbone and preprocessing")
            return _read_own(content)
        state = unwrap(content)
        format = format or _recognise(state, backbone, config)
        if format in baselines.LAYOUTS:
            marked = [name for name in baselines.candidates(state) if baselines.LAYOUTS.get(name)]
            has_marker = any(layout.marker in state for layout in baselines.LAYOUTS.values())
            require(not has_marker or format in marked, f"its keys are those of {' or '.join(marked)}, not {format}")
            classifier = baselines.read_baseline(state, format, overrides)
        else:
            classifier = stock.read_stock(state, format, backbone, overrides, config)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    return _described(classifier, format, source)


def _is_timm_name(source: str) -> bool:
    is_file_name = source.lower().endswith((".pth", ".pt", ".ckpt", ".safetensors", ".bin", ".param", ".tar"))
    return source.startswith("timm:") or (not is_file_name and timm.is_model(source.removeprefix("timm/")))


def _recognise(state: Any, backbone: str | None, config: dict[str, Any] | None) -> str:
    if backbone or config:
        return "torchvision" if backbone and backbone.startswith("torchvision/") else "timm"
    found = baselines.candidates(state) or stock.libraries_with(state)
    require(found, f"its keys ({', '.join(list(state)[:3])}, ...) fit no known format; name the model with --backbone")
    differ = "the head that was trained (linear or aux_linear)" if "pascl_aux" in found else "preprocessing"
    require(len(found) == 1, f"its keys fit {' and '.join(found)}, which differ in {differ}. Choose with --format.")
    return found[0]


def _described(classifier: Classifier, method: str, source: str) -> Classifier:
    classifier.provenance = replace(classifier.provenance, method=method, source=source)
    return classifier.eval()


def classifier_from_entry(entry: dict[str, Any]) -> Classifier:
    """The model that a checkpoint's `ltood` entry describes, built but without its weights."""
    try:
        require(entry["format"] <= FORMAT, f"it has format {entry['format']}, from a newer ltood; upgrade")
        preprocessing = Preprocessing(**entry["preprocessing"])
        if entry["format"] == 1:  # which always scaled 16-bit files by their full range
            preprocessing = replace(preprocessing, bits=16)
        classifier = Classifier.build(Architecture(**entry["architecture"]), preprocessing)
        classifier.provenance = Provenance(**entry["provenance"])
    except (KeyError, TypeError) as error:
        raise InputError(f"its description of the model is damaged ({error})") from error
    return classifier


def _read_own(content: Any) -> Classifier:
    require(isinstance(content, dict) and {"ltood", "state_dict"} <= content.keys(), "it is not ltood's own checkpoint")
    classifier = classifier_from_entry(content["ltood"])
    if content["ltood"]["format"] == 1 and "global_step" in content:
        progress = Progress(steps=content["global_step"], planned_steps=None)
        classifier.provenance = replace(classifier.provenance, progress=progress)
    state = {k.removeprefix(PREFIX): v for k, v in content["state_dict"].items() if k.startswith(PREFIX)}
    load_exactly(classifier, state)
    return classifier.eval()
