"""A finished run's model and detectors, checked to be the ones that its results are about."""

import json

from ltood.checkpoints.load import load_classifier
from ltood.detectors import Detector, load_detector
from ltood.errors import require, unknown
from ltood.features.network import model_id
from ltood.models.classifier import Classifier
from ltood.run.folder import RunFolder


def model_of(folder: RunFolder, network: str | None = None) -> Classifier:
    """`network` is the `FILE.py:NAME` that the run was evaluated with, if it was."""
    require(
        folder.model_file.exists(),
        f"{folder} has no {folder.model_file.name}. A run of a feature bank or of your own module has none.",
    )
    model = load_classifier(folder.model_file, network=network)
    require(
        model_id(model) == folder.results["model_id"],
        f"{folder.model_file} is not the model that this run's detectors and thresholds were fitted to. Put the "
        "original back, or evaluate this one into a new folder.",
    )
    return model


def detector_of(folder: RunFolder, label: str) -> Detector:
    results, file = folder.results, folder.detector_file(label)
    if label not in results["detectors"]:
        raise unknown(f"detector of {folder}", label, results["detectors"])
    require(file.exists(), f"{file} is missing; a very large detector is not saved, so choose another")
    detector, record = load_detector(file), results["detectors"][label]
    params = json.loads(json.dumps(detector.params))
    is_recorded = detector.name == record["name"] and all(params.get(k) == v for k, v in record["params"].items())
    require(
        is_recorded and detector.fitted_to in (None, results["model_id"]),
        f"{file} is not the detector that this run fitted to its model, so the threshold does not hold for it",
    )
    return detector
