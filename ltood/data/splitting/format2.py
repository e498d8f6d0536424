"""The splits of runs of formats 1 and 2, which stored only a digest of their training images.

Such a run's split is drawn again as version 0.2.0 drew it, and accepted only if it gives that digest.
Nothing here may change.
"""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from ltood.data.duplicates.identity import content_id, pixel_digest
from ltood.data.images import ImageSet
from ltood.data.splitting.record import ChangedError, Found

FOLDS = 5
ALWAYS_TRAINED = -1  # the fold of images that their class cannot do without
CLUSTERS = 10  # a class is cut into at most so many clusters, and no cluster is split
NEAR = 0.45  # images of one class are look-alikes if their distance is under this share of the usual one
PLAIN_SERIES = 0.4  # a class whose best clustering has a silhouette above this consists of so many series
MOST_COMPARED = 3000  # a larger class is first divided by k-means, as comparing all pairs would take too long


@dataclass(frozen=True)
class Fingerprint:
    """A digest of a model's training images, and whether a part of their source was held out."""

    digest: str
    held_out: bool

    def find(self, source: ImageSet, kept: np.ndarray) -> Found:
        """Return the split that gives the digest."""
        train, val = source.take(kept), None
        if self.held_out:
            chosen = _held_out(replace(train, bits=None))
            train, val = train.take(~chosen), train.take(chosen)
        if self.digest != train.fingerprint():  # which stood in for the pixels in format 1, and for a large set
            pixels = train.each(lambda row: pixel_digest(train.store.open(row, bits=train.bits)), "Identifying")
            if self.digest != content_id(np.fromiter(pixels, np.int64), train.labels):
                raise ChangedError("an image or a label has been added, removed or edited")
        return Found(train, val, self.held_out)

    def trained_among(self, images: ImageSet) -> None:
        return None


def _held_out(train: ImageSet) -> np.ndarray:
    def shrink(row: int) -> np.ndarray:
        return np.asarray(train.store.open(row, 32).resize((8, 8), Image.Resampling.BOX)).ravel()

    thumbnails = np.array(list(train.each(shrink, "Comparing the images of")), dtype=np.float32)
    folds = assign_folds(thumbnails, train.labels, train.groups)
    sizes = np.bincount(folds[folds != ALWAYS_TRAINED], minlength=FOLDS)
    return folds == np.where(sizes > 0, np.abs(sizes - len(train) / FOLDS), np.inf).argmin()


def assign_folds(vectors: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return each image's fold, with whole clusters of look-alikes in one fold."""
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
    from sklearn.metrics import silhouette_score

    is_defined = 1 < len(np.unique(clusters)) < len(clusters)
    return silhouette_score(distances, clusters, metric="precomputed") if is_defined else 0.0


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
