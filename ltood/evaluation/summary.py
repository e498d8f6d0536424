"""From a scored bank to the results, which every table and chart is drawn from."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TypeVar

import numpy as np

from ltood import __version__
from ltood.data.splitting.folds import FOLDS
from ltood.data.splitting.longtail import GROUPS, shot_groups
from ltood.detectors import PAPER_SIX
from ltood.evaluation import default_detector
from ltood.evaluation.calibration import Calibration, predictions
from ltood.evaluation.mistakes import worst_mistakes
from ltood.evaluation.score import USUAL_KEEP, Scoring, ScoringOptions, score
from ltood.evaluation.scorer import Scorer
from ltood.evaluation.suspects import Suspect, find_suspects, shown
from ltood.features.bank import Bank, data_id
from ltood.features.embedded import Embedded
from ltood.metrics import metrics
from ltood.metrics.by_detector import calibration_error
from ltood.metrics.geometry import geometry
from ltood.metrics.thresholds import group_names, most_keep
from ltood.provenance import Cost
from ltood.results import FORMAT, Best, DataRecord, DetectorResults, Results, les
from ltood.settings import recipe_of

T = TypeVar("T")
UNKNOWN_COST: Cost = {"train_seconds": None, "devices": None, "device_name": None}
_MANY_COPIES = 0.1  # of a set


@dataclass(frozen=True)
class Evaluation:
    """Everything that a run's folder will hold of an evaluation."""

    results: Results
    scoring: Scoring
    mistakes: dict[str, Any] | None
    suspects: list[Suspect] | None


def evaluate_bank(bank: Bank, options: ScoringOptions, name: str, scorer: Scorer) -> Evaluation:
    """Score a bank, and put its results together."""
    origin = bank.provenance
    if own := origin.own_detector:
        options = replace(options, detectors=options.detectors | {own: options.detectors.get(own, {"name": own})})
    scoring = score(bank, options, scorer)
    calibration = scoring.calibration
    records = {label: scored.record for label, scored in scoring.scored.items()}
    evidence = {label: scored.evidence for label, scored in scoring.scored.items() if scored.evidence}
    saved = [label for label, scored in scoring.scored.items() if scored.detector is not None]
    default, reason = default_detector.choose(saved or list(records), evidence, is_frozen=origin.probe is not None)
    best = best_of(records, scoring.failed)
    accuracy = _accuracy(bank, calibration.predicted, calibration.tested)
    warnings = _warnings(bank, calibration, accuracy["all"], options)

    def diagnostic(what: str, compute: Callable[[], T]) -> T | None:
        try:
            return compute()
        except Exception as error:  # whatever it is, it must cost no result
            warnings.append(f"{what} could not be made ({type(error).__name__}: {str(error)[:200]}).")
            return None

    ridges = {k: records[k]["params"]["ridge"] for k in PAPER_SIX if k in records and "ridge" in records[k]["params"]}
    by_class = error = None
    if answers := calibration.answers:
        by_class = metrics.class_results(answers.labels, calibration.tested.labels, bank.num_classes)
        error = calibration_error(answers.confidences, answers.labels == calibration.tested.labels)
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
        "by_class": by_class,
        "calibration_error": error,
        "shifted": {name: _accuracy(bank, predictions(one), one)["all"] for name, one in bank.shifted.items()},
        "cost": origin.cost or UNKNOWN_COST,
        "les": les(best["auroc"] if best else None, origin.cost),
        "best": best,
        "default_detector": default,
        "default_reason": reason,
        "verdict": verdict_of(records),
        "own_detector": origin.own_detector,
        "calibration": {"on": calibration.on, "images": int(calibration.sets_threshold.sum())},
        "detectors": records,
        "skipped": scoring.skipped,
        "failed": scoring.failed,
        "warnings": warnings,
        "data": _data_record(bank, calibration),
        "geometry": diagnostic("The geometry diagnostics", lambda: geometry(scorer.training, bank.num_classes, ridges)),
        "history": origin.history,
        "versions": versions(),
    }
    if "mirrored" in calibration.tested.outputs:
        alone = calibration.tested.outputs.get("voted", calibration.tested.outputs["logits"]).argmax(1).numpy()
        results["accuracy_without_mirror"] = _accuracy(bank, alone, calibration.tested)
    scores, threshold = scoring.scored[default].scores, records[default]["threshold"]["value"]
    suspects = diagnostic("The list of suspect images", lambda: find_suspects(bank))
    if suspects is not None:
        results["suspects"] = {"listed": len(suspects), "sure": sum(one.is_sure for one in suspects)}

    def thumbnails() -> dict[str, Any]:
        return worst_mistakes(bank, calibration.tested, default, scores, threshold) | {
            "suspects": shown(suspects or [])
        }

    return Evaluation(results, scoring, diagnostic("The mistakes' thumbnails", thumbnails), suspects)


