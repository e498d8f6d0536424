"""Accept or reject: a threshold from held-out ID images, and the rates that it gives."""

import math
from dataclasses import dataclass, field

import numpy as np

from ltood.data.splitting.longtail import shot_groups
from ltood.errors import require
from ltood.results import OperatingPoint, RejectedClass

WORST_CLASSES = 5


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


def threshold_for(held_out: np.ndarray, keep: float) -> float:
    """Return the score above which an image is rejected.

    Of n held-out scores it is the ceil((n + 1) keep)-th smallest, so that a new ID image is kept with
    at least that chance. With too few images for that, it is their largest.

    >>> threshold_for(np.arange(1.0, 40), keep=95)
    38.0
    """
    require_keep(keep)
    return float(np.sort(held_out)[min(math.ceil(round((len(held_out) + 1) * keep / 100, 9)), len(held_out)) - 1])


def p_values(sorted_held_out: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return `(1 + held-out scores that are at least as high) / (n + 1)`. It is at most p with chance p.

    >>> p_values(np.array([1.0, 2, 3]), np.array([0.0, 3, 9])).tolist()
    [1.0, 0.5, 0.25]
    """
    count = len(sorted_held_out)
    return (1 + count - np.searchsorted(sorted_held_out, scores, "left")) / (count + 1)


def calibration_half(labels: np.ndarray) -> np.ndarray:
    """Return a mask of every other test image, class by class. It stands in where there is no `val`."""
    mask = np.zeros(len(labels), dtype=bool)
    mask[np.argsort(labels, kind="stable")[::2]] = True
    return mask


def group_names(groups: dict[str, np.ndarray]) -> list[str]:
    """Return the name of each class's group, from the groups' masks."""
    return np.select(list(groups.values()), list(groups), "").tolist()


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

    def operating_point(self, keep: float) -> OperatingPoint:
        value = threshold_for(self.calibration, keep)
        rejected, labels = self.test[self.rated] > value, self.labels[self.rated]
        groups = {"all": np.ones(len(labels), bool)} | {k: v[labels] for k, v in self.groups.items()}
        recall = {name: 100 * float(np.mean(scores > value)) for name, scores in self.outliers().items()}
        return {
            "keep": keep,
            "value": value,
            "id_rejected": {k: 100 * float(rejected[m].mean()) if m.any() else None for k, m in groups.items()},
            "worst_classes": self.worst_classes(value),
            "ood_recall": {"mean": float(np.mean(list(recall.values()))) if recall else None, "sets": recall},
        }
