"""Dividing a training set so that look-alike images stay together.

People's folders hold series of near-identical shots. If a series lies on both sides of a split, the held-out images
are too easy, and a threshold that is set on them rejects far more new images than it promises.
"""

import numpy as np
from PIL import Image

from ltood.data.images import ImageSet
from ltood.errors import require

FOLDS = 5
ALWAYS_TRAINED = -1  # the fold of images that their class cannot do without
CLUSTERS = 10  # a class is cut into at most so many clusters, and no cluster is split
NEAR = 0.45  # images of one class are look-alikes if their distance is under this share of the usual one
PLAIN_SERIES = 0.4  # a class whose best clustering has a silhouette above this consists of so many series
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
    [1, 1, 0, 0, -1]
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
    """Near-identical images are joined first. Ward's method joins those, further if there are plain series."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import pdist, squareform

    if len(vectors) < 2:
        return np.zeros(len(vectors), dtype=np.int64)
    if len(vectors) > MOST_COMPARED:
        from sklearn.cluster import KMeans

        return KMeans(CLUSTERS, n_init=1, random_state=0).fit_predict(vectors)
    # By average linkage: single links would chain a dense class into one series.
    distances = pdist(vectors)
    series = fcluster(linkage(distances, "average"), near, "distance") - 1
    centres = np.array([vectors[members].mean(0) for members in _members(series)])
    tree = linkage(centres[series], "ward")
    finest = series if series.max() < CLUSTERS else fcluster(tree, CLUSTERS, "maxclust") - 1
    coarser = [fcluster(tree, count, "maxclust") - 1 for count in range(2, finest.max() + 1)]
    matrix = squareform(distances)
    best = max([finest, *coarser], key=lambda clusters: _silhouette(matrix, clusters))
    return best if _silhouette(matrix, best) > PLAIN_SERIES else finest


def _silhouette(distances: np.ndarray, clusters: np.ndarray) -> float:
    """From -1 to 1: how much nearer the images are to their own cluster than to the next. One alone counts as 0."""
    is_member = clusters[:, None] == np.unique(clusters)
    sizes = is_member.sum(0)
    if len(sizes) < 2:
        return 0.0
    sums = distances @ is_member
    others_in_own = (is_member @ sizes) - 1
    own = sums[is_member] / np.maximum(others_in_own, 1)
    nearest = np.where(is_member, np.inf, sums / sizes).min(1)
    return float(np.where(others_in_own > 0, (nearest - own) / np.maximum(nearest, own).clip(min=1e-12), 0).mean())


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


def require_divisible(train: ImageSet) -> None:
    """A class that lies in one group cannot be held out. Figures on a minority of the images would mislead."""
    if train.groups is None:
        return
    stuck = sum(len(members) for members in _members(train.labels) if len(set(train.groups[members].tolist())) == 1)
    require(
        stuck <= len(train) / 2,
        f"data.train ({train}): {stuck:,} of its {len(train):,} images are of classes that lie in one group of its "
        "group column (such as a patient, camera or date), so they cannot be held out. Add data.val, or set the "
        "source's `group_column` to another column or to none.",
    )


def held_out(train: ImageSet) -> np.ndarray:
    """A mask of about a fifth of the images, to stand in for `val`: the fold that is nearest to that size."""
    require_divisible(train)
    folds = assign_folds(thumbnails(train), train.labels, train.groups)
    sizes = np.bincount(folds[folds != ALWAYS_TRAINED], minlength=FOLDS)
    return folds == np.where(sizes > 0, np.abs(sizes - len(train) / FOLDS), np.inf).argmin()
