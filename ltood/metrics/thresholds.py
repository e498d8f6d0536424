"""Accept or reject: a threshold from held-out ID images, and the rates that it gives."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ltood.data.splitting.longtail import shot_groups
from ltood.errors import InputError, require
from ltood.metrics.budget import threshold_for_error
from ltood.results import OperatingPoint, RejectedClass

WORST_CLASSES = 5
WHOLE_CLASS = 4  # held-out images; a class with fewer counts for less
RARE_IMAGES = 60  # with fewer, one odd image would set the threshold


def require_keep(keep: float) -> None:
    require(1 <= keep < 100, f"keep is the percentage of ID images to accept, such as 95, so not {keep}")


def most_keep(count: int) -> float:
    """Return the largest percentage that a threshold from so many held-out images can promise to keep.

    >>> most_keep(19), most_keep(9)
    (95.0, 90.0)
    """
    return 100 * count / (count + 1)


def require_supported_keep(keep: float, count: int) -> None:
    """Refuse a `keep` that a threshold from `count` held-out images cannot promise."""
    require_keep(keep)
    require(
        keep <= most_keep(count),
        f"Keeping {keep:g}% takes {math.ceil(round(keep / (100 - keep), 6)):,} held-out images, and there are "
        f"{count:,}. They support a keep of at most {math.floor(100 * most_keep(count)) / 100:g}.",
    )


class PValues(NamedTuple):
    """A step function from a score to the chance that a known image scores at least as high.

    Attributes:
        knots: The held-out scores, in order.
        steps: One more: the p-value of a score that has so many knots below it.

    >>> PValues.from_held_out(np.array([1.0, 2, 3])).of(np.array([0.0, 3, 9])).tolist()
    [1.0, 0.5, 0.25]
    >>> PValues.from_held_out(np.arange(1.0, 40)).threshold(keep=95)
    38.0
    """

    knots: np.ndarray
    steps: np.ndarray

    @classmethod
    def from_held_out(
        cls, scores: np.ndarray, labels: np.ndarray | None = None, is_rare: np.ndarray | None = None
    ) -> "PValues":
        """Return the conformal p-values, or with `labels` the largest of three.

        The second counts every class alike. The third is the plain share among the images that `is_rare` marks,
        since a conformal p-value from so few would reject next to nothing. Beyond the highest score that
        one of these has seen, it can tell no more, and the others decide.
        """
        order = np.argsort(scores)

        def steps(weights: np.ndarray, new: float) -> np.ndarray:
            above = np.append(np.cumsum(weights[order][::-1])[::-1], 0)
            return np.where(above > 0, (above + new) / ((above[0] + new) or 1), 0)

        found = [np.arange(len(scores) + 1, 0, -1) / (len(scores) + 1)]
        if labels is not None and is_rare is not None:
            weights = 1 / np.bincount(labels)[labels].clip(min=WHOLE_CLASS)
            usual_weight = np.square(weights).sum() / weights.sum()  # of a new image, which counts as one more
            found += [steps(weights, usual_weight), steps(is_rare.astype(float), 0)]
        return cls(scores[order], np.max(found, 0))

    def of(self, scores: np.ndarray) -> np.ndarray:
        return self.steps[np.searchsorted(self.knots, scores, "left")]

    def threshold(self, keep: float) -> float:
        """Return the score above which the p-value is at most `1 - keep / 100`, or else the highest held-out one."""
        require_keep(keep)
        return float(self.knots[np.sum(self.steps[:-1] > 1 - keep / 100 + 1e-12) - 1])


def calibration_half(labels: np.ndarray) -> np.ndarray:
    """Return a mask of every other test image, class by class. It stands in where there is no `val`."""
    mask = np.zeros(len(labels), dtype=bool)
    mask[np.argsort(labels, kind="stable")[::2]] = True
    return mask


def group_names(groups: dict[str, np.ndarray]) -> list[str]:
    """Return the name of each class's group, from the groups' masks."""
    return np.select(list(groups.values()), list(groups), "").tolist()


class Answered(NamedTuple):
    """The known images behind a run's scores. Formats 1 and 2 did not keep this."""

    held_labels: np.ndarray  # of the images that set the thresholds
    held_predicted: np.ndarray | None  # None without logits, like the next
    test_predicted: np.ndarray | None
    test_identities: np.ndarray


