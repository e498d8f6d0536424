"""`load_classifier` for anybody's checkpoint."""

import os
from pathlib import Path

import torch
from torch import nn

from ltood.checkpoints import weightfiles
from ltood.checkpoints.batchnorm import checks
from ltood.checkpoints.foreign import baselines, custom
from ltood.checkpoints.foreign.dispatch import read_foreign
from ltood.checkpoints.foreign.last_layer import HeadChoice
from ltood.checkpoints.foreign.reading import LoadOptions, with_provenance
from ltood.checkpoints.own import read_own
from ltood.checkpoints.state import stored_classes
from ltood.data.preprocessing import Preprocessing
from ltood.errors import InputError, require, unknown
from ltood.models import backbones, hub
from ltood.models.backbones import Arguments
from ltood.models.classifier import Classifier
from ltood.runtime.downloads import public_url

FORMATS = ("ltood", *baselines.LAYOUTS, "timm", "torchvision", "transformers")


def load_classifier(
    path: str | os.PathLike[str] | nn.Module,
    format: str | None = None,
    *,
    backbone: str | None = None,
    preprocessing: Arguments | Preprocessing | str | None = None,
    sha256: str | None = None,
    weights: str | None = None,
    network: custom.Network | None = None,
    network_args: Arguments | None = None,
    head: str | os.PathLike[str] | Arguments | None = None,
    stem: str | None = None,
    images: checks.Images | None = None,
) -> Classifier:
    """Load anybody's checkpoint as a model in eval mode. No code is run but that which `network` names.

    Args:
        path: A file, a folder, a URL, the name of a timm or Hugging Face model, or a module from normalised images to
            logits, which is copied.
        format: One of `FORMATS`; needed only where the keys leave a doubt.
        backbone: The name of the backbone that a plain state dict belongs to.
        preprocessing: The fields of `Preprocessing` that differ from the format's, or "auto" to choose the
            normalisation from `images`. In a dict, `mean="auto"` does that too, and `check=False` turns off the checks.
        sha256: The file's checksum.
        weights: Which copy of the weights to read from a file that has several, such as "ema".
        network: Your own network, as "nets.py:NAME", or as a function or class that builds it.
        network_args: The arguments of `network`, or of `backbone`.
        head: The last layer, where the file leaves a doubt: its file, name or kind, or a dict of `file`, `name`,
            `kind` and `scale`.
        stem: A ResNet's stem, one of `backbones.STEMS`.
        images: Some of the training images, against which the normalisation is ranked and checked: PIL images, uint8
            (N, 3, S, S), or a function from a `Preprocessing` to such a tensor.

    Example:
        >>> module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 32), nn.ReLU(), nn.Linear(32, 5))
        >>> model = load_classifier(module, preprocessing={"size": 8, "mean": (0, 0, 0), "std": (1, 1, 1)})
        >>> model(torch.zeros(2, 3, 8, 8, dtype=torch.uint8)).features.shape
        torch.Size([2, 32])
    """
    asked = LoadOptions(
        format=_known_format(format),
        backbone=backbone and backbones.canonical_name(backbone),
        weights=weights,
        head=HeadChoice.parse(head),
        stem=stem and stem.strip().lower(),
        network_args=dict(network_args or {}),
        **_preprocessing_fields(preprocessing),
    )
    if isinstance(path, Classifier):
        asked.refuse_others("A Classifier has its own backbone and preprocessing")
        return path.eval()
    if isinstance(path, nn.Module):
        source, content, network = custom.name_of(path), None, path
    else:
        source, content = _open(os.fspath(path), sha256, has_network=network is not None)
    shown = public_url(source) if weightfiles.is_url(source) else source
    try:
        if asked.format == "ltood" or (isinstance(content, dict) and "ltood" in content):
            return read_own(content, asked, network)
        with torch.random.fork_rng(devices=[]):  # building draws initial weights
            reading = read_foreign(source, content, asked, network)
        model, classes = reading.classifier, reading.classes
        require(
            classes is None or len(classes) == model.num_classes,
            f"it has {model.num_classes} outputs, but its config.json names {len(classes or [])} classes",
        )
        found = checks.settle(reading, asked, images)
    except InputError as error:
        raise InputError(f"{shown}: {error}") from error
    if content is None and backbones.is_timms(source):
        shown = f"timm's pretrained {source}"
    for stored in (asked.head.read_file(), content):
        classes = classes or stored_classes(stored, model.num_classes)
    return with_provenance(model, method=reading.method, source=shown, classes=classes, evidence=found).eval()


def _known_format(format: str | None) -> str | None:
    format = format and format.strip().lower()
    if format and format not in FORMATS:
        raise unknown("checkpoint format", format, FORMATS)
    return format or None


def _preprocessing_fields(preprocessing: Arguments | Preprocessing | str | None) -> Arguments:
    """Check `preprocessing`, and return the fields of LoadOptions that it gives."""
    if isinstance(preprocessing, str):
        require(
            preprocessing.strip().lower() == "auto",
            f"--preprocessing is auto, or such as '{{mean: [...], std: [...], size: 32}}'; not '{preprocessing}'",
        )
        return {"auto": True}
    given = dict(vars(preprocessing) if isinstance(preprocessing, Preprocessing) else preprocessing or {})
    check = given.pop("check", True)
    require(isinstance(check, bool), f"check must be true or false, not {check!r}")
    automatic = [key for key in ("mean", "std") if isinstance(given.get(key), str) and given[key].lower() == "auto"]
    overrides = {key: value for key, value in given.items() if key not in automatic}
    require(not automatic or not {"mean", "std"} & overrides.keys(), "auto chooses mean and std together")
    for key in overrides.keys() & {"mean", "std"}:
        if isinstance(overrides[key], list | tuple) and len(overrides[key]) == 1:  # for all channels, as in torchvision
            overrides[key] = [*overrides[key]] * 3
    Preprocessing(8).changed(overrides)
    return {"overrides": overrides, "auto": bool(automatic), "check": check}


def _open(source: str, sha256: str | None, has_network: bool) -> tuple[str, object]:
    """Return where a checkpoint is, and what it holds. A model that its own library has to load holds None."""
    if weightfiles.is_url(source):
        return source, weightfiles.download_weights(source, sha256)
    path = Path(source).expanduser()
    if not path.exists() and not source.lower().endswith(weightfiles.SUFFIXES):
        name = backbones.canonical_name(source)
        if backbones.is_timms(name) or (hub.is_hub_name(name) and not Path(name).parent.is_dir()):
            require(not sha256, f"--sha256 is for a file, and {name} is a model's name")
            return name, None
    if sha256 and path.exists():
        weightfiles.check_sha256(weightfiles.file_in(path) if path.is_dir() else path, sha256)
    folder = path.parent if path.name in weightfiles.HUB_NAMES else path
    if not has_network and _is_transformers_folder(folder):
        return str(folder), None
    file = weightfiles.file_in(path) if path.is_dir() else path
    return str(file), weightfiles.read_weights(file)


def _is_transformers_folder(folder: Path) -> bool:
    names = [*weightfiles.HUB_NAMES, *(f"{name}.index.json" for name in weightfiles.HUB_NAMES)]  # whole, or in shards
    is_hub_layout = (folder / "config.json").is_file() and any((folder / name).is_file() for name in names)
    return is_hub_layout and hub.is_transformers(hub.read_config(str(folder)))
