"""Dividing a training set so that look-alike images stay together.

People's folders hold series of near-identical shots. If a series lies on both sides of a split, the held-out images
are too easy, and a threshold that is set on them rejects far more new images than it promises.
"""

import numpy as np
from PIL import Image

from ltood.data.images import ImageSet

FOLDS = 5
ALWAYS_TRAINED = -1  # the fold of images that their class cannot do without
CLUSTERS = 10  # a class is cut into at most so many clusters, and no cluster is split
NEAR = 0.45  # images of one class are look-alikes if their distance is under this share of the usual one
MOST_COMPARED = 3000  # a larger class is first divided by k-means, as comparing all pairs would take too long


def thumbnails(images: ImageSet) -> np.ndarray:
    """What each image looks like, (N, 192), for a network that has no features yet."""

    def shrink(row: int) -> np.ndarray:
        return np.asarray(images.store.open(row, 32, images.bits).resize((8, 8), Image.Resampling.BOX)).ravel()

    return np.array(list(images.each(shrink, "Comparing the images of")), dtype=np.float32)


def assign_folds(vectors: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """A fold from 0 to 4 for each image, or `ALWAYS_TRAINED`. Leaving out any one fold leaves every class an image.

    Args:
        vectors: (N, d), near each other for images that look alike.
        labels: (N,) classes.
        groups: (N,) numbers of patients, cameras or days. The images of a group share a fold.

    >>> shots = np.array([[0.0], [0.1], [9.0], [9.1], [50.0]])
    >>> assign_folds(shots, np.array([0, 0, 0, 0, 1])).tolist()
    [0, 0, 1, 1, -1]
    """
    clusters = _clusters(vectors, labels, np.arange(len(labels)) if groups is None else groups)
    folds = _dealt(clusters, labels)
    for members in _members(labels):
        if len(set(folds[members].tolist())) == 1:
            needed = np.bincount(clusters[members]).argmax()
            folds[clusters == needed] = ALWAYS_TRAINED
    return folds


def _members(keys: np.ndarray) -> list[np.ndarray]:
    """The indices of each key that occurs, in the keys' order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _clusters(vectors: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A cluster for each image. A group acts as one image, of the class that most of it has."""
    from scipy.spatial.distance import pdist

    units = _members(groups)
    centres = np.array([vectors[unit].mean(0) for unit in units])
    by_class = _members(np.array([np.bincount(labels[unit]).argmax() for unit in units]))
    distances = np.concatenate([pdist(centres[members[:: 1 + len(members) // 50]]) for members in by_class])
    near = NEAR * float(np.median(distances)) if len(distances) else 0.0
    clusters = np.empty(len(labels), dtype=np.int64)
    for place, members in enumerate(by_class):
        for member, cluster in zip(members, _clusters_of_one_class(centres[members], near), strict=True):
            clusters[units[member]] = place * CLUSTERS + cluster
    return clusters


def _clusters_of_one_class(vectors: np.ndarray, near: float) -> np.ndarray:
    """Look-alikes are joined first, and those series are then joined by Ward's method."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(vectors) < 2:
        return np.zeros(len(vectors), dtype=np.int64)
    if len(vectors) > MOST_COMPARED:
        from sklearn.cluster import KMeans

        return KMeans(CLUSTERS, n_init=1, random_state=0).fit_predict(vectors)
    # By average linkage: single links would chain a dense class into one series.
    series = fcluster(linkage(vectors, "average"), near, "distance") - 1
    if series.max() < CLUSTERS:
        return series
    centres = np.array([vectors[members].mean(0) for members in _members(series)])
    return fcluster(linkage(centres[series], "ward"), CLUSTERS, "maxclust") - 1


def _dealt(clusters: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each cluster, the largest first, goes to the fold that has least of its classes, and then least of all."""
    folds = np.empty(len(labels), dtype=np.int64)
    held = np.zeros((FOLDS, labels.max() + 1), dtype=np.int64)
    sizes = np.zeros(FOLDS, dtype=np.int64)
    for members in sorted(_members(clusters), key=len, reverse=True):
        fold = np.lexsort((sizes, held[:, np.unique(labels[members])].sum(1)))[0]
        folds[members] = fold
        np.add.at(held[fold], labels[members], 1)
        sizes[fold] += len(members)
    return folds


def held_out(train: ImageSet) -> np.ndarray:
    """A mask of about a fifth of the images, to stand in for `val`: the fold that is nearest to that size."""
    folds = assign_folds(thumbnails(train), train.labels, train.groups)
    sizes = np.bincount(folds[folds != ALWAYS_TRAINED], minlength=FOLDS)
    return folds == np.where(sizes > 0, np.abs(sizes - len(train) / FOLDS), np.inf).argmin()
