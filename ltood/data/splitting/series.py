"""Finding copies and series of near-identical shots, by comparing their likeness with what chance gives.

An image's peculiarities are its difference from its class's mean, whitened, so that what varies in many images, such
as the lighting, counts little. Two images are as alike as the cosine of their peculiarities. Images of different
classes show how large it gets by chance, so no limit depends on the vectors' scale or width.
"""

from collections.abc import Iterator

import numpy as np

NEAR_DUPLICATE = 2.5  # times the likeness that the nearest independent image reaches by chance
SAME_SCENE = 0.5  # the same, for the mean likeness of two series
BLOCK = 2048  # the most images that are all compared with each other
ROUNDS = 4  # more images are divided into blocks so many times, each time in another way


def members_of(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each key that occurs, in the keys' order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


class Likeness:
    """How alike the images of one set are, from vectors (N, d) and labels (N,)."""

    def __init__(self, vectors: np.ndarray, labels: np.ndarray) -> None:
        self.vectors = vectors
        self.labels = np.unique(labels, return_inverse=True)[1]
        self.random = np.random.RandomState(0)
        sums = [sum(vectors[part].sum(0, float) for part in _chunks(rows)) for rows in members_of(self.labels)]
        counts = np.bincount(self.labels)
        self.means = (sums / counts[:, None]).astype(np.float32)
        sample = self.random.permutation(np.flatnonzero(counts[self.labels] > 1))[: 8 * BLOCK]
        residuals = vectors[sample].astype(float) - self.means[self.labels[sample]]
        covariance = residuals.T @ residuals / (np.square(residuals).sum() or 1)
        ridge = np.eye(len(covariance)) / len(covariance)  # the mean eigenvalue
        self.whiten = np.linalg.inv(np.linalg.cholesky(covariance + ridge)).T.astype(np.float32)

        sample = sample[: BLOCK // 2]
        directions, lengths = self._peculiarities(sample)
        unrelated = (self.labels[sample, None] != self.labels[sample]) & (np.outer(lengths, lengths) > 0)
        cosines = (directions @ directions.T)[unrelated]
        spread = np.sqrt(max(np.square(cosines).sum() / max(len(cosines), 1), 1 / len(covariance)))
        self.chance = spread * np.sqrt(2 * np.log(len(labels)))  # the largest of N normal values, on Fisher's z scale
        self.usual_length = np.median(lengths) if len(sample) else 0.0

    def copies(self) -> Iterator[np.ndarray]:
        """Yield sets of images, of any classes, that are linked by under half a usual near-duplicate's distance."""
        from scipy.sparse.csgraph import connected_components

        limit = 2 * self.usual_length**2 * self._gap(NEAR_DUPLICATE) / 4  # a squared distance
        for rows in self._blocks(np.arange(len(self.labels))):
            points = (self.vectors[rows] - self.vectors[rows[0]]) @ self.whiten
            squares = np.square(points).sum(1) * np.float32(1 - 1e-5)  # so that rounding cannot part exact copies
            is_copy = squares[:, None] + squares - 2 * (points @ points.T) <= limit
            linked = np.flatnonzero(is_copy.sum(1) > 1)
            if len(linked):
                sets = connected_components(is_copy[np.ix_(linked, linked)], directed=False)[1]
                yield from (rows[linked[part]] for part in members_of(sets))

    def series(self, by_scene: bool) -> Iterator[np.ndarray]:
        """Yield sets of near-duplicates of one class. An image that has no near-duplicate is in none.

        With `by_scene`, series that resemble each other are one set. That is left out in a class of several blocks,
        where the rounds' overlapping scenes would link the whole class.
        """
        from scipy.cluster.hierarchy import fcluster, linkage
        from scipy.spatial.distance import squareform

        for members in members_of(self.labels):
            cut = self._gap(SAME_SCENE if by_scene and len(members) <= BLOCK else NEAR_DUPLICATE)
            for rows in self._blocks(members):
                directions, _ = self._peculiarities(rows)
                gaps = (1 - directions @ directions.T).clip(min=0)
                np.fill_diagonal(gaps, np.inf)
                shots = np.flatnonzero(gaps.min(1) < self._gap(NEAR_DUPLICATE))
                if len(shots) > 1:  # by average linkage: single links would chain a dense class into one series
                    tree = linkage(squareform(gaps[np.ix_(shots, shots)], checks=False), "average")
                    yield from (rows[shots[part]] for part in members_of(fcluster(tree, cut, "distance")))

    def _gap(self, times_chance: float) -> float:
        """Return one less the cosine of two images that are so many times as alike as by chance."""
        return float(1 - np.tanh(times_chance * self.chance))

    def _peculiarities(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the images' peculiarities as directions and lengths."""
        whitened = (self.vectors[rows] - self.means[self.labels[rows]]) @ self.whiten
        lengths = np.linalg.norm(whitened, axis=1)
        return whitened / np.where(lengths > 0, lengths, 1)[:, None], lengths

    def _blocks(self, rows: np.ndarray, rounds: int = ROUNDS) -> Iterator[np.ndarray]:
        """Yield blocks of at most `BLOCK` of the rows, halving them along the line between two, so near ones meet."""
        if len(rows) <= BLOCK:
            yield rows
            return
        for _ in range(rounds):
            rows = self.random.permutation(rows)
            line = self.vectors[rows[0]] - self.vectors[rows[1]]
            places = np.concatenate([self.vectors[part] @ line for part in _chunks(rows)])
            for half in np.array_split(rows[np.argsort(places, kind="stable")], 2):
                yield from self._blocks(half, rounds=1)


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(BLOCK, len(rows), BLOCK))
