"""A model's record of the images that it was made from. Later steps look its images up, and draw no split again."""

import base64
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ltood.data.duplicates.identity import UNKNOWN, as_number, pixel_digest
from ltood.data.images import ImageSet

ABSENT = -1
# One image: digests of its decoded pixels (UNKNOWN in a large set) and of its stored bytes, and what became of it.
ROW = np.dtype([("pixels", "<i8"), ("bytes", "<i8"), ("label", "<i4"), ("is_trained", "?"), ("fold", "i1")])


class Found(NamedTuple):
    """A record's images among those of a source."""

    train: ImageSet
    val: ImageSet | None  # those of the training source that stood in for `val`
    held_out: bool = False  # whether `val` could have been trained on, and is not what `imbalance` left over
    folds: np.ndarray | None = None  # of `train`, if its head is cross-validated


class ChangedError(Exception):
    """The source no longer holds a record's training images. The message says what differs."""


class Remembered(Protocol):
    """What a model knows of its training images."""

    def find(self, source: ImageSet, kept: np.ndarray) -> Found:
        """Look the images up in the training source, of which the config's `imbalance` keeps the mask `kept`."""

    def trained_among(self, images: ImageSet) -> np.ndarray | None:
        """Return a mask of the images that the model was trained on, or None if that is not known."""


@dataclass(frozen=True)
class Record:
    """The identity, label, role and fold of each image that a run took from its training source.

    Attributes:
        text: The rows in base 64, as a checkpoint holds them.
        held_out: Whether the rows that were not trained on were held out, and not left over.
    """

    text: str
    held_out: bool = False

    @classmethod
    def of(cls, train: ImageSet, val: ImageSet | None, folds: np.ndarray | None = None) -> "Record":
        """Make the record of checked sets. `val` is given only if it came from the training source."""
        parts = []
        for images in filter(None, (train, val)):
            rows = np.zeros(len(images), ROW)
            rows["pixels"], rows["bytes"], rows["label"] = images.digests, _byte_digests(images), images.labels
            rows["is_trained"] = images is train
            rows["fold"] = folds if images is train and folds is not None else ABSENT
            parts.append(rows)
        return cls(base64.b64encode(np.concatenate(parts).tobytes()).decode())

    @property
    def rows(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.text), ROW)

    def find(self, source: ImageSet, kept: np.ndarray) -> Found:
        """Return the recorded images in their recorded order. Others in the source are passed over."""
        rows = self.rows
        places = _places(rows, source)
        trained, held = places[rows["is_trained"]], places[~rows["is_trained"]]
        if missing := int((trained == ABSENT).sum()):
            raise ChangedError(f"{missing:,} of the {len(trained):,} images that it was trained on are gone or edited")
        train = source.take(trained)
        if len(relabelled := np.flatnonzero(train.labels != rows["label"][rows["is_trained"]])):
            raise ChangedError(f"{len(relabelled):,} of them have another label, such as {train.name(relabelled[0])}")
        folds = rows["fold"][rows["is_trained"]].astype(np.int64)
        val = source.take(held[held != ABSENT]) or None
        is_same = (held != ABSENT) & (source.labels[held] == rows["label"][~rows["is_trained"]])
        if val and not is_same.all():
            changed = f"{np.sum(~is_same):,} of the {len(held):,} that were held out are gone, edited or relabelled"
            val = val.noting(f"{changed}, so the figures are not the original run's")
        return Found(train, val, self.held_out, folds if (folds != ABSENT).any() else None)

    def trained_among(self, images: ImageSet) -> np.ndarray:
        """Return a mask of the checked images that the model was trained on."""
        rows = self.rows[self.rows["is_trained"]]
        assert images.digests is not None
        is_comparable = (images.digests != UNKNOWN) & (rows["pixels"] != UNKNOWN).all()
        has_pixels = is_comparable & np.isin(images.digests, rows["pixels"])
        return has_pixels | np.isin(_byte_digests(images), rows["bytes"])


def _byte_digests(images: ImageSet) -> np.ndarray:
    return np.array([as_number(sample) for sample in images.samples], dtype=np.int64)


def _places(rows: np.ndarray, source: ImageSet) -> np.ndarray:
    """Return each row's index in the source: by its bytes, or else, if it was saved again, by its pixels."""
    places = places_of(rows["bytes"], rows["label"], _byte_digests(source), source.labels)
    lost = (places == ABSENT) & (rows["pixels"] != UNKNOWN)
    spare = np.setdiff1d(np.arange(len(source)), places)
    if lost.any() and len(spare):
        others = source.take(spare)
        pixels = others.each(lambda row: pixel_digest(source.store.open(row, bits=source.bits)), "Identifying")
        found = places_of(rows["pixels"][lost], rows["label"][lost], np.fromiter(pixels, np.int64), others.labels)
        places[lost] = np.where(found == ABSENT, ABSENT, spare[found])
    return places


def places_of(wanted: np.ndarray, wanted_labels: np.ndarray, digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the index in `digests` of each wanted one, or `ABSENT`. No index is used twice.

    Among equal digests, one with the wanted label comes first.

    >>> places_of(np.array([7, 7, 5, 9]), np.array([0, 1, 0, 0]), np.array([5, 7, 7]), np.array([1, 1, 0])).tolist()
    [2, 1, 0, -1]
    """
    places = np.full(len(wanted), ABSENT)
    for with_labels in (True, False):
        free: dict[tuple[int, int], deque[int]] = defaultdict(deque)
        for index in np.setdiff1d(np.arange(len(digests)), places).tolist():
            free[digests[index], labels[index] * with_labels].append(index)
        for row in np.flatnonzero(places == ABSENT).tolist():
            if candidates := free.get((wanted[row], wanted_labels[row] * with_labels)):
                places[row] = candidates.popleft()
    return places
