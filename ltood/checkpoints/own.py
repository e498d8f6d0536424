"""ltood's own checkpoint format."""

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ltood import files
from ltood.checkpoints import state
from ltood.checkpoints.foreign import custom
from ltood.checkpoints.foreign.reading import LoadOptions
from ltood.data.preprocessing import Preprocessing
from ltood.errors import InputError, require
from ltood.models import backbones
from ltood.models.classifier import Architecture, Classifier
from ltood.models.heads import HEADS
from ltood.provenance import Progress, Provenance
from ltood.results import FORMAT
from ltood.settings import recipe_of

PREFIX = "classifier."  # as in a Lightning checkpoint of a Method, so that one reader opens both

Checkpoint = dict[str, Any]


def entry(classifier: Classifier) -> dict[str, object]:
    """Return what a checkpoint holds under the key `ltood`."""
    return {"format": FORMAT, **classifier.describe()}


def write_torch(content: Checkpoint, path: Path) -> None:
    """Write a checkpoint whole, or leave the old file."""
    buffer = io.BytesIO()  # torch would turn a full disk into an obscure RuntimeError
    torch.save(content, buffer)
    files.write(path, buffer.getvalue())


def save_classifier(classifier: Classifier, path: str | os.PathLike[str]) -> None:
    weights = {PREFIX + key: value.cpu() for key, value in classifier.state_dict().items()}
    write_torch({"ltood": entry(classifier), "state_dict": weights}, Path(path))


class Description(NamedTuple):
    """All that a checkpoint says of its model besides the weights."""

    architecture: Architecture
    preprocessing: Preprocessing
    provenance: Provenance


def description_in(checkpoint: Checkpoint) -> Description:
    """Read a checkpoint's `ltood` entry, of any format, in today's shape."""
    try:
        stored = checkpoint["ltood"]
        require(stored["format"] <= FORMAT, f"it has format {stored['format']}, from a newer ltood; upgrade")
        require(
            stored["architecture"] is not None,
            "it was saved from a Classifier around your own modules, which it cannot build. "
            "Load its `state_dict` into such a Classifier in Python.",
        )
        architecture = Architecture(**stored["architecture"])
        preprocessing = Preprocessing(**stored["preprocessing"])
        provenance = Provenance(**{"class_counts": checkpoint.get("class_counts")} | stored["provenance"])
    except (KeyError, TypeError) as error:
        raise InputError(f"its description of the model is damaged ({error})") from error
    if stored["format"] == 1:
        preprocessing = replace(preprocessing, bits=16)  # it always scaled 16-bit files by their full range
        if "global_step" in checkpoint:
            provenance = replace(provenance, progress=Progress(steps=checkpoint["global_step"], planned_steps=None))
    if provenance.settings and provenance.settings.get("model.mirror") is False:
        provenance = with_mirror(provenance, False)
    return Description(architecture, preprocessing, provenance)


def with_mirror(provenance: Provenance, mirror: bool) -> Provenance:
    """Return the provenance of the same training, with the class predicted from two views or from one."""
    if provenance.settings is None:
        return replace(provenance, recipe=provenance.recipe and f"{provenance.recipe}, mirror {mirror}")
    settings = {key: value for key, value in provenance.settings.items() if key != "model.mirror"}
    settings |= {"model.mirror": True} if mirror else {}
    return replace(provenance, settings=settings, recipe=recipe_of(settings))


def build_described(
    description: Description, network: custom.Network | None = None, network_args: dict[str, Any] | None = None
) -> Classifier:
    """Build the model that a checkpoint describes, without its weights. Nothing is imported."""
    architecture, preprocessing, provenance = description
    advice = "a checkpoint never imports code. Pass its file with --plugin FILE (in Python, import it first)."
    is_custom = custom.ARGUMENTS in architecture.backbone_args
    is_known = is_custom or backbones.is_known(architecture.backbone)
    require(is_known, f"its backbone '{architecture.backbone}' is not registered, and {advice}")
    require(architecture.head in HEADS, f"its head '{architecture.head}' is not registered, and {advice}")
    if is_custom:
        classifier = Classifier.around(custom.rebuild(architecture, network, network_args), architecture, preprocessing)
    else:
        classifier = Classifier.build(architecture, preprocessing)
    require_same_code(architecture.code, classifier.own_code(factory_of(network)))
    classifier.provenance = provenance
    return classifier


def factory_of(network: custom.Network | None) -> object:
    """Return the function or class that `--network` names."""
    return custom.factory_of(network) if isinstance(network, str) else network


def require_same_code(recorded: dict[str, str], present: dict[str, str]) -> None:
    """Refuse to put weights into code that has been edited since they were saved."""
    edited = [name for name in recorded if present.get(name, recorded[name]) != recorded[name]]
    require(
        not edited,
        f"the code of {', '.join(edited)} has been edited since this model was saved, so it would be another model. "
        "Restore that code, or make a new run with it.",
    )


def read_own(content: object, request: LoadOptions, network: custom.Network | None) -> Classifier:
    """Return the model in one of ltood's own checkpoints."""
    require(isinstance(content, dict) and {"ltood", "state_dict"} <= content.keys(), "it is not ltood's own checkpoint")
    assert isinstance(content, dict)
    require(request.format in (None, "ltood"), f"it is ltood's own checkpoint, not {request.format}'s")
    request.refuse_others("it records its own backbone and preprocessing", *(["network_args"] if network else []))
    with torch.random.fork_rng(devices=[]):
        classifier = build_described(description_in(content), network, request.network_args)
    own = {key.removeprefix(PREFIX): value for key, value in content["state_dict"].items() if key.startswith(PREFIX)}
    state.load_exactly(classifier, own)
    return classifier.eval()
