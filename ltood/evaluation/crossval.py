"""Fitting a frozen backbone's head and detectors again without some of the training images.

Without one fold of images, they score that fold as they would new images. Without some classes too, they score
those classes as they would unknown ones. Neither works for a network that was itself trained on these images.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch

from ltood.data.splitting.folds import ALWAYS_TRAINED, FOLDS, assign_folds
from ltood.data.splitting.longtail import frequency_rank
from ltood.errors import require
from ltood.evaluation.scorer import Config, Scorer, skipping
from ltood.features.bank import Bank
from ltood.features.embedded import Embedded
from ltood.metrics.metrics import shares_below
from ltood.models.probe import fit_probe
from ltood.runtime.progress import progress

FEWEST_CLASSES = 3  # with one left out, two must remain


@dataclass(frozen=True)
class OutOfFold:
    """The training images that have been held out, in their own order, as a head that had not seen them saw them."""

    images: Embedded
    predicted: np.ndarray
    scores: dict[str, np.ndarray]  # by detector
    outlier_scores: dict[str, dict[str, np.ndarray]]  # by detector, and then by the set's key


class CrossValidation:
    def __init__(self, bank: Bank, device: torch.device) -> None:
        assert bank.provenance.probe is not None
        self.bank = bank
        self.probe = bank.provenance.probe
        self.device = device
        train = bank.train
        self.folds = assign_folds(train.features.numpy(), train.labels, train.groups)

    def _refit(self, train: Embedded, classes: int) -> Scorer:
        features = train.features.to(self.device)
        weight, bias = fit_probe(features, torch.as_tensor(train.labels, device=self.device), classes, **self.probe)
        return Scorer(train, weight, bias, device=self.device)

    def out_of_fold(self, configs: dict[str, Config], outliers: dict[str, Embedded]) -> OutOfFold:
        """The `outliers` are dealt to the same refitted models. The final one would put them on another scale."""
        train = self.bank.train
        is_held = self.folds != ALWAYS_TRAINED
        require(is_held.any(), "data.train has too few different images to hold some out; add data.val")
        predicted = np.zeros(len(train), dtype=np.int64)
        scores = {label: np.zeros(len(train)) for label in configs}
        outlier_scores = {label: {key: np.zeros(len(one)) for key, one in outliers.items()} for label in configs}
        folds = np.unique(self.folds[is_held])
        for place, fold in enumerate(progress(folds, "Cross-validating", unit="fold")):
            dealt = {key: one.digests % len(folds) == place for key, one in outliers.items()}
            shares = {key: _without_logits(outliers[key].take(mask)) for key, mask in dealt.items() if mask.any()}
            mask = self.folds == fold
            scorer = self._refit(train.take(~mask), self.bank.num_classes)
            held = train.take(mask)
            weight, bias = scorer.training.head
            predicted[mask] = torch.addmm(bias, held.features.to(self.device), weight.T).argmax(1).cpu().numpy()
            for label in list(scores):
                with skipping(lambda reason, label=label: scores.pop(label)):  # type: ignore[misc]
                    detector = scorer.fit(configs[label])
                    scores[label][mask] = scorer.score(detector, held)
                    for key, share in shares.items():
                        outlier_scores[label][key][dealt[key]] = scorer.score(detector, share)
        scores = {label: values[is_held] for label, values in scores.items()}
        return OutOfFold(train.take(is_held), predicted[is_held], scores, outlier_scores)

    def classes_left_out(self, configs: dict[str, Config]) -> dict[str, np.ndarray]:
        """Each detector's AUROC in each fold, with a fifth of the classes as the unknown ones."""
        train, counts = self.bank.train, self.bank.counts
        if np.count_nonzero(counts) < FEWEST_CLASSES:
            return {}
        class_folds = frequency_rank(counts) % FOLDS  # so that each fold has large and small classes
        found = defaultdict(list)
        rounds = 0
        for fold in progress(range(FOLDS), "Leaving classes out", unit="fold"):
            is_unknown = class_folds[train.labels] == fold
            is_held = (self.folds == fold) & ~is_unknown
            if not (is_unknown.any() and is_held.any()):
                continue
            rest = train.take(~is_unknown & ~is_held)
            classes, labels = np.unique(rest.labels, return_inverse=True)
            scorer = self._refit(replace(rest, labels=labels), len(classes))
            known, unknown = train.take(is_held), train.take(is_unknown)
            rounds += 1
            for label, config in configs.items():
                with skipping(lambda reason: None):
                    detector = scorer.fit(config)
                    pair = scorer.score(detector, known), scorer.score(detector, unknown)
                    found[label].append(balanced_auroc(pair[0], known.labels, pair[1], unknown.labels))
        return {label: np.array(values) for label, values in found.items() if len(values) == rounds}


def _without_logits(embedded: Embedded) -> Embedded:
    """So that a detector takes them from the head that it was fitted with."""
    return replace(embedded, outputs={name: values for name, values in embedded.outputs.items() if name != "logits"})


def balanced_auroc(known: np.ndarray, known_labels: np.ndarray, ood: np.ndarray, ood_labels: np.ndarray) -> float:
    """AUROC with every class weighted alike on both sides, so that the rare classes count.

    >>> balanced_auroc(np.array([1.0, 1, 1, 5]), np.array([0, 0, 0, 1]), np.array([3.0]), np.array([2]))
    50.0
    """
    beaten = np.mean([shares_below(np.sort(known[known_labels == c]), ood) for c in np.unique(known_labels)], 0)
    return 100 * float(np.mean([beaten[ood_labels == c].mean() for c in np.unique(ood_labels)]))
