"""From a scored bank to the results, which every table and chart is drawn from."""

import json
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import torch

from ltood.data.duplicates.identity import content_id
from ltood.data.images import digest
from ltood.data.splitting.longtail import GROUPS, shot_groups
from ltood.detectors import PAPER_SIX
from ltood.evaluation import default_detector
from ltood.evaluation.mistakes import worst_mistakes
from ltood.evaluation.protocol import Protocol
from ltood.evaluation.score import Options, Scoring, score
from ltood.evaluation.scorer import Scorer
from ltood.features.bank import Bank, data_id
from ltood.features.network import Network
from ltood.metrics import metrics
from ltood.metrics.geometry import geometry
from ltood.provenance import Cost
from ltood.results import FORMAT, Best, DataRecord, DetectorResults, Results, les

UNKNOWN_COST: Cost = {"train_seconds": None, "devices": None, "device_name": None}
_MANY_COPIES = 0.1  # of a set


@dataclass(frozen=True)
class Evaluation:
    """Everything that a run's folder will hold of an evaluation."""

    results: Results
    scoring: Scoring
    mistakes: dict[str, Any] | None


def evaluate_bank(
    bank: Bank, options: Options, name: str, network: Network | None = None, device: torch.device | str = "cpu"
) -> Evaluation:
    """Score a bank and put its results together. `network` is for the detectors that run it themselves."""
    origin = bank.provenance
    if own := origin.own_detector:
        options = replace(options, detectors=options.detectors | {own: options.detectors.get(own, {"name": own})})
    scorer = Scorer(bank.train, bank.weight, bank.bias, network, device)
    scoring = score(bank, options, scorer)
    protocol = scoring.protocol
    records = {label: scored.record for label, scored in scoring.scored.items()}
    evidence = {label: scored.evidence for label, scored in scoring.scored.items() if scored.evidence}
    savable = [label for label, scored in scoring.scored.items() if scored.detector is not None]
    default, reason = default_detector.choose(savable or list(records), evidence, is_frozen=origin.probe is not None)
    best = best_of(records)
    accuracy = _accuracy(bank, protocol)
    warnings = _warnings(bank, protocol, accuracy["all"], options.keep)

    def diagnostic(what: str, compute: Callable[[], Any]) -> Any:
        try:
            return compute()
        except Exception as error:  # whatever it is, it must cost no result
            warnings.append(f"{what} could not be made ({type(error).__name__}: {str(error)[:200]}).")
            return None

    ridges = {k: records[k]["params"]["ridge"] for k in PAPER_SIX if k in records and "ridge" in records[k]["params"]}
    results: Results = {
        "format": FORMAT,
        "name": name,
        "method": origin.method,
        "source": origin.source,
        "seed": origin.seed,
        "model_id": bank.model_id,
        "recipe": _recipe(bank),
        "settings": origin.settings,
        "progress": origin.progress,
        "evidence": origin.evidence,
        "accuracy": accuracy,
        "by_class": _by_class(bank, protocol),
        "cost": origin.cost or UNKNOWN_COST,
        "les": les(best["auroc"] if best else None, origin.cost),
        "best": best,
        "default_detector": default,
        "default_reason": reason,
        "verdict": verdict_of(records),
        "own_detector": origin.own_detector,
        "calibration": {"on": protocol.calibrated_on, "images": int(protocol.calibrates.sum())},
        "detectors": records,
        "skipped": scoring.skipped,
        "warnings": warnings,
        "data": _data_record(bank, protocol),
        "geometry": diagnostic("The geometry diagnostics", lambda: geometry(scorer.training, bank.num_classes, ridges)),
        "history": origin.history,
        "versions": versions(),
    }
    if "mirrored" in protocol.tested.outputs:
        alone = protocol.tested.outputs["logits"].argmax(1).numpy()
        results["accuracy_without_mirror"] = _accuracy(bank, replace(protocol, predicted=alone))
    scores, threshold = scoring.scored[default].scores, records[default]["threshold"]["value"]
    mistakes = diagnostic(
        "The mistakes' thumbnails", lambda: worst_mistakes(bank, protocol.tested, default, scores, threshold)
    )
    return Evaluation(results, scoring, mistakes)


def _mean_aurocs(records: dict[str, DetectorResults]) -> dict[str, float]:
    return {label: mean["auroc"] for label, record in records.items() if (mean := record["mean"])}


