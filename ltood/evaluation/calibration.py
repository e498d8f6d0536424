"""Which known images set the thresholds, which give the figures, and how each is scored as a new image would be."""

from dataclasses import dataclass, field

import numpy as np

from ltood.detectors import Detector
from ltood.errors import InputError, require
from ltood.evaluation.crossval import ROWS, Answers, answers_from, out_of_fold
from ltood.evaluation.scorer import DetectorConfig, Problems, Scorer
from ltood.features.bank import MADE_UP, Bank
from ltood.features.embedded import Embedded
from ltood.metrics.thresholds import Answered, calibration_half
from ltood.models.classifier import Output
from ltood.results import HeldOut, TestedOn

NOTHING_HELD_OUT = "The model has seen the training images, so it needs data.val or data.test to be measured on"


@dataclass(frozen=True)
class Calibration:
    """Known images that neither the head nor the detectors were fitted to, held out or cross-validated.

    | There is | Thresholds from | Figures from |
    |---|---|---|
    | `val` | `val` | `test`, or else `val` |
    | no `val`, and folds | cross-validation | `test`, or else cross-validation |
    | neither | every other test image | `test`; the rejection rates from its other half |

    Attributes:
        sets_threshold: A mask of `held`: the images that set the thresholds.
        rated: A mask of `tested`: the images that give the rejection rates.
        answers: What the model says of each image of `tested`, if it has logits.
        held_answers: The same for `held`.
        from_folds: The scores that the folds' models gave, by detector and then by the set's key.
        problems: What stopped a detector in the folds.
    """

    on: HeldOut
    held: Embedded
    sets_threshold: np.ndarray
    tested_on: TestedOn
    tested: Embedded
    rated: np.ndarray
    answers: Answers | None
    held_answers: Answers | None
    from_folds: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    problems: Problems = field(default_factory=dict)

    @property
    def predicted(self) -> np.ndarray | None:
        return None if self.answers is None else self.answers.labels

    def answered(self) -> Answered:
        """Return the classes of the known images, and what the model took them for."""
        held = None if self.held_answers is None else self.held_answers.labels[self.sets_threshold]
        return Answered(self.held.labels[self.sets_threshold], held, self.predicted, self.tested.digests)

    def scores(self, scorer: Scorer, label: str, detector: Detector, key: str, embedded: Embedded) -> np.ndarray:
        """Return a detector's scores of a set, on the scale of the known images that they are compared with."""
        if label in self.problems:
            raise self.problems[label]
        found = self.from_folds.get(label, {}).get(key)
        return scorer.score(detector, embedded) if found is None else found


def predictions(embedded: Embedded) -> np.ndarray | None:
    """Return the class that the model gives each image, if it has logits."""
    return Output.of(embedded.outputs).class_logits.argmax(1).numpy() if "logits" in embedded.outputs else None


def answers_for(embedded: Embedded) -> Answers | None:
    """Return the model's class and confidence for each image, if it has logits."""
    return answers_from(Output.of(embedded.outputs).class_logits.split(ROWS)) if "logits" in embedded.outputs else None


def calibrate(bank: Bank, scorer: Scorer, configs: dict[str, DetectorConfig]) -> Calibration:
    """Choose the known images that a bank is measured on, and cross-validate the detectors if it must."""
    on: HeldOut
    from_folds: dict[str, dict[str, np.ndarray]] = {}
    problems: Problems = {}
    if bank.val:
        on, held, answers = "part of train" if bank.held_out else "val", bank.val, answers_for(bank.val)
    elif bank.folds is not None:
        on = "cross-validation"
        held, answers, from_folds = out_of_fold(bank, scorer, configs, _compared_with_folds(bank), problems)
    elif bank.test:
        half, answers = calibration_half(bank.test.labels), answers_for(bank.test)
        return Calibration("half of test", bank.test, half, "test", bank.test, ~half, answers, answers)
    else:
        raise InputError(NOTHING_HELD_OUT)
    everything = np.ones(len(held), dtype=bool)
    if bank.test:
        rated, of_test = np.ones(len(bank.test), dtype=bool), answers_for(bank.test)
        return Calibration(on, held, everything, "test", bank.test, rated, of_test, answers, from_folds, problems)
    if on != "val" and bank.is_own_train:
        _require_most_classes(bank, held)
    return Calibration(on, held, everything, on, held, everything, answers, answers, from_folds, problems)


def _compared_with_folds(bank: Bank) -> dict[str, Embedded]:
    """Return the other sets whose scores are set against the cross-validated ones."""
    roles = ("ood_val",) if bank.test else ("ood", "ood_val", "shifted")
    sets = {key: embedded for role, key, embedded in bank.items() if role in roles}
    return sets | ({MADE_UP: bank.made_up} if bank.made_up else {})


def _require_most_classes(bank: Bank, held: Embedded) -> None:
    """Refuse figures that would leave out the classes of most of the images."""
    uncovered = int(np.isin(bank.train.labels, held.labels, invert=True).sum())
    require(
        uncovered <= len(bank.train) / 2,
        f"{uncovered:,} of the {len(bank.train):,} training images are of classes that have nothing to hold out: each "
        "is one image, one group, or near-duplicates of one shot. No figure could cover them, so add data.val.",
    )
