"""The step from a bank to each detector's scores and figures. It writes nothing."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ltood.code_digest import code_digests
from ltood.detectors import DEFAULT, Detector, NotApplicable, parse_detectors
from ltood.detectors.storage import detector_bytes
from ltood.errors import InputError, RunError, require
from ltood.evaluation.calibration import Calibration, calibrate, predictions
from ltood.evaluation.crossval import HELD, LeftOut, as_if_unknown, balanced_auroc, classes_left_out
from ltood.evaluation.default_detector import Evidence, evidence_on_folds, evidence_on_ood_val
from ltood.evaluation.scorer import DetectorConfig, Problems, Scorer, caught, cause_of
from ltood.features.bank import MADE_UP, Bank
from ltood.features.embedded import Embedded
from ltood.metrics.by_detector import aurc, detector_metrics
from ltood.metrics.metrics import auroc
from ltood.metrics.thresholds import Answered, Scores, most_keep, require_keep, require_supported_keep
from ltood.results import DetectorResults, Tuning
from ltood.runtime.progress import progress

USUAL_KEEP = 95.0
MAX_SAVED_BYTES = 512 << 20
NO_TUNING_DATA = "Tuning needs data.val and data.ood_val; it never uses the test sets"


@dataclass(frozen=True)
class ScoringOptions:
    """How to evaluate.

    Attributes:
        detectors: Each one's config, by its label.
        tune: Whether to choose the detectors' open parameters on `val` and `ood_val`.
        keep: The percentage of known images that the threshold accepts, if the user has set it.
        save_features: Whether the run keeps its bank; with None it does if that is not too large.
    """

    detectors: dict[str, DetectorConfig] = field(default_factory=lambda: parse_detectors(DEFAULT))
    tune: bool = False
    keep: float | None = None
    save_features: bool | None = None

    def __post_init__(self) -> None:
        if self.keep is not None:
            require_keep(self.keep)

    def keep_for(self, count: int) -> float:
        """Return the `keep` of a threshold from so many images: the user's if they support it, or else what they do."""
        if self.keep is None:
            return min(USUAL_KEEP, math.floor(10 * most_keep(count)) / 10)
        require_supported_keep(self.keep, count)
        return self.keep


@dataclass(frozen=True)
class Scored:
    """One detector at work on a bank.

    Attributes:
        saved: The content of its file, or else a sentence on why it cannot be saved.
    """

    record: DetectorResults
    scores: Scores
    detector: Detector | None
    saved: bytes | str
    evidence: Evidence | None


@dataclass(frozen=True)
class Scoring:
    """All detectors at work on a bank. `skipped` and `failed` say why the others have no figures."""

    calibration: Calibration
    scored: dict[str, Scored]
    skipped: dict[str, str]
    failed: dict[str, str]


def score(
    bank: Bank,
    options: ScoringOptions,
    scorer: Scorer,
    keep: float | None = None,
    like: Scores | None = None,
) -> Scoring:
    """Fit and measure every detector. One that does not apply, or that crashes, costs the others nothing.

    A run that is being extended gives its `keep`, and scores `like` which the new ones are grouped and weighted.
    """
    require(not options.tune or (bank.val and bank.ood_val), NO_TUNING_DATA)
    configs = options.detectors
    calibration = calibrate(bank, scorer, configs)
    keep = keep or options.keep_for(int(calibration.sets_threshold.sum()))
    problems: Problems = {}
    left_out = {} if bank.ood_val else classes_left_out(bank, scorer, configs, problems)
    groups, answered = (like.groups, like.answered) if like else ({}, calibration.answered())
    measuring = _Measuring(bank, scorer, calibration, options.tune, keep, groups, answered)
    scored: dict[str, Scored] = {}
    for label, config in (bar := progress(configs.items(), "Detectors", unit="detector")):
        bar.set_postfix_str(label, refresh=False)
        if label not in problems:
            with caught(problems, label):
                scored[label] = measuring.measure(label, config, left_out.get(label))
    skipped = {label: str(error) for label, error in problems.items() if isinstance(error, NotApplicable)}
    failed = {label: cause_of(error) for label, error in problems.items() if label not in skipped}
    if not scored:
        causes = " ".join(f"{label}: {why}." for label, why in (failed | skipped).items())
        raise RunError(f"Every detector failed. {causes}") if failed else InputError(f"No detector applies. {causes}")
    return Scoring(calibration, scored, skipped, failed)


