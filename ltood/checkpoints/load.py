"""`load_classifier`: opening anybody's checkpoint, and deciding which reader it goes to."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ltood.checkpoints import state, weightfiles
from ltood.checkpoints.batchnorm import checks
from ltood.checkpoints.foreign import baselines, custom, families, libraries
from ltood.checkpoints.foreign.last_layer import OWN_NETWORK, HeadChoice
from ltood.checkpoints.foreign.reading import LoadOptions, Reading
from ltood.checkpoints.own import read_own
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
            reading = _read_foreign(source, content, asked, network)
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
        classes = classes or state.stored_classes(stored, model.num_classes)
    model.provenance = replace(model.provenance, method=reading.method, source=shown, classes=classes, evidence=found)
    return model.eval()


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


def _read_foreign(source: str, content: object, asked: LoadOptions, network: custom.Network | None) -> Reading:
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
    name, *others = [asked.format] if asked.format else baselines.candidates(located, network)
    differ = "the head that was trained (linear or aux_linear)" if "pascl_aux" in others else "preprocessing"
    require(
        not others, f"its keys fit {' and '.join([name, *others])}, which differ in {differ}. Choose with --format."
    )
    if name not in baselines.LAYOUTS:
        return libraries.read_named(tensors, libraries.named_resnet(network, name), asked)
    marked = baselines.marked(located, network)
    is_right = not marked or name in (*marked, baselines.PLAIN) or (marked == ["oe"] and name == "openood")
    require(is_right, f"its keys are those of {' or '.join(marked)}, not {name}")
    return baselines.read_baseline(located, network, name, asked)
