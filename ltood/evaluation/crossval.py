"""Fitting a frozen backbone's head and detectors again without some of the training images.

Without one fold of images, they score that fold as they would new images. Without some classes too, they score
those classes as they would unknown ones. Neither works for a network that was itself trained on these images.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ltood.data.splitting.folds import ALWAYS_TRAINED, FOLDS
from ltood.data.splitting.longtail import frequency_rank
from ltood.data.splitting.series import members_of
from ltood.detectors import ImageDetector, NotApplicable, create_detector
from ltood.errors import require
from ltood.evaluation.scorer import DetectorConfig, Problems, Scorer, caught
from ltood.features.bank import Bank
from ltood.features.embedded import Embedded
from ltood.features.probing import Top, fit_top
from ltood.runtime.progress import progress

HELD = "held"  # the key of the known images that set the thresholds
FEWEST_CLASSES = 3  # with one left out, two must remain
ENOUGH_IMAGES = 50_000  # no further fold is fitted once so many images have been held out
MOST_COMPARED = 1500  # known images, and as many unknown ones, in one estimate by classes left out
EACH_CLASS = 20  # scores that stand for a class that was left out
ROWS = 4096  # whose logits are worked out at a time


class Answers(NamedTuple):
    """For each image, the likeliest class and its softmax probability."""

    labels: np.ndarray
    confidences: np.ndarray


def answers_from(chunks: Iterable[torch.Tensor]) -> Answers:
    """Return the answers that logits give, which come some rows at a time."""
    parts = [(logits.argmax(1), logits.softmax(1).amax(1)) for logits in chunks]
    return Answers(*(torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)))


def _used_folds(folds: np.ndarray) -> np.ndarray:
    numbers, sizes = np.unique(folds[folds != ALWAYS_TRAINED], return_counts=True)
    return numbers[np.cumsum(sizes) - sizes < ENOUGH_IMAGES]


def _refitted(bank: Bank, train: Embedded, classes: np.ndarray, device: torch.device) -> tuple[Top, Scorer]:
    """Return a head and a scorer for a part of the training images, whose labels are places in `classes`.

    The head is fitted again only if the bank's own was fitted to these images. On any others it is the one to measure.
    """
    assert bank.weight is not None and bank.bias is not None and bank.provenance.probe
    top = Top(None, bank.weight[classes].to(device), bank.bias[classes].to(device))
    if bank.is_own_train:
        top = fit_top(train, len(classes), bank.provenance.probe, device, start=(top.weight, top.bias))
    return top, Scorer(top.seen(train), top.weight, top.bias, device=device)


def out_of_fold(
    bank: Bank, scorer: Scorer, configs: dict[str, DetectorConfig], outliers: dict[str, Embedded], problems: Problems
) -> tuple[Embedded, Answers, dict[str, dict[str, np.ndarray]]]:
    """Score each fold of the training images with the head and detectors that the other folds give.

    The `outliers` are dealt to the same models, since the final one would put them on another scale.

    Returns:
        The images that were held out, their answers, and the scores by detector and then by the set's key.
    """
    train, folds = bank.train, bank.folds
    assert folds is not None
    used = _used_folds(folds)
    require(len(used), "data.train has too few different images to hold some out; add data.val")
    is_held = np.isin(folds, used)
    sizes = {HELD: int(is_held.sum())} | {key: len(embedded) for key, embedded in outliers.items()}
    scores = {label: {key: np.zeros(size) for key, size in sizes.items()} for label in configs}
    answers = Answers(np.zeros(sizes[HELD], dtype=np.int64), np.zeros(sizes[HELD]))
    for place, fold in enumerate(progress(used, "Cross-validating", unit="fold")):
        masks = {key: embedded.digests % len(used) == place for key, embedded in outliers.items()}
        top, refitted = _refitted(bank, train.take(folds != fold), np.arange(bank.num_classes), scorer.device)
        shares = {key: top.seen(outliers[key].take(mask)) for key, mask in masks.items() if mask.any()}
        masks[HELD], shares[HELD] = folds[is_held] == fold, top.seen(train.take(folds == fold))
        found = answers_from(map(top.logits, shares[HELD].features.split(ROWS)))
        answers.labels[masks[HELD]], answers.confidences[masks[HELD]] = found
        for label in [label for label in configs if label not in problems]:
            with caught(problems, label):
                if isinstance(create_detector(**configs[label]), ImageDetector):
                    raise NotApplicable("it runs the network, so it cannot be cross-validated; add data.val")
                detector = refitted.fit(configs[label])
                for key, share in shares.items():
                    scores[label][key][masks[key]] = refitted.score(detector, share)
                del detector  # `knn` holds a copy of the features
        del refitted, shares  # before the next fold's copies are made
    return replace(train, outputs={}).take(is_held), answers, scores


class LeftOut(NamedTuple):
    """One detector's scores when some classes played the unknown, in one of several turns."""

    known: np.ndarray
    known_labels: np.ndarray
    unknown: np.ndarray
    unknown_labels: np.ndarray