@dataclass
class Scores:
    """One detector's score for every image, and what is needed to read them."""

    test: np.ndarray
    ood: dict[str, np.ndarray]
    calibration: np.ndarray
    labels: np.ndarray
    ood_labels: dict[str, np.ndarray]  # -1, except for the images that count as ID (SC-OOD)
    rated: np.ndarray  # the test images that took no part in the calibration
    counts: np.ndarray
    groups: dict[str, np.ndarray] = field(default_factory=dict)  # many, medium and few; by default from `counts`
    shifted: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of all the sets of shifted known images
    answered: Answered | None = None  # without it, every held-out image counts alike
    stand_ins: np.ndarray = field(default_factory=lambda: np.zeros(0))  # for unknown images, where there is no OOD set

    def __post_init__(self) -> None:
        self.groups = self.groups or shot_groups(self.counts)

    def sides(self, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, for one OOD set, the ID scores, their labels, and the OOD scores."""
        moved, scores = self.ood_labels[name] >= 0, self.ood[name]
        labels = np.concatenate([self.labels, self.ood_labels[name][moved]])
        return np.concatenate([self.test, scores[moved]]), labels, scores[~moved]

    def outliers(self) -> dict[str, np.ndarray]:
        return {name: scores[self.ood_labels[name] < 0] for name, scores in self.ood.items()}

    def rejected_by_class(self, threshold: float) -> list[RejectedClass]:
        """Return, for each class that has rated test images, the share of them above the threshold."""
        labels = self.labels[self.rated]
        images, rejected = np.bincount(labels), np.bincount(labels, self.test[self.rated] > threshold)
        return [
            RejectedClass(label=label, rejected=100 * float(rejected[label] / images[label]), images=int(images[label]))
            for label in np.flatnonzero(images).tolist()
        ]

    def worst_classes(self, threshold: float) -> list[RejectedClass]:
        by_class = [row for row in self.rejected_by_class(threshold) if row["rejected"]]
        return sorted(by_class, key=lambda row: (-row["rejected"], -row["images"]))[:WORST_CLASSES]

    @cached_property
    def p_values(self) -> PValues:
        """The rare classes are the few-shot ones, and the next smallest until they have `RARE_IMAGES` between them."""
        if self.answered is None:
            return PValues.from_held_out(self.calibration)
        labels = self.answered.held_labels
        sizes = self.counts[labels]
        is_rare = self.groups["few"][labels] | (sizes <= np.sort(sizes)[:RARE_IMAGES][-1])
        return PValues.from_held_out(self.calibration, labels, is_rare)

    def operating_point(self, keep: float) -> OperatingPoint:
        """Return the threshold that keeps so many percent of the known images, of rare classes too."""
        return self._point_at(self.p_values.threshold(keep), keep)

    def point_within_budget(self, max_error: float, keep: float) -> OperatingPoint:
        """Return the loosest threshold that keeps an error budget, and is no looser than that of `keep`."""
        answered = self.answered
        if answered is None or answered.held_predicted is None:
            raise InputError(
                "max_error needs the held-out images' classes, which this run has not kept. Evaluate it again."
            )
        is_wrong, loosest = answered.held_predicted != answered.held_labels, self.p_values.threshold(keep)
        value = threshold_for_error(self.calibration, answered.held_labels, is_wrong, max_error, loosest)
        point = self._point_at(
            value, keep if value == loosest else round(100 * float(np.mean(self.calibration <= value)), 1)
        )
        return {**point, "max_error": max_error}

    def _point_at(self, value: float, keep: float) -> OperatingPoint:
        rejected, labels = self.test[self.rated] > value, self.labels[self.rated]
        groups = {"all": np.ones(len(labels), bool)} | {k: v[labels] for k, v in self.groups.items()}
        recall = {name: 100 * float(np.mean(scores > value)) for name, scores in self.outliers().items()}
        return {
            "keep": keep,
            "value": value,
            "id_rejected": {k: 100 * float(rejected[m].mean()) if m.any() else None for k, m in groups.items()},
            "worst_classes": self.worst_classes(value),
            "ood_recall": {"mean": float(np.mean(list(recall.values()))) if recall else None, "sets": recall},
            "error": self._error_among_accepted(value),
            "estimated_recall": 100 * float(np.mean(self.stand_ins > value)) if len(self.stand_ins) else None,
        }

    def _error_among_accepted(self, threshold: float) -> float | None:
        accepted = self.rated & (self.test <= threshold)
        if self.answered is None or self.answered.test_predicted is None or not accepted.any():
            return None
        return 100 * float(np.mean((self.answered.test_predicted != self.labels)[accepted]))
