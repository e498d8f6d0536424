"""ltood's own checkpoint format."""

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ltood import files
from ltood.checkpoints import state
from ltood.checkpoints.foreign import custom
from ltood.checkpoints.foreign.reading import Request, with_provenance
from ltood.data.preprocessing import Preprocessing
from ltood.errors import InputError, require
from ltood.models import backbones
from ltood.models.classifier import Architecture, Classifier
from ltood.provenance import Progress, Provenance

FORMAT = 2
PREFIX = "classifier."  # as in a Lightning checkpoint of a Method, so that one reader opens both


def entry(classifier: Classifier) -> dict[str, Any]:
    """What a checkpoint holds under the key `ltood`."""
    return {"format": FORMAT, **classifier.describe()}


def write_torch(content: Any, path: Path) -> None:
    buffer = io.BytesIO()  # torch would turn a full disk into an obscure RuntimeError
    torch.save(content, buffer)
    files.write(path, buffer.getvalue())


def save_classifier(classifier: Classifier, path: str | os.PathLike[str]) -> None:
    weights = {PREFIX + key: value.cpu() for key, value in classifier.state_dict().items()}
    write_torch({"ltood": entry(classifier), "state_dict": weights}, Path(path))


def classifier_from_entry(
    entry: dict[str, Any], network: custom.Network | None = None, network_args: dict[str, Any] | None = None
) -> Classifier:
    """The model that a checkpoint's `ltood` entry describes, built but without its weights. It imports nothing."""
    try:
        require(entry["format"] <= FORMAT, f"it has format {entry['format']}, from a newer ltood; upgrade")
        require(
            entry["architecture"] is not None,
            "it was saved from a Classifier around your own modules, which it cannot build. "
            "Load its `state_dict` into such a Classifier in Python.",
        )
        architecture = Architecture(**entry["architecture"])
        preprocessing = Preprocessing(**entry["preprocessing"])
        provenance = Provenance(**entry["provenance"])
    except (KeyError, TypeError) as error:
        raise InputError(f"its description of the model is damaged ({error})") from error
    if entry["format"] == 1:  # which always scaled 16-bit files by their full range
        preprocessing = replace(preprocessing, bits=16)
    if custom.ARGUMENTS in architecture.backbone_args:
        classifier = Classifier.around(custom.rebuild(architecture, network, network_args), architecture, preprocessing)
    else:
        require(
            backbones.is_known(architecture.backbone),
            f"its backbone '{architecture.backbone}' is not registered, and a checkpoint never imports code. "
            "Pass the file that registers it with --plugin FILE (in Python, import it first).",
        )
        classifier = Classifier.build(architecture, preprocessing)
    classifier.provenance = provenance
    return classifier


def read_own(content: Any, request: Request, network: custom.Network | None) -> Classifier:
    require(isinstance(content, dict) and {"ltood", "state_dict"} <= content.keys(), "it is not ltood's own checkpoint")
    require(request.format in (None, "ltood"), f"it is ltood's own checkpoint, not {request.format}'s")
    request.refuse_others("it records its own backbone and preprocessing", *(["network_args"] if network else []))
    with torch.random.fork_rng(devices=[]):
        classifier = classifier_from_entry(content["ltood"], network, request.network_args)
    if content["ltood"]["format"] == 1 and "global_step" in content:
        with_provenance(classifier, progress=Progress(steps=content["global_step"], planned_steps=None))
    own = {key.removeprefix(PREFIX): value for key, value in content["state_dict"].items() if key.startswith(PREFIX)}
    state.load_exactly(classifier, own)
    return classifier.eval()
