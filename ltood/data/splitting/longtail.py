"""Long-tailed splits, and the many, medium and few-shot groups."""

import numpy as np

GROUPS = ("many", "medium", "few")


def long_tail_counts(largest: int, classes: int, imbalance: float) -> list[int]:
    """Return the standard class sizes: exponential from `largest` down to `largest / imbalance`, truncated."""
    return [max(int(largest * (1 / imbalance) ** (c / max(classes - 1, 1))), 1) for c in range(classes)]


def frequency_rank(counts: np.ndarray) -> np.ndarray:
    """Return each class's rank by size, 0 for the largest. Classes of equal size keep their label order."""
    return np.argsort(np.argsort(-counts, kind="stable"))


def place_in_class(labels: np.ndarray) -> np.ndarray:
    """Return, for each image, how many of its class come before it."""
    order = np.argsort(labels, kind="stable")
    place = np.empty(len(labels), dtype=np.int64)
    place[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return place


def long_tail(labels: np.ndarray, imbalance: float) -> np.ndarray:
    """Return a mask of the images that stay: the first of each class in file order, as in every published baseline."""
    counts = np.bincount(labels)
    quota = np.zeros_like(counts)
    present = counts > 0
    profile = np.array(long_tail_counts(counts.max(), present.sum(), imbalance))
    quota[present] = profile[frequency_rank(counts[present])]
    return place_in_class(labels) < quota[labels]


def leftover(labels: np.ndarray, kept: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Return the indices of about 1,000 images that are not `kept`, at least 10 a class where there are so many.

    A group with a kept image gives none, so the result may be empty.
    """
    spare = np.flatnonzero(~kept if groups is None else ~np.isin(groups, groups[kept]))
    return spare[place_in_class(labels[spare]) < max(1000 // len(np.unique(labels)), 10)]


def shot_groups(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return a mask over the classes for each of `GROUPS`. Classes of one size share a group.

    Up to 100 classes are cut into thirds by size, as CIFAR-LT is. Each further class lets either end grow by one, up
    to ImageNet-LT's bounds of over 100 and under 20 images. So no cut jumps when a class is added.

    A class with under 20 images and under a twentieth of the largest is few-shot whatever is added. Many classes of
    one size, at most half the largest, stay few-shot until smaller classes fill that end without them. A tie of
    under a twentieth of the classes (or of 100) is medium-shot, as in the published rule.

    >>> {group: mask.tolist() for group, mask in shot_groups(np.array([500, 5, 500])).items()}
    {'many': [True, False, True], 'medium': [False, False, False], 'few': [False, True, False]}
    """
    sizes = np.sort(counts[counts > 0])[::-1]
    largest, smallest = sizes[[0, -1]]
    in_thirds = min(len(sizes), 100)
    further = len(sizes) - in_thirds
    top, bottom = 34 * in_thirds // 100, in_thirds - 1 - 67 * in_thirds // 100
    top = int(np.clip(np.sum(sizes > 100), top, top + further))
    bottom = int(np.clip(np.sum(sizes < 20), bottom, bottom + further))
    few = counts < max(sizes[-bottom - 1], min(20, largest / 20))
    edge = sizes[-max(bottom, 1)]  # the size that may tie across the cut
    if 2 * edge <= largest and (edge == smallest or 20 * np.sum(sizes == edge) >= in_thirds):
        few |= counts == edge
    many = ~few & ((counts > sizes[top]) | ((counts == largest) & (largest >= 2 * smallest)))
    return {"many": many, "medium": ~many & ~few, "few": few}
