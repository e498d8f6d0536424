"""From a feature bank to the results record, which every table and chart is drawn from."""

import json
import platform
import time
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ltood.data.images import digest
from ltood.data.longtail import GROUPS, shot_groups
from ltood.detectors import PAPER_SIX, NotApplicable
from ltood.errors import InputError, require
from ltood.evaluation import metrics, storage
from ltood.evaluation.bank import Bank
from ltood.evaluation.geometry import geometry
from ltood.evaluation.mistakes import worst_mistakes
from ltood.evaluation.results import les
from ltood.evaluation.scoring import Scorer
from ltood.evaluation.thresholds import HALF_OF_TEST, VAL, Scores, calibration_half
from ltood.progress import note, progress

MAX_SAVED_BYTES = 512 << 20
NO_TUNING_DATA = "Tuning needs data.val and data.ood_val; it never uses the test sets"


def default_detector(labels: Any) -> str:
    """A fixed preference, so that no test result chooses it."""
    return next(label for label in ("fusion", "hpm", *labels) if label in labels)


def detector_metrics(scores: Scores, ood_groups: dict[str, str], keep: float) -> dict[str, Any]:
    sides = {name: scores.sides(name) for name in scores.ood}
    sets = {name: metrics.ood_metrics(known, ood) for name, (known, _, ood) in sides.items()}
    point = scores.operating_point(keep)
    shots: dict[str, Any] = dict.fromkeys(GROUPS)
    for group, mask in shot_groups(scores.counts).items():
        if mask[scores.labels].any():
            pairs = [(known[mask[labels]], ood) for known, labels, ood in sides.values()]
            shots[group] = metrics.average({"auroc": metrics.auroc(*p), "fpr95": metrics.fpr95(*p)} for p in pairs)
            shots[group]["rejected"] = point["id_rejected"][group]
    return {
        "mean": metrics.average(sets.values()),
        "sets": sets,
        "ood_groups": {
            group: metrics.average(sets[name] for name in sets if ood_groups.get(name) == group)
            for group in dict.fromkeys(ood_groups.values())
        },
        "shots": shots,
        "threshold": point,
    }