def _mean_aurocs(records: dict[str, DetectorResults]) -> dict[str, float]:
    return {label: mean["auroc"] for label, record in records.items() if (mean := record["mean"])}


def best_of(records: dict[str, DetectorResults], failed: dict[str, str]) -> Best | None:
    """Return the best of the paper's six scores, which LES is about. If one has crashed, the best is not known."""
    if failed.keys() & set(PAPER_SIX):
        return None
    aurocs = _mean_aurocs(records)
    label = max((label for label in PAPER_SIX if label in aurocs), key=aurocs.__getitem__, default=None)
    return None if label is None else {"detector": label, "auroc": aurocs[label]}


def verdict_of(records: dict[str, DetectorResults]) -> str | None:
    """Return the sentence that every view shows first if no detector is of use."""
    if measured := _mean_aurocs(records):
        return default_detector.verdict(measured, "on the OOD sets")
    estimates = {label: estimate for label, record in records.items() if (estimate := record["estimate"])}
    # The best of several estimates is flattered by about one standard error.
    errors = [one["spread"] / (1 if one["on"] == "ood_val" else FOLDS**0.5) for one in estimates.values()]
    aurocs = {label: estimate["auroc"] for label, estimate in estimates.items()}
    return default_detector.verdict(aurocs, "that could be estimated", min(errors, default=0.0))


def _recipe(bank: Bank) -> str:
    """Return what seeds share. The data's id tells training sets apart, unless the model was trained on another."""
    recipe = bank.provenance.recipe or bank.model_id
    return recipe if bank.is_own_train else recipe_of({recipe: bank.provenance.train_fingerprint})


def _accuracy(bank: Bank, predicted: np.ndarray | None, tested: Embedded) -> dict[str, float | None]:
    if predicted is None:
        return dict.fromkeys(("all", *GROUPS))
    return metrics.accuracy(predicted, tested.labels, shot_groups(bank.counts))


def _data_record(bank: Bank, calibration: Calibration) -> DataRecord:
    sizes = {key: len(embedded) for key, embedded in bank.by_key().items()} | {"test": len(calibration.tested)}
    return {
        "name": bank.name,
        "id": data_id(bank.fingerprints),
        "format1_id": bank.format1_id,
        "identified_by": bank.identified_by,
        "fingerprints": bank.fingerprints,
        "sizes": sizes | ({"made_up": len(bank.made_up)} if bank.made_up else {}),
        "left_out": bank.left_out,
        "tested_on": calibration.tested_on,
        "classes": bank.classes,
        "class_counts": bank.counts.tolist(),
        "shot_groups": group_names(shot_groups(bank.counts)),
        "ood_groups": bank.ood_groups,
    }


def _warnings(bank: Bank, calibration: Calibration, accuracy: float | None, options: ScoringOptions) -> list[str]:
    found = []
    chance = 100 / np.count_nonzero(bank.counts)
    if accuracy is not None and accuracy < chance + min(chance, (100 - chance) / 5):
        found.append(
            f"Accuracy is {accuracy:.1f}%, near chance ({chance:.1f}%). Likely causes: wrong labels, too little "
            "training, or a model of another data set."
        )
    for key, embedded in bank.by_key().items():
        copies = sum(bank.left_out.get(key, {}).values())
        if (share := copies / (copies + len(embedded))) >= _MANY_COPIES:
            found.append(f"{share:.0%} of {key} was copies of other sets' images. Check that it is the set you meant.")
    unmeasured = np.setdiff1d(np.flatnonzero(bank.counts), calibration.tested.labels).tolist()
    if unmeasured and calibration.tested_on in ("cross-validation", "part of train"):
        names = ", ".join(bank.classes[label] if bank.classes else str(label) for label in unmeasured[:10])
        found.append(
            f"The figures are those of {np.count_nonzero(bank.counts) - len(unmeasured)} classes. The other "
            f"{len(unmeasured)} ({names}) have no image to measure on that is unlike those trained on; add some."
        )
    probe = bank.provenance.probe
    if bank.provenance.method == "adapt" and not (probe and probe.get("adapted")):
        found.append("Adapters did not help on the held-out images, so this run holds the model of frozen.")
    count, is_few = int(calibration.sets_threshold.sum()), shot_groups(bank.counts)["few"] & (bank.counts > 0)
    rare = int(is_few[calibration.held.labels[calibration.sets_threshold]].sum())
    if is_few.any() and most_keep(rare) < options.keep_for(count):
        found.append(
            f"Only {rare} of the images that set the threshold are of the rarest classes, so those may be rejected "
            "more often than it shows."
        )
    if options.keep is None and (keep := options.keep_for(count)) < USUAL_KEEP:
        found.append(f"The threshold keeps {keep:g}% of known images, the most that {count} held-out ones can promise.")
    return found


def versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that can move a figure."""
    found = {"python": platform.python_version(), "ltood": __version__}
    for package in ("torch", "lightning", "timm", "numpy", "pillow"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"
    return found
