"""How much of a difference in AUROC is the luck of which images were tested."""

from collections import defaultdict

import numpy as np

from ltood.evaluation.thresholds import Scores

DRAWS = 500


def weighted_auroc(known: np.ndarray, ood: np.ndarray, known_times: np.ndarray, ood_times: np.ndarray) -> np.ndarray:
    """AUROC for each column of `times`, which says how often a resample holds each image."""
    order = np.argsort(known)
    below = np.zeros((len(known) + 1, known_times.shape[1]), dtype=np.int32)
    np.cumsum(known_times[order], axis=0, out=below[1:])
    low, high = (np.searchsorted(known[order], ood, side) for side in ("left", "right"))
    twice_beaten = np.einsum("id,id->d", below[low] + below[high], ood_times, dtype=np.int64)
    return 50 * twice_beaten / below[-1] / ood_times.sum(0)


def resampled_auroc(runs: list[dict[str, Scores]], draws: int = DRAWS) -> dict[str, np.ndarray]:
    """By detector, the mean AUROC over OOD sets and runs in each resample.

    All detectors and runs see the same resamples, so their differences are paired.
    """
    rng, first = np.random.default_rng(0), next(iter(runs[0].values()))

    def times(count: int) -> np.ndarray:
        columns = [np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(draws)]
        return np.stack(columns, 1, dtype=np.int16)

    test_times, found = times(len(first.test)), defaultdict(list)
    for name, labels in first.ood_labels.items():
        moved = int((labels >= 0).sum())
        known_times = np.concatenate([test_times, times(moved)]) if moved else test_times
        ood_times = times(len(labels) - moved)
        for run in runs:
            for label, scores in run.items():
                known, _, ood = scores.sides(name)
                found[label].append(weighted_auroc(known, ood, known_times, ood_times))
    return {label: np.mean(values, 0) for label, values in found.items()}


def interval(values: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