@dataclass
class Evaluation:
    """Writes the scores and fitted detectors into `folder`, and returns the results for the caller to write."""

    bank: Bank
    scorer: Scorer
    folder: Path
    tune: bool = False
    keep: float = 95

    def __post_init__(self) -> None:
        bank = self.bank
        require(not self.tune or (bank.val and bank.ood_val), NO_TUNING_DATA)
        # A threshold set on images that the model was trained on rejects far too many new ones.
        self.on_val = bank.val is not None and len(bank.copies.get("val", ())) < len(bank.val.labels)
        if bank.val is not None and self.on_val:
            self.calibrating, self.rated = np.ones(len(bank.val.labels), bool), np.ones(len(bank.test.labels), bool)
        else:
            self.calibrating = calibration_half(bank.test.labels)
            self.rated = ~self.calibrating
        self.calibrating[bank.copies.get("val" if self.on_val else "test", [])] = False
        self.rated[bank.copies.get("test", [])] = False
        require(self.calibrating.any(), "Every test image is also a training image, so nothing is held out")

    def run(self, detectors: dict[str, dict[str, Any]]) -> dict[str, Any]:
        bank, origin = self.bank, self.bank.provenance
        if origin.own_detector:
            detectors = detectors | {
                origin.own_detector: detectors.get(origin.own_detector, {"name": origin.own_detector})
            }
        records, scores, skipped = {}, {}, {}
        for label, config in (bar := progress(detectors.items(), "Detectors", unit="detector")):
            bar.set_postfix_str(label, refresh=False)
            try:
                records[label], scores[label] = self._one(label, config)
            except NotApplicable as error:
                skipped[label] = str(error)
            except (torch.OutOfMemoryError, torch.linalg.LinAlgError) as error:
                skipped[label] = f"it failed ({str(error).splitlines()[0][:200]})"
        if not records:
            raise InputError("No detector applies. " + " ".join(f"{k}: {why}." for k, why in skipped.items()))
        storage.save_scores(self.folder, scores)
        default = default_detector(records)
        mistakes = worst_mistakes(bank, default, scores[default], records[default]["threshold"]["value"])
        storage.write_json(self.folder / storage.MISTAKES, mistakes)
        six = {label: records[label]["mean"]["auroc"] for label in PAPER_SIX if label in records}
        best = max(six, key=six.__getitem__, default=None)
        ridges = {label: records[label]["params"]["ridge"] for label in six if "ridge" in records[label]["params"]}
        accuracy = self._accuracy()
        settings = {label: config for label, config in detectors.items() if len(config) > 1}
        features = bank.train.features.to(self.scorer.device)
        return {
            "format": storage.FORMAT,
            "name": self.folder.absolute().name,
            "method": origin.method,
            "source": origin.source,
            "seed": origin.seed,
            "model_id": bank.model_id,
            "recipe": digest(json.dumps([origin.recipe or bank.model_id, settings, self.tune]).encode()).hex(),
            "accuracy": accuracy,
            "cost": origin.cost or {"train_seconds": None, "devices": None, "device_name": None},
            "les": les(best and six[best], origin.cost),  # type: ignore[arg-type]
            "best": best and {"detector": best, "auroc": six[best]},
            "default_detector": default,
            "own_detector": origin.own_detector,
            "calibration": {"on": VAL if self.on_val else HALF_OF_TEST, "images": int(self.calibrating.sum())},
            "detectors": records,
            "skipped": skipped,
            "warnings": self._warnings(accuracy["all"]),
            "data": bank.data,
            "geometry": geometry(features, bank.train.labels, bank.num_classes, bank.weight, ridges),
            "history": origin.history,
            "versions": versions(),
        }

    def _one(self, label: str, config: dict[str, Any]) -> tuple[dict[str, Any], Scores]:
        bank, scorer, tuning = self.bank, self.scorer, None
        if self.tune and bank.val:
            config, tuning = scorer.tune(config, bank.val, bank.ood_val)
        start = time.perf_counter()
        detector = scorer.fit(config)
        test = scorer.score(detector, bank.test)
        ood = {name: scorer.score(detector, embedded) for name, embedded in bank.ood.items()}
        held_out = scorer.score(detector, bank.val) if bank.val and self.on_val else test
        ood_labels = {name: embedded.labels for name, embedded in bank.ood.items()}
        scores = Scores(test, ood, held_out[self.calibrating], bank.test.labels, ood_labels, self.rated, bank.counts)
        record = {"name": detector.name, "params": detector.params, "tuning": tuning}
        record |= {"seconds": time.perf_counter() - start}  # type: ignore[dict-item]
        if sum(tensor.nbytes for tensor in detector.state().values()) <= MAX_SAVED_BYTES:
            storage.save_detector(detector, storage.detector_path(self.folder, label))
        else:
            note(f"The fitted {label} is over {MAX_SAVED_BYTES >> 20} MB, so it is not saved for `ltood predict`.")
        return record | detector_metrics(scores, bank.data["ood_groups"], self.keep), scores

    def _accuracy(self) -> dict[str, float | None]:
        test = self.bank.test
        if test.logits is None:
            return dict.fromkeys(("all", *GROUPS))
        return metrics.accuracy(test.logits.argmax(1).numpy(), test.labels, shot_groups(self.bank.counts))

    def _warnings(self, accuracy: float | None) -> list[str]:
        bank, found = self.bank, []
        chance = 100 / len(np.unique(bank.test.labels))
        if accuracy is not None and accuracy < chance + min(chance, (100 - chance) / 5):
            found.append(
                f"Accuracy is {accuracy:.1f}%, near chance ({chance:.1f}%). Likely causes: the wrong --format or "
                "normalisation, a model of another data set, classes in another order, an untrained head, "
                "or too little training."
            )
        if bank.provenance.train_fingerprint not in (None, bank.data["fingerprints"]["train"]):
            found.append("The detectors were fitted to other training images than the model was trained on.")
        for name, copies in bank.copies.items():
            if copies:
                found.append(
                    f"{len(copies)} {name} images are copies of training images. Thresholds and rejection rates "
                    "leave them out; accuracy and AUROC do not."
                )
        if self.calibrating.sum() + 1 < (enough := 100 / (100 - self.keep)):
            found.append(f"Keeping {self.keep:g}% takes {enough:.0f} calibration images; expect more rejections.")
        return found


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("ltood", "torch", "lightning", "timm", "numpy", "pillow"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"
    return found
