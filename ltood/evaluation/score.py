"""The step from a bank to each detector's scores and figures. It writes nothing."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ltood.detectors import DEFAULT, Detector, ImageDetector, NotApplicable, parse_detectors
from ltood.errors import InputError, require
from ltood.evaluation.crossval import CrossValidation, OutOfFold
from ltood.evaluation.default_detector import Evidence, evidence_on_folds, evidence_on_ood_val
from ltood.evaluation.protocol import Protocol, predictions, protocol_of
from ltood.evaluation.scorer import Config, Scorer, skipping
from ltood.features.bank import MADE_UP, Bank
from ltood.features.embedded import Embedded
from ltood.metrics.by_detector import detector_metrics
from ltood.metrics.metrics import auroc
from ltood.metrics.thresholds import Scores, require_keep
from ltood.results import DetectorResults, Tuning
from ltood.runtime.progress import progress

MAX_SAVED_BYTES = 512 << 20
NO_TUNING_DATA = "Tuning needs data.val and data.ood_val; it never uses the test sets"


@dataclass(frozen=True)
class Options:
    """How to evaluate.

    Attributes:
        detectors: Each one's config, by its label.
        tune: Whether to choose the detectors' open parameters on `val` and `ood_val`.
        keep: The percentage of ID images that the threshold accepts.
        save_features: Whether the run keeps its bank; with None it does if that is not too large.
    """

    detectors: dict[str, Config] = field(default_factory=lambda: parse_detectors(DEFAULT))
    tune: bool = False
    keep: float = 95
    save_features: bool | None = None

    def __post_init__(self) -> None:
        require_keep(self.keep)


@dataclass(frozen=True)
class Scored:
    """One detector at work on a bank. `detector` is None if it is too large to keep."""

    record: DetectorResults
    scores: Scores
    detector: Detector | None
    evidence: Evidence | None


@dataclass(frozen=True)
class Scoring:
    """All detectors at work on a bank. `folds` are those of the cross-validation, if there was one."""

    protocol: Protocol
    scored: dict[str, Scored]
    skipped: dict[str, str]
    folds: np.ndarray | None


def score(bank: Bank, options: Options, scorer: Scorer) -> Scoring:
    """A detector that fails is skipped with its reason, and costs the others nothing."""
    require(not options.tune or (bank.val and bank.ood_val), NO_TUNING_DATA)
    configs = options.detectors
    folds = out_of_fold = None
    left_out: dict[str, np.ndarray] = {}
    if bank.provenance.probe and not (bank.val and bank.ood_val):
        validation = CrossValidation(bank, scorer.device)
        folds = validation.folds
        out_of_fold = None if bank.val else validation.out_of_fold(configs, _compared_with_folds(bank))
        left_out = {} if bank.ood_val else validation.classes_left_out(configs)
    job = _Job(bank, options, scorer, protocol_of(bank, out_of_fold), out_of_fold, left_out)
    scored: dict[str, Scored] = {}
    skipped: dict[str, str] = {}
    for label, config in (bar := progress(configs.items(), "Detectors", unit="detector")):
        bar.set_postfix_str(label, refresh=False)
        with skipping(partial(skipped.__setitem__, label)):
            scored[label] = job.run(label, config)
    if not scored:
        raise InputError("No detector applies. " + " ".join(f"{label}: {why}." for label, why in skipped.items()))
    return Scoring(job.protocol, scored, skipped, folds)


def _compared_with_folds(bank: Bank) -> dict[str, Embedded]:
    """The outliers whose scores are set against the cross-validated ones."""
    roles = ("ood_val",) if bank.test else ("ood", "ood_val")
    sets = {key: embedded for role, key, embedded in bank.items() if role in roles}
    return sets | ({MADE_UP: bank.made_up} if bank.made_up else {})


def predicted_by_set(bank: Bank, tested: np.ndarray | None) -> dict[str, np.ndarray] | None:
    """For each OOD set, the model's classes for the tested images and then for that set's own ID images."""
    if tested is None:
        return None
    own: dict[str, Any] = {name: predictions(embedded) for name, embedded in bank.ood.items()}
    return {name: np.concatenate([tested, own[name][embedded.labels >= 0]]) for name, embedded in bank.ood.items()}


@dataclass(frozen=True)
class _Job:
    bank: Bank
    options: Options
    scorer: Scorer
    protocol: Protocol
    out_of_fold: OutOfFold | None
    left_out: dict[str, np.ndarray]

    def run(self, label: str, config: Config) -> Scored:
        bank, scorer, protocol = self.bank, self.scorer, self.protocol
        tuning: Tuning | None = None
        if self.options.tune and bank.val:
            tuning = scorer.tune(config, bank.val, bank.ood_val)
        start = time.perf_counter()
        detector = scorer.fit(config | (tuning["chosen"] if tuning else {}))
        held_out = self._id_scores(label, detector, protocol.calibration)
        scores = Scores(
            test=held_out if protocol.tested is protocol.calibration else scorer.score(detector, protocol.tested),
            ood={name: self._outliers(label, detector, f"ood_{name}", one) for name, one in bank.ood.items()},
            calibration=held_out[protocol.calibrates],
            labels=protocol.tested.labels,
            ood_labels={name: embedded.labels for name, embedded in bank.ood.items()},
            rated=protocol.rated,
            counts=bank.counts,
        )
        seconds = time.perf_counter() - start
        evidence = self._evidence(label, detector, scores.calibration)
        record: Any = {
            "name": detector.name,
            "params": detector.params,
            "given": {key: value for key, value in config.items() if key != "name"},
            "tuned": self.options.tune,
            "tuning": tuning,
            "estimate": evidence and evidence.estimate(),
            "seconds": seconds,
            **detector_metrics(scores, bank.ood_groups, self.options.keep, predicted_by_set(bank, protocol.predicted)),
        }
        size = sum(tensor.nbytes for tensor in detector.state_dict().values())
        return Scored(record, scores, detector.cpu() if size <= MAX_SAVED_BYTES else None, evidence)

    def _id_scores(self, label: str, detector: Detector, embedded: Embedded) -> np.ndarray:
        if self.out_of_fold is None:
            return self.scorer.score(detector, embedded)
        if label not in self.out_of_fold.scores:
            cause = "it runs the network" if isinstance(detector, ImageDetector) else "it does not apply to every fold"
            raise NotApplicable(f"{cause}, so cross-validation cannot set its threshold; add data.val")
        return self.out_of_fold.scores[label]

    def _outliers(self, label: str, detector: Detector, key: str, embedded: Embedded) -> np.ndarray:
        refitted = self.out_of_fold.outlier_scores[label] if self.out_of_fold else {}
        return refitted[key] if key in refitted else self.scorer.score(detector, embedded)

    def _evidence(self, label: str, detector: Detector, known: np.ndarray) -> Evidence | None:
        bank = self.bank
        if self.protocol.calibrated_on == "half of test" or not (bank.ood_val or label in self.left_out):
            return None
        far = auroc(known, self._outliers(label, detector, MADE_UP, bank.made_up)) if bank.made_up else None
        if not bank.ood_val:
            return evidence_on_folds(self.left_out[label], far)
        sets = bank.ood_val.items()
        outliers = [self._outliers(label, detector, f"ood_val_{name}", one)[one.labels < 0] for name, one in sets]
        return evidence_on_ood_val(known, outliers, far)
