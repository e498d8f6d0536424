"""A run proves itself: its folder, opened as `predict` opens it, must give the answers that are to be reported."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltood.checkpoints.foreign.custom import Network
from ltood.data.splitting.record import places_of
from ltood.detectors import ImageDetector
from ltood.errors import InputError, RunError
from ltood.evaluation.calibration import Calibration
from ltood.evaluation.score import Scoring
from ltood.evaluation.scorer import Scorer
from ltood.features.bank import Bank
from ltood.features.embedded import Embedded
from ltood.models.classifier import Classifier, Output
from ltood.run.folder import RunFolder
from ltood.run.reopen import detector_of, model_of
from ltood.runtime.inference import evaluating
from ltood.serving.predictor import Predictor

MOST = 64  # images in a sample
PIXELS = 400_000  # of those that go through the network, unless that leaves fewer than 8
TOLERANCE = 0.005  # of a vector's length, or of the spread of the known images' scores; rounding is far below it
MOST_JUMPS = 0.2  # the share of scores that may jump with the rounding, as those of `ash` or `gram` can


class StaleFeaturesError(RunError):
    """The evaluated features are neither what the stored backbone gives now, nor what the evaluated one does."""


class _Sample(NamedTuple):
    """Some images of one set, with each detector's reported scores if they came from the final model."""

    embedded: Embedded
    scores: dict[str, np.ndarray]


