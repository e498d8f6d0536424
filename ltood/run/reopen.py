"""A finished run's model, detectors and data, checked to be the ones that its results are about."""

import json
from pathlib import Path

from ltood.checkpoints.foreign.custom import Network
from ltood.checkpoints.load import load_classifier
from ltood.data.splitting.make import Sources
from ltood.detectors import Detector, load_detector
from ltood.errors import require, unknown
from ltood.evaluation.score import code_of
from ltood.features.extractor import model_id
from ltood.models.classifier import Classifier
from ltood.run.folder import RunFolder


def model_of(folder: RunFolder, network: Network | None = None) -> Classifier:
    """Open a run's model. `network` is the user's own that it was evaluated with, if it was."""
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
    """Open one of a run's fitted detectors."""
    results, file = folder.results, folder.detector_file(label)
    if label not in results["detectors"]:
        raise unknown(f"detector of {folder}", label, results["detectors"])
    require(
        file.exists(),
        f"{file} is missing, so choose another. A detector is not saved if it is very large or its state is opaque",
    )
    detector, record = load_detector(file), results["detectors"][label]
    params = json.loads(json.dumps(detector.params))
    is_recorded = detector.name == record["name"] and all(params.get(k) == v for k, v in record["params"].items())
    require(
        is_recorded and detector.fitted_to in (None, results["model_id"]),
        f"{file} is not the detector that this run fitted to its model, so the threshold does not hold for it",
    )
    require_its_code(folder, label, detector)
    return detector


def require_its_code(folder: RunFolder, label: str, detector: Detector) -> None:
    """Refuse a plug-in detector that has been edited since a run set its threshold."""
    require(
        folder.results["detectors"][label].get("code") in (None, code_of(detector)),
        f"The code of {label} has been edited since {folder} was evaluated, so its threshold does not hold. Restore "
        "that code, or add the new detector under another label with `ltood extend`.",
    )


def sources_of(folder: RunFolder, root: Path | None = None) -> Sources:
    """Return where a run found its images. `root` replaces its own, for data that has moved."""
    config = folder.read_config()
    require(config and config["data"]["train"], f"{folder} does not record where its images are")
    assert config is not None
    data = config["data"]
    given = {role: data.get(role) for role in ("train", "val", "test", "aux")}
    given |= {role: data.get(role) or {} for role in ("ood", "ood_val", "shifted")}
    if not any(key.startswith("ood_val_") for key in folder.results["data"]["sizes"]):  # format 1 read it only to tune
        given["ood_val"] = {}
    return Sources(root or Path(data["root"]), given, data["imbalance"], data["name"], data.get("optional") or [])