def classes_left_out(
    bank: Bank, scorer: Scorer, configs: dict[str, DetectorConfig], problems: Problems
) -> dict[str, list[LeftOut]]:
    """Return each detector's scores in each fold, with a fifth of the classes as the unknown ones.

    Adapters have learnt every class, so a model that has them gets no such estimate.
    """
    train, folds, probe = bank.train, bank.folds, bank.provenance.probe
    if folds is None or not probe or probe.get("adapted") or not bank.is_own_train:
        return {}
    if np.count_nonzero(bank.counts) < FEWEST_CLASSES:
        return {}
    class_folds = frequency_rank(bank.counts) % FOLDS  # so that each fold has large and small classes
    found = defaultdict(list)
    rounds = 0
    for fold in progress(_used_folds(folds), "Leaving classes out", unit="fold"):
        is_unknown = class_folds[train.labels] == fold
        is_held = (folds == fold) & ~is_unknown
        if not (is_unknown.any() and is_held.any()):
            continue
        rest = train.take(~is_unknown & ~is_held)
        classes, labels = np.unique(rest.labels, return_inverse=True)
        top, refitted = _refitted(bank, replace(rest, labels=labels), classes, scorer.device)
        known, unknown = (top.seen(train.take(_some(mask))) for mask in (is_held, is_unknown))
        rounds += 1
        for label, config in configs.items():
            with caught(problems, label), suppress(NotApplicable):  # it then has no estimate, but keeps its figures
                detector = refitted.fit(config)
                known_scores, unknown_scores = refitted.score(detector, known), refitted.score(detector, unknown)
                found[label].append(LeftOut(known_scores, known.labels, unknown_scores, unknown.labels))
        del refitted, rest, known, unknown
    return {label: turns for label, turns in found.items() if len(turns) == rounds}


def as_if_unknown(turns: list[LeftOut], held: np.ndarray, held_labels: np.ndarray) -> np.ndarray:
    """Return scores that stand for unknown images, on the scale of the held-out scores, equally many of each class.

    The turns' models are others than the run's, so a score carries over by its rank among the known images.
    """
    known, known_labels, unknown, labels = map(np.concatenate, zip(*turns, strict=True))
    shares = (np.arange(EACH_CLASS) + 0.5) / EACH_CLASS
    typical = np.concatenate([np.quantile(unknown[rows], shares) for rows in members_of(labels)])
    ranks = np.linspace(0, 1, 201)
    theirs, ours = (
        np.quantile(scores, ranks, method="inverted_cdf", weights=1 / np.bincount(of)[of])
        for scores, of in ((known, known_labels), (held, held_labels))
    )
    return np.interp(typical, theirs, ours) + (typical - theirs[-1]).clip(min=0)


def _some(mask: np.ndarray) -> np.ndarray:
    """Return the indices of at most `MOST_COMPARED` of a mask's images, evenly spaced."""
    rows = np.flatnonzero(mask)
    return (
        rows[np.unique(np.linspace(0, len(rows) - 1, MOST_COMPARED).astype(int))] if len(rows) > MOST_COMPARED else rows
    )


def balanced_auroc(known: np.ndarray, known_labels: np.ndarray, ood: np.ndarray, ood_labels: np.ndarray) -> float:
    """Return the AUROC with every class weighted alike on both sides, so that the rare classes count.

    >>> balanced_auroc(np.array([1.0, 1, 1, 5]), np.array([0, 0, 0, 1]), np.array([3.0]), np.array([2]))
    50.0
    """
    weights, ood_weights = (1 / np.bincount(labels)[labels] for labels in (known_labels, ood_labels))
    beaten = (np.sign(ood[:, None] - known) + 1) / 2  # a tie counts half
    return 100 * float(ood_weights @ beaten @ weights / ood_weights.sum() / weights.sum())
