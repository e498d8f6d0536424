"""Long-tailed splits, and the many, medium and few-shot groups."""

import numpy as np

GROUPS = ("many", "medium", "few")


def long_tail_counts(largest: int, classes: int, imbalance: float) -> list[int]:
    """The standard profile: exponential from `largest` down to `largest / imbalance`, truncated."""
    return [max(int(largest * (1 / imbalance) ** (c / max(classes - 1, 1))), 1) for c in range(classes)]


def frequency_rank(counts: np.ndarray) -> np.ndarray:
    """0 for the largest class. Classes of equal size keep their label order."""
    return np.argsort(np.argsort(-counts, kind="stable"))


def place_in_class(labels: np.ndarray) -> np.ndarray:
    """For each image, how many of its class come before it."""
    order = np.argsort(labels, kind="stable")
    place = np.empty(len(labels), dtype=np.int64)
    place[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return place


def long_tail(labels: np.ndarray, imbalance: float) -> np.ndarray:
    """Which images stay: the first of each class in file order, as in every published baseline."""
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
    """A mask over the classes for each group. Classes with no training image are few-shot.

    Up to 100 classes are cut into thirds by size, as CIFAR-LT is. More are cut at 100 and 20 images, as ImageNet-LT
    is. Where the largest class is at least twice the smallest, neither end is left empty: the cut is then by thirds,
    and classes of the largest and smallest size belong to their end even if they tie across a cut.

    >>> {group: mask.tolist() for group, mask in shot_groups(np.array([500, 5, 500])).items()}
    {'many': [True, False, True], 'medium': [False, False, False], 'few': [False, True, False]}
    """
    sizes = np.sort(counts[counts > 0])[::-1]
    largest, smallest = sizes[[0, -1]]
    is_imbalanced = largest >= 2 * smallest
    if len(sizes) > 100 and (not is_imbalanced or (largest > 100 and smallest < 20)):
        many = counts > 100
        few = counts < 20
    else:
        many = counts > sizes[34 * len(sizes) // 100]
        few = counts < sizes[67 * len(sizes) // 100]
    if is_imbalanced:
        many |= counts == largest
        few |= counts == smallest
    return {"many": many, "medium": ~many & ~few, "few": few}
