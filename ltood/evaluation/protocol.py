"""Which ID images set the thresholds, and which give the figures."""

from dataclasses import dataclass

import numpy as np

from ltood.errors import require
from ltood.evaluation.crossval import OutOfFold
from ltood.features.bank import Bank
from ltood.features.embedded import Embedded
from ltood.metrics.thresholds import calibration_half
from ltood.models.classifier import Output
from ltood.results import HeldOut, TestedOn

NOTHING_HELD_OUT = "The model has seen the training images, so it needs data.val or data.test to be measured on"


@dataclass(frozen=True)
class Protocol:
    """Training images score far lower than new ones, so they never set a threshold as they are.

    | There is | Thresholds from | Figures from |
    |---|---|---|
    | `val` | `val` | `test`, or else `val` |
    | no `val`, a frozen backbone | cross-validation | `test`, or else cross-validation |
    | no `val`, another model | every other test image | `test`; the rejection rates from its other half |

    Attributes:
        calibrates: A mask of `calibration`: the images that set the thresholds.
        rated: A mask of `tested`: the images that give the rejection rates.
        predicted: The class that the model gives each image of `tested`, if it has logits.
    """

    calibrated_on: HeldOut
    calibration: Embedded
    calibrates: np.ndarray
    tested_on: TestedOn
    tested: Embedded
    rated: np.ndarray
    predicted: np.ndarray | None


def predictions(embedded: Embedded) -> np.ndarray | None:
    return Output(**embedded.outputs).class_logits.argmax(1).numpy() if "logits" in embedded.outputs else None


def protocol_of(bank: Bank, out_of_fold: OutOfFold | None) -> Protocol:
    def is_new(embedded: Embedded) -> np.ndarray:
        """All of them, except in a format 1 run that is being extended: that kept its copies."""
        return ~np.isin(embedded.digests, bank.train.digests[bank.train.digests > 0])

    on: HeldOut
    if bank.val and is_new(bank.val).any():
        on = "part of train" if bank.held_out else "val"
        calibration, calibrates = bank.val, is_new(bank.val)
    elif out_of_fold:
        on = "cross-validation"
        calibration, calibrates = out_of_fold.images, np.ones(len(out_of_fold.images), dtype=bool)
    else:
        require(bank.test, NOTHING_HELD_OUT)
        assert bank.test is not None
        half, fresh = calibration_half(bank.test.labels), is_new(bank.test)
        return Protocol(
            "half of test", bank.test, half & fresh, "test", bank.test, ~half & fresh, predictions(bank.test)
        )
    if bank.test:
        return Protocol(on, calibration, calibrates, "test", bank.test, is_new(bank.test), predictions(bank.test))
    predicted = out_of_fold.predicted if out_of_fold and on == "cross-validation" else predictions(calibration)
    return Protocol(on, calibration, calibrates, on, calibration, calibrates, predicted)