def best_of(records: dict[str, DetectorResults]) -> Best | None:
    """The best of the paper's six scores, which LES is about."""
    aurocs = _mean_aurocs(records)
    label = max((label for label in PAPER_SIX if label in aurocs), key=aurocs.__getitem__, default=None)
    return None if label is None else {"detector": label, "auroc": aurocs[label]}


def verdict_of(records: dict[str, DetectorResults]) -> str | None:
    if measured := _mean_aurocs(records):
        return default_detector.verdict(measured, "on the OOD sets")
    estimates = {label: estimate["auroc"] for label, record in records.items() if (estimate := record["estimate"])}
    return default_detector.verdict(estimates, "that could be estimated")


def _was_trained_on_other_images(bank: Bank) -> bool:
    train, remembered = bank.train, bank.provenance.train_fingerprint
    if remembered is None or train.images is None:
        return False
    return remembered != content_id(train.digests, train.labels) and remembered != train.images.fingerprint()


def _recipe(bank: Bank) -> str:
    """The data's id tells training sets apart, except where the model was trained on another one."""
    recipe = bank.provenance.recipe or bank.model_id
    if _was_trained_on_other_images(bank):
        return digest(json.dumps([recipe, bank.provenance.train_fingerprint]).encode()).hex()
    return recipe


def _accuracy(bank: Bank, protocol: Protocol) -> dict[str, float | None]:
    if protocol.predicted is None:
        return dict.fromkeys(("all", *GROUPS))
    return metrics.accuracy(protocol.predicted, protocol.tested.labels, shot_groups(bank.counts))


def _by_class(bank: Bank, protocol: Protocol) -> Any:
    if protocol.predicted is None:
        return None
    return metrics.class_results(protocol.predicted, protocol.tested.labels, bank.num_classes)


def _data_record(bank: Bank, protocol: Protocol) -> DataRecord:
    sizes = {key: len(embedded) for key, embedded in bank.by_key().items()} | {"test": len(protocol.tested)}
    return {
        "name": bank.name,
        "id": data_id(bank.fingerprints),
        "format1_id": bank.format1_id,
        "identified_by": bank.identified_by,
        "fingerprints": bank.fingerprints,
        "sizes": sizes | ({"made_up": len(bank.made_up)} if bank.made_up else {}),
        "left_out": bank.left_out,
        "tested_on": protocol.tested_on,
        "classes": bank.classes,
        "class_counts": bank.counts.tolist(),
        "ood_groups": bank.ood_groups,
    }


def _warnings(bank: Bank, protocol: Protocol, accuracy: float | None, keep: float) -> list[str]:
    found = []
    chance = 100 / len(np.unique(protocol.tested.labels))
    if accuracy is not None and accuracy < chance + min(chance, (100 - chance) / 5):
        found.append(
            f"Accuracy is {accuracy:.1f}%, near chance ({chance:.1f}%). Likely causes: wrong labels, too little "
            "training, or a model of another data set."
        )
    if _was_trained_on_other_images(bank):
        found.append("The detectors were fitted to other training images than the model was trained on.")
    for key, embedded in bank.by_key().items():
        copies = sum(bank.left_out.get(key, {}).values())
        if (share := copies / (copies + len(embedded))) >= _MANY_COPIES:
            found.append(f"{share:.0%} of {key} was copies of other sets' images. Check that it is the set you meant.")
    unchecked = np.setdiff1d(np.flatnonzero(bank.counts), protocol.tested.labels).tolist()
    if unchecked and protocol.tested_on in ("cross-validation", "part of train"):
        names = ", ".join(bank.classes[label] if bank.classes else str(label) for label in unchecked[:10])
        found.append(
            f"No image could be held out of {len(unchecked)} of the classes ({names}), as each has one image, series "
            "or group. No figure covers them, and their new images may be rejected far more often."
        )
    count = int(protocol.calibrates.sum())
    if count / (count + 1) < keep / 100:
        found.append(
            f"The threshold accepts all {count} calibration images. That keeps about {100 * count / (count + 1):.0f}% "
            f"of new ID images; keeping {keep:g}% takes {np.ceil(keep / (100 - keep)):.0f} calibration images."
        )
    return found


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("ltood", "torch", "lightning", "timm", "numpy", "pillow"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"
    return found
