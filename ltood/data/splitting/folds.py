"""Dividing a training set into stratified random fifths, with each group and each series of shots in one of them.

If a series lies on both sides of a split, the held-out images are too easy, and a threshold that is set on them
rejects far more new images than it promises.
"""

import numpy as np
from PIL import Image

from ltood.data.images import ImageSet
from ltood.data.splitting.series import Likeness, members_of
from ltood.errors import require

FOLDS = 5
ALWAYS_TRAINED = -1  # the fold of images that their class cannot do without


def held_out(train: ImageSet) -> np.ndarray:
    """Return a mask of about a fifth of the images, to stand in for `val`: the fold that is nearest to that size.

    The network never learns these images, so only near-duplicates stay together, and no whole scene is taken from it.
    """
    require_divisible(train)
    folds = assign_folds(thumbnails(train), train.labels, train.groups, by_scene=False)
    sizes = np.bincount(folds[folds != ALWAYS_TRAINED], minlength=FOLDS)
    return folds == np.where(sizes > 0, np.abs(sizes - len(train) / FOLDS), np.inf).argmin()


def assign_folds(
    vectors: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None, by_scene: bool = True
) -> np.ndarray:
    """Return each image's fold, from 0 to 4, or `ALWAYS_TRAINED`. Leaving out any fold leaves every class an image.

    Args:
        vectors: (N, d), near each other for images that look alike.
        labels: (N,) classes.
        groups: (N,) numbers of patients, cameras or days. The images of a group share a fold.
        by_scene: Whether series that resemble each other share a fold too.

    >>> shots = np.array([[0.0], [0.0], [9.0], [9.0], [50.0]])
    >>> assign_folds(shots, np.array([0, 0, 0, 0, 1])).tolist()
    [1, 1, 0, 0, -1]
    """
    if not len(labels):
        return np.zeros(0, dtype=np.int64)
    units = units_of(vectors, labels, groups, by_scene)
    folds = _dealt(units, labels)
    needed = [np.bincount(units[rows]).argmax() for rows in members_of(labels) if np.ptp(folds[rows]) == 0]
    return np.where(np.isin(units, needed), ALWAYS_TRAINED, folds)


def units_of(vectors: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, by_scene: bool) -> np.ndarray:
    """Return a number for each image, which is equal for those that must share a fold."""
    likeness = Likeness(np.asarray(vectors, dtype=np.float32), labels)
    given = [] if groups is None else [rows for rows in members_of(groups) if len(rows) > 1]
    copies = list(likeness.copies())
    for found in ([*copies, *likeness.series(by_scene)], copies):
        units = _united([*given, *found], len(labels))
        if not given or np.bincount(units).max() <= len(labels) / 2:
            return units
    return _united(given, len(labels))  # something like a black frame from every camera has linked most of the groups


def _united(sets: list[np.ndarray], images: int) -> np.ndarray:
    """Return a number for each image, which is equal within each set, and so across sets that overlap."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = np.hstack([np.zeros((2, 0), dtype=np.int64), *([rows[:-1], rows[1:]] for rows in sets)])
    return connected_components(coo_array((np.ones(links.shape[1]), links), (images, images)), directed=False)[1]


def _dealt(units: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return folds in which each unit has gone to the one with least of its classes, and then least of all.

    The largest units go first, and those of one size in a seeded random order.
    """
    folds = np.empty(len(labels), dtype=np.int64)
    held = np.zeros((FOLDS, labels.max() + 1), dtype=np.int64)
    sizes = np.zeros(FOLDS, dtype=np.int64)
    shuffled = np.random.RandomState(0).permutation(units.max() + 1)[units]
    for rows in sorted(members_of(shuffled), key=len, reverse=True):
        fold = np.lexsort((sizes, held[:, np.unique(labels[rows])].sum(1)))[0]
        folds[rows] = fold
        np.add.at(held[fold], labels[rows], 1)
        sizes[fold] += len(rows)
    return folds


def thumbnails(images: ImageSet) -> np.ndarray:
    """Return each image's 8 x 8 pattern at a standard brightness and contrast, and then its brightness: (N, 193)."""

    def describe(row: int) -> np.ndarray:
        small = images.store.open(row, 32, images.bits).resize((8, 8), Image.Resampling.BOX)
        pixels = np.asarray(small, dtype=np.float32).ravel()
        return np.append((pixels - pixels.mean()) / (pixels.std() + 1), pixels.mean() / 255)

    return np.array(list(images.each(describe, "Comparing the images of")), dtype=np.float32)


def require_divisible(train: ImageSet) -> None:
    """Refuse a set in which most images are of classes that lie in one group, as no figure could cover them."""
    if train.groups is None:
        return
    stuck = sum(len(rows) for rows in members_of(train.labels) if np.ptp(train.groups[rows]) == 0)
    require(
        stuck <= len(train) / 2,
        f"data.train ({train}): {stuck:,} of its {len(train):,} images are of classes that lie in one group of its "
        "group column (such as a patient, camera or date), so they cannot be held out. Add data.val, or set the "
        "source's `group_column` to another column or to none.",
    )