def prove_model(folder: RunFolder, scoring: Scoring, bank: Bank, scorer: Scorer, network: Network | None) -> None:
    """Raise `RunError`, naming the part that differs, unless the stored model answers as the evaluated one did.

    A sample of the images goes from its files through the stored model and default detector. `folder` has the
    results that are about to be reported.
    """
    assert scorer.extractor is not None
    model = scorer.extractor.model
    with _reopening():
        if scoring.scored[folder.results["default_detector"]].detector is None:  # so `predict` refuses this run
            model_of(folder, network)
            return
        predictor = Predictor(folder, device=str(scorer.extractor.device), network=network)
    for sample in _samples(scoring, bank, scorer, int(np.clip(PIXELS // model.preprocessing.size**2, 8, MOST))):
        _prove_end_to_end(predictor, sample, model)
    if scoring.calibration.tested_on == "cross-validation":
        _require_as_good_as_folds(scoring.calibration, bank)


def prove_detectors(folder: RunFolder, scoring: Scoring, bank: Bank, scorer: Scorer) -> None:
    """Raise `RunError` unless each stored detector gives its reported scores for a sample's features."""
    samples = _samples(scoring, bank, scorer, MOST)
    for label, one in scoring.scored.items():
        if one.detector is not None and not isinstance(one.detector, ImageDetector):
            with _reopening():
                detector = detector_of(folder, label).to(scorer.device)
            for sample in samples:
                _require_same_scores(folder, label, scorer.score(detector, sample.embedded), sample)


@contextmanager
def _reopening() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise RunError(f"The run is not finished, since its folder does not open again: {error}") from error


def _require_as_good_as_folds(calibration: Calibration, bank: Bank) -> None:
    """Refuse a cross-validated accuracy that the stored head falls short of on the very same images."""
    assert bank.weight is not None and bank.bias is not None and calibration.predicted is not None
    rows = slice(None, None, 1 + len(calibration.tested) // 2000)
    labels = calibration.tested.labels[rows]
    places = places_of(calibration.tested.digests[rows], labels, bank.train.digests, bank.train.labels)
    stored = torch.addmm(bank.bias, bank.train.features[places], bank.weight.T).argmax(1).numpy()
    own, of_folds = np.sum(stored == labels), np.sum(calibration.predicted[rows] == labels)
    if own < of_folds - max(0.1 * len(labels), 3):
        raise RunError(
            f"The run is not finished: its stored head gets {own} of {len(labels)} images right, and the heads of the "
            f"cross-validation {of_folds}. So it was fitted to other features or labels; train into a new folder."
        )


def _samples(scoring: Scoring, bank: Bank, scorer: Scorer, count: int) -> list[_Sample]:
    """Return evenly spaced images of the tested set, of the first OOD set and, for a frozen backbone, of `train`.

    Cross-validated scores are those of the folds' models. There the final model's own scores stand in for them.
    """
    calibration, scored = scoring.calibration, scoring.scored
    is_direct = calibration.tested_on != "cross-validation"
    sets = [(calibration.tested, {label: one.scores.test for label, one in scored.items()})] if is_direct else []
    for name in list(bank.ood)[:1] if is_direct else ():
        sets.append((bank.ood[name], {label: one.scores.ood[name] for label, one in scored.items()}))
    if bank.folds is not None:
        sets.append((bank.train, {}))
    samples = []
    for embedded, reported in sets:
        rows = np.unique(np.linspace(0, len(embedded) - 1, -(-count // len(sets))).astype(int))
        part, scores = embedded.take(rows), {label: values[rows] for label, values in reported.items()}
        for label, one in () if reported else scored.items():
            if one.detector is not None and not isinstance(one.detector, ImageDetector):
                scores[label] = scorer.score(one.detector.to(scorer.device), part)
        if "logits" not in part.outputs and bank.weight is not None and bank.bias is not None:
            part.outputs["logits"] = torch.addmm(bank.bias, part.features, bank.weight.T)
        samples.append(_Sample(part, scores))
    return samples


def _prove_end_to_end(predictor: Predictor, sample: _Sample, evaluated: Classifier) -> None:
    embedded, model = sample.embedded, predictor.model
    assert embedded.images is not None
    seen = list(predictor.look_at(map(embedded.images.open, range(len(embedded)))))
    for index, one in enumerate(seen):
        if one.features is None:
            raise RunError(
                f"The run is not finished: `predict` fails on {embedded.name(index)}: {one.prediction.error}"
            )
    features = torch.stack([one.features for one in seen if one.features is not None])
    if (row := _first_difference(features, embedded.features)) is not None:
        fault = f"The run is not finished: {embedded.name(row)} gives other features than were evaluated."
        pixels = torch.tensor(seen[row].pixels, device=predictor.device).permute(2, 0, 1)[None]
        if _first_difference(evaluated(pixels).features.cpu(), features[row : row + 1]) is None:
            raise StaleFeaturesError(fault)
        raise RunError(f"{fault} The backbone's output must depend on its saved weights and on that one image alone.")
    with evaluating(model, predictor.device):
        logits = model.head.logits(features.to(predictor.device)).cpu()
        further = model.further_outputs(embedded.features.to(predictor.device))
    for name, values in further.items():
        if (
            _first_difference(*(rows.cpu().reshape(len(rows), -1) for rows in (values, embedded.outputs[name])))
            is not None
        ):
            raise RunError(
                f"The run is not finished: its stored head gives another '{name}' than was evaluated. All of a head's "
                "state must be parameters, buffers or `head_args`."
            )
    expected = Output.of(embedded.outputs).class_logits
    labels = torch.tensor([predictor.classes.index(str(one.prediction.label)) for one in seen])
    shortfall = expected.amax(1) - expected[torch.arange(len(labels)), labels]  # two classes may all but tie
    row = _first_difference(logits, embedded.outputs["logits"])
    if row is not None or (shortfall > TOLERANCE * expected.norm(dim=1)).any():
        raise RunError(
            f"The run is not finished: its stored head, a {type(model.head).__name__}, gives other logits for "
            f"{embedded.name(row or int(shortfall.argmax()))} than were evaluated. A head of your own needs "
            "@ltood.register_head, and all its state must be parameters, buffers or `head_args`."
        )
    _require_same_scores(predictor.folder, predictor.label, np.array([one.prediction.score for one in seen]), sample)


def _first_difference(found: Tensor, expected: Tensor) -> int | None:
    """Return the first row that differs by more than rounding could explain."""
    is_same = (found - expected).norm(dim=1) <= TOLERANCE * expected.norm(dim=1) + 1e-6
    return None if is_same.all() else int(is_same.int().argmin())


def _require_same_scores(folder: RunFolder, label: str, found: np.ndarray, sample: _Sample) -> None:
    if (expected := sample.scores.get(label)) is None:
        return
    gaps = np.abs(found - expected)
    differs = ~(gaps <= TOLERANCE * folder.scores[label].calibration.std() + 1e-4 * np.abs(expected) + 1e-9)
    if differs.sum() > max(MOST_JUMPS * len(found), 1):
        row = int(gaps.argmax())
        raise RunError(
            f"The run is not finished: the stored detector {label} gives {found[row]:.6g} for "
            f"{sample.embedded.name(row)}, and {expected[row]:.6g} was evaluated. A score must depend on the saved "
            "state and on its own image alone; `ltood.check_detector` tests that."
        )
