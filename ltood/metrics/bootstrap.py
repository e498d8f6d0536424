"""How much of a difference in AUROC is the luck of which images were tested, and of the seeds."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ltood.metrics.thresholds import Scores

DRAWS = 500


def weighted_auroc(known: np.ndarray, ood: np.ndarray, known_times: np.ndarray, ood_times: np.ndarray) -> np.ndarray:
    """Return the AUROC for each column of `times`, which says how often a resample holds each image."""
    order = np.argsort(known)
    below = np.zeros((len(known) + 1, known_times.shape[1]), dtype=np.int32)
    np.cumsum(known_times[order], axis=0, out=below[1:])
    low, high = (np.searchsorted(known[order], ood, side) for side in ("left", "right"))
    twice_beaten = np.einsum("id,id->d", below[low] + below[high], ood_times, dtype=np.int64)
    return 50 * twice_beaten / below[-1] / ood_times.sum(0)


def resampled_auroc(runs: list[dict[str, Scores]], draws: int = DRAWS) -> dict[str, np.ndarray]:
    """Return, by detector, the mean AUROC over OOD sets and runs in each resample.

    All detectors and runs see the same resamples, so their differences are paired.

    Plain resamples can only repeat the images at hand, so one image, or a perfect separation, would show no
    uncertainty at all. The smaller side of each pair of sets therefore has one more image to draw: an unseen one,
    which a detector ranks at random. Among n images its weight is 1 / (n + 1), so large sets do not notice it.
    """
    rng = np.random.default_rng(0)
    first = next(iter(runs[0].values()))
    labels = dict.fromkeys(label for run in runs for label in run)

    def times(count: int) -> np.ndarray:
        columns = [np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(draws)]
        return np.stack(columns, 1, dtype=np.int16)

    test_times = times(len(first.test))
    found = defaultdict(list)
    for name, ood_labels in first.ood_labels.items():
        moved = int((ood_labels >= 0).sum())
        known_times = np.concatenate([test_times, times(moved)]) if moved else test_times
        ood_times = times(len(ood_labels) - moved)
        smaller = min(len(known_times), len(ood_times))
        unseen_share = rng.binomial(smaller, 1 / (smaller + 1), draws) / smaller
        unseen_auroc = {label: rng.uniform(0, 100, draws) for label in labels}
        for run in runs:
            for label, scores in run.items():
                known, _, ood = scores.sides(name)
                seen_auroc = weighted_auroc(known, ood, known_times, ood_times)
                found[label].append((1 - unseen_share) * seen_auroc + unseen_share * unseen_auroc[label])
    return {label: np.mean(values, 0) for label, values in found.items()}


def interval(values: np.ndarray, measured: float | None = None) -> tuple[float, float]:
    """Return the central 95% of the resampled values, widened if need be to hold the measured one.

    >>> interval(np.arange(201.0)), interval(np.arange(201.0), measured=200)
    ((5.0, 195.0), (5.0, 200.0))
    """
    ends = list(np.percentile(values, [2.5, 97.5]))
    if measured is not None:
        ends.append(measured)
    return float(min(ends)), float(max(ends))


class Gain(NamedTuple):
    """One method's figure, in percent, against another's.

    Attributes:
        ours: The figure of each seed.
        theirs: The same for the other method.
        image_variance: The variance of the difference of the means over other test images, for these very models.
    """

    ours: Sequence[float]
    theirs: Sequence[float]
    image_variance: float

    @property
    def mean(self) -> float:
        return float(np.mean(self.ours) - np.mean(self.theirs))

    def interval(self, comparisons: int = 1) -> tuple[float, float] | None:
        """Return an interval over seeds and images, such that `comparisons` of them all hold with a chance of 95%.

        Each source of variance is weighted by the square of its own t quantile (Banerjee's interval), at Bonferroni's
        level. That holds whatever the two methods' variances are. Welch's narrower interval does not with few seeds.
        A single seed says nothing of the others, and so gives None.
        """
        from scipy.special import ndtri, stdtrit

        if min(len(self.ours), len(self.theirs)) < 2:
            return None
        level = 1 - 0.025 / comparisons
        squared = ndtri(level) ** 2 * self.image_variance
        for seeds in (self.ours, self.theirs):
            squared += stdtrit(len(seeds) - 1, level) ** 2 * np.var(seeds, ddof=1) / len(seeds)
        half = float(np.sqrt(squared))
        return max(self.mean - half, -100), min(self.mean + half, 100)