def predicted_by_set(bank: Bank, tested: np.ndarray | None) -> dict[str, np.ndarray] | None:
    """Return, for each OOD set, the model's classes for the tested images and then for that set's own ID images."""
    if tested is None:
        return None
    own: dict[str, Any] = {name: predictions(embedded) for name, embedded in bank.ood.items()}
    return {name: np.concatenate([tested, own[name][embedded.labels >= 0]]) for name, embedded in bank.ood.items()}


def code_of(detector: Detector) -> str | None:
    """Return a digest of a plug-in detector's code, or None for one of ltood's."""
    return next(iter(code_digests(type(detector)).values()), None)


@dataclass(frozen=True)
class _Measuring:
    bank: Bank
    scorer: Scorer
    calibration: Calibration
    tune: bool
    keep: float
    groups: dict[str, np.ndarray]
    answered: Answered | None

    def measure(self, label: str, config: DetectorConfig, left_out: list[LeftOut] | None) -> Scored:
        """Fit one detector, and work out its figures. `left_out` are its scores with classes left out."""
        bank, scorer, calibration = self.bank, self.scorer, self.calibration
        tuning: Tuning | None = scorer.tune(config, bank.val, bank.ood_val) if self.tune and bank.val else None
        start = time.perf_counter()
        detector = scorer.fit(config | (tuning["chosen"] if tuning else {}))

        def scores_of(key: str, embedded: Embedded) -> np.ndarray:
            return calibration.scores(scorer, label, detector, key, embedded)

        held = scores_of(HELD, calibration.held)
        scores = Scores(
            test=held if calibration.tested is calibration.held else scores_of("test", calibration.tested),
            ood={name: scores_of(f"ood_{name}", embedded) for name, embedded in bank.ood.items()},
            calibration=held[calibration.sets_threshold],
            labels=calibration.tested.labels,
            ood_labels={name: embedded.labels for name, embedded in bank.ood.items()},
            rated=calibration.rated,
            counts=bank.counts,
            groups=self.groups,
            answered=self.answered,
            shifted=np.concatenate([[], *(scores_of(f"shifted_{name}", one) for name, one in bank.shifted.items())]),
        )
        seconds = time.perf_counter() - start
        evidence = None
        if calibration.on != "half of test" and (bank.ood_val or left_out):
            far = auroc(scores.calibration, scores_of(MADE_UP, bank.made_up)) if bank.made_up else None
            outliers = [scores_of(f"ood_val_{name}", one)[one.labels < 0] for name, one in bank.ood_val.items()]
            if left_out is None:
                evidence = evidence_on_ood_val(scores.calibration, outliers, far)
                scores.stand_ins = np.concatenate(outliers)
            else:
                evidence = evidence_on_folds(np.array([balanced_auroc(*turn) for turn in left_out]), far)
                scores.stand_ins = as_if_unknown(left_out, held, calibration.held.labels)
        is_right = None if calibration.predicted is None else calibration.predicted == scores.labels
        record: Any = {
            "name": detector.name,
            "params": detector.params,
            "given": {key: value for key, value in config.items() if key != "name"},
            "tuned": self.tune,
            "tuning": tuning,
            "estimate": evidence and evidence.estimate(),
            "seconds": seconds,
            **detector_metrics(scores, bank.ood_groups, self.keep, predicted_by_set(bank, calibration.predicted)),
            "aurc": None if is_right is None else aurc(scores.test, is_right),
            **({"code": code} if (code := code_of(detector)) else {}),
        }
        saved = _saved(detector, bank.model_id)
        return Scored(record, scores, detector.cpu() if isinstance(saved, bytes) else None, saved, evidence)


def _saved(detector: Detector, model_id: str) -> bytes | str:
    if sum(tensor.nbytes for tensor in detector.state_dict().values()) > MAX_SAVED_BYTES:
        return f"The fitted {detector.name} is over {MAX_SAVED_BYTES >> 20} MB, so it is not saved"
    try:
        return detector_bytes(detector, model_id)
    except InputError as error:
        return str(error)
