"""The training images that a person should look at: wrong labels, junk, and near-duplicates under different labels."""

from typing import NamedTuple

import numpy as np
import torch

from ltood.data.images import ImageSet
from ltood.data.splitting.series import Likeness
from ltood.detectors.left_out import left_out
from ltood.evaluation.mistakes import SIDE, thumbnail
from ltood.features.bank import Bank
from ltood.features.embedded import Embedded
from ltood.features.label_noise import Metric, judge_labels

COLUMNS = ("file", "label", "suggested", "reason")
WRONG, DOUBTFUL, STRAY_IMAGE = "probably the wrong label", "looks like another class", "unlike every class"
ASSUMED_SHARE = 0.05  # of wrong labels, for the list: a person can pass over a false alarm, and cannot see a miss
LEAST_CHANCE = 0.1
STRAY = 6.0  # median deviations of the log distance, which is four standard ones
MOST_SHOWN = 48


class Suspect(NamedTuple):
    """A row of `suspects.csv`. Its image has the place `place` in `images`."""

    images: ImageSet
    place: int
    label: str
    suggested: str
    reason: str

    def cells(self) -> dict[str, str]:
        return dict(zip(COLUMNS, (self.images.name(self.place), self.label, self.suggested, self.reason), strict=True))

    @property
    def is_sure(self) -> bool:
        return self.reason not in (DOUBTFUL, STRAY_IMAGE)


def find_suspects(bank: Bank) -> list[Suspect] | None:
    """Return the suspects, the surest first, or None for a run that cannot tell.

    A network that was trained in full has learnt its wrong labels, so only a fixed backbone's features show them.
    """
    train = bank.train
    if not (bank.provenance.probe and bank.is_own_train and train.images):
        return None
    names = bank.classes or [str(label) for label in range(bank.num_classes)]
    verdicts = judge_labels(train.backbone_output, torch.as_tensor(train.labels))
    chances = verdicts.chance_wrong(ASSUMED_SHARE).numpy()
    found: dict[int, tuple[str, str]] = {}
    for rows in Likeness(train.backbone_output.numpy(), train.labels).copies():
        likeliest = rows[chances[rows].argmin()]
        for index in rows[train.labels[rows] != train.labels[likeliest]].tolist():
            reason = f"a near-duplicate of {train.name(likeliest)}, which has another label"
            found.setdefault(index, (names[train.labels[likeliest]], reason))
    for index in np.argsort(-chances, kind="stable")[: np.sum(chances >= LEAST_CHANCE)].tolist():
        found.setdefault(index, (names[verdicts.rival[index]], DOUBTFUL if verdicts.trusted[index] else WRONG))
    for index in _strays(train):
        found.setdefault(index, ("", STRAY_IMAGE))
    junk, reasons = bank.junk or (train.images, [])
    suspects = [Suspect(junk, place, names[junk.labels[place]], "", reason) for place, reason in enumerate(reasons)]
    suspects += [Suspect(train.images, place, names[train.labels[place]], *rest) for place, rest in found.items()]
    return sorted(suspects, key=lambda one: not one.is_sure)


def _strays(train: Embedded) -> list[int]:
    """Return the images that lie far from every class, the farthest first, each judged by a fit to the others."""
    statistics, whiten = Metric.of(train.backbone_output, torch.as_tensor(train.labels))
    sizes = statistics.counts[statistics.index]
    distances, _ = left_out(statistics, whiten, statistics.means @ whiten)
    logs = (distances * (sizes - 1) / sizes).clamp(min=1e-3).log().numpy()  # a small class's mean is itself astray
    excess = logs - np.median(logs) - STRAY * np.median(np.abs(logs - np.median(logs)))
    return np.argsort(-excess, kind="stable")[: np.sum(excess > 0)].tolist()


def shown(suspects: list[Suspect]) -> list[dict[str, str]]:
    """Return the first suspects with their thumbnails, so that a report needs no data."""
    return [one.cells() | {"png": thumbnail(one.images.open(one.place, SIDE))} for one in suspects[:MOST_SHOWN]]
