"""The files of a run's folder that hold its results, scores and fitted detectors."""

import json
import os
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch

from ltood import files
from ltood.detectors import Detector, create_detector
from ltood.errors import InputError, require
from ltood.evaluation.thresholds import Scores

FORMAT = 1
RESULTS, SCORES, MISTAKES, MODEL = "results.json", "scores.npz", "mistakes.json", "model.ckpt"


def write_json(path: Path, content: Any) -> None:
    files.write(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or f'not valid JSON ({error})'}") from error


def read_results(folder: Path) -> dict[str, Any]:
    require((folder / RESULTS).exists(), f"{folder} is not a finished run: it has no {RESULTS}")
    results = read_json(folder / RESULTS)
    is_ours = isinstance(results, dict) and {"format", "detectors", "data", "accuracy"} <= results.keys()
    require(is_ours, f"{folder / RESULTS} is not ltood's results file")
    require(results["format"] <= FORMAT, f"{folder} has format {results['format']}, from a newer ltood; upgrade")
    return results


def save_scores(folder: Path, by_detector: dict[str, Scores]) -> None:
    first = next(iter(by_detector.values()))
    arrays: dict[str, Any] = {"labels/test": first.labels, "labels/rated": first.rated}
    arrays |= {f"labels/ood/{name}": labels for name, labels in first.ood_labels.items()}
    for label, scores in by_detector.items():
        arrays |= {f"scores/{label}/test": scores.test, f"scores/{label}/calibration": scores.calibration}
        arrays |= {f"scores/{label}/ood/{name}": values for name, values in scores.ood.items()}
    with files.atomic(folder / SCORES) as file:
        np.savez(file, **arrays)


def load_scores(folder: Path, results: dict[str, Any]) -> dict[str, Scores]:
    try:
        with np.load(folder / SCORES, allow_pickle=False) as stored:
            return {
                label: Scores(
                    stored[f"scores/{label}/test"],
                    {name: stored[f"scores/{label}/ood/{name}"] for name in record["sets"]},
                    stored[f"scores/{label}/calibration"],
                    stored["labels/test"],
                    {name: stored[f"labels/ood/{name}"] for name in record["sets"]},
                    stored["labels/rated"],
                    np.array(results["data"]["class_counts"]),
                )
                for label, record in results["detectors"].items()
            }
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{folder / SCORES} is missing or damaged ({error})") from error


def detector_path(folder: Path, label: str) -> Path:
    return folder / "detectors" / f"{label}.safetensors"


def save_detector(detector: Detector, path: str | os.PathLike[str]) -> None:
    """A fitted detector, as a safetensors file."""
    require(detector.width is not None, f"Fit {detector.name} before saving it")
    about = {"format": FORMAT, "name": detector.name, "params": asdict(detector)}
    about |= {"width": detector.width, "derived": detector.derived}
    tensors = {key: value.cpu().contiguous() for key, value in detector.state().items()}
    files.write(Path(path), safetensors.torch.save(tensors, {"ltood": json.dumps(about)}))


def load_detector(path: str | os.PathLike[str]) -> Detector:
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as stored:
            about, state = json.loads(stored.metadata()["ltood"]), {k: stored.get_tensor(k) for k in stored.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a saved detector ({error})") from error
    require(about["format"] <= FORMAT, f"{path} has format {about['format']}, from a newer ltood; upgrade")
    return create_detector(about["name"], **about["params"]).restore(state, about["width"], about["derived"])
