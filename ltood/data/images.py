"""A set of images: where their pixels are stored, which of them it holds, and their labels."""

import hashlib
import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ltood.data.decoding import decode
from ltood.data.ledger import through_ledger
from ltood.errors import InputError
from ltood.runtime.progress import progress

if TYPE_CHECKING:
    from ltood.data.sources.settings import Source

T = TypeVar("T")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(2 * CORES, 8)


def digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=12).digest()


class Store(ABC):
    """Images by row number."""

    in_threads = False  # whether reading several at once is quicker

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.sampled: dict[int, bytes] = {}

    @abstractmethod
    def open(self, row: int, min_side: int | None = None, bits: int | None = None) -> Image.Image:
        """Return an image in 8-bit RGB. The other arguments are those of `decode`."""

    def name(self, row: int) -> str:
        return f"{self.origin}#{row}"

    def sample(self, row: int) -> bytes:
        """Return a quick digest of what is stored. It is equal for copies of a file, but is no image's identity."""
        return digest(self.open(row).tobytes())

    def content_key(self, row: int) -> bytes:
        """Return a digest of all that is stored: it changes with any pixel, and needs no decoding."""
        image = self.open(row)
        return digest(str(image.size).encode(), image.tobytes())

    def inspect(self, row: int) -> decode.Header:
        """Raise if the image is unreadable, as far as that shows without decoding it."""
        image = self.open(row)
        return decode.Header(image.width, image.height, is_jpeg=False, is_deep=False)

    def bits_used(self, row: int) -> int:
        return 8


class Encoded(Store):
    """Image files, or their bytes."""

    @abstractmethod
    def encoded(self, row: int) -> Path | bytes: ...

    def open(self, row: int, min_side: int | None = None, bits: int | None = None) -> Image.Image:
        return decode.decode(self.encoded(row), self.name(row), min_side, bits)

    def content_key(self, row: int) -> bytes:
        content = self.encoded(row)
        try:
            return digest(content if isinstance(content, bytes) else content.read_bytes())
        except OSError as error:
            raise InputError(f"{self.name(row)}: {error.strerror}") from error

    def inspect(self, row: int) -> decode.Header:
        return decode.inspect(self.encoded(row), self.name(row))

    def bits_used(self, row: int) -> int:
        return decode.bits_used(self.encoded(row), self.name(row))

    def sample(self, row: int) -> bytes:
        return self.content_key(row)


class Files(Encoded):
    """Image files under one folder."""

    in_threads = True

    def __init__(self, origin: str, folder: Path, paths: Sequence[str]) -> None:
        super().__init__(origin)
        self.folder = folder
        # One array, not a list: forked workers would copy a list's pages just by reading it.
        self.paths = np.array([os.fsencode(path) for path in paths])

    def relative(self, row: int) -> str:
        return os.fsdecode(self.paths[row])

    def name(self, row: int) -> str:
        return str(self.folder / self.relative(row))

    def encoded(self, row: int) -> Path:
        return self.folder / self.relative(row)

    def sample(self, row: int) -> bytes:
        """Return a digest of the size and three 4 KB pieces, so that a large set is not read in full."""
        try:
            with open(self.encoded(row), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                parts = [os.pread(file.fileno(), 4096, at) for at in (0, size // 2, max(size - 4096, 0))]
        except OSError as error:
            raise InputError(f"{self.name(row)}: {error.strerror}") from error
        return digest(str(size).encode(), *parts)


class Spool(Encoded):
    """Encoded images, one after another in a nameless temporary file."""

    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.ends = [0]
        weakref.finalize(self, self.file.close)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def append(self, data: bytes) -> None:
        self.ends.append(self.ends[-1] + self.file.write(data))

    def encoded(self, row: int) -> bytes:
        return os.pread(self.file.fileno(), self.ends[row + 1] - self.ends[row], self.ends[row])


class Pixels(Store):
    """A uint8 array (N, H, W) or (N, H, W, 3), possibly memory-mapped."""

    def __init__(self, origin: str, array: np.ndarray) -> None:
        super().__init__(origin)
        self.array = array

    def open(self, row: int, min_side: int | None = None, bits: int | None = None) -> Image.Image:
        return Image.fromarray(np.ascontiguousarray(self.array[row])).convert("RGB")

    def sample(self, row: int) -> bytes:
        return digest(self.array[row].tobytes())

    def inspect(self, row: int) -> decode.Header:
        return decode.Header(self.array.shape[2], self.array.shape[1], is_jpeg=False, is_deep=False)


class Items(Store):
    """A torch Dataset of (PIL image, label) pairs."""

    def __init__(self, origin: str, dataset: Sequence[tuple[object, object]]) -> None:
        super().__init__(origin)
        self.dataset = dataset

    def picture(self, row: int) -> Image.Image:
        """Return an image as the data set gives it."""
        image = self.dataset[row][0]
        if not isinstance(image, Image.Image):
            raise InputError(f"{self.origin} must yield PIL images: build it without a transform")
        return image

    def open(self, row: int, min_side: int | None = None, bits: int | None = None) -> Image.Image:
        return decode.upright(self.picture(row), self.name(row), bits)

    def inspect(self, row: int) -> decode.Header:
        image = self.picture(row)
        return decode.Header(image.width, image.height, is_jpeg=False, is_deep=image.mode.startswith("I"))

    def bits_used(self, row: int) -> int:
        return decode.bits_used(self.picture(row), self.name(row))


class Joined(Store):
    """The images of several sets, one after another."""

    def __init__(self, origin: str, parts: Sequence["ImageSet"]) -> None:
        super().__init__(origin)
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])

    def _place(self, row: int) -> tuple[Store, int]:
        at = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.parts[at].store, int(self.parts[at].rows[row - self.starts[at]])

    def open(self, row: int, min_side: int | None = None, bits: int | None = None) -> Image.Image:
        store, own = self._place(row)
        return store.open(own, min_side, bits)

    def name(self, row: int) -> str:
        store, own = self._place(row)
        return store.name(own)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Some rows of a store, with a label each. A label of -1 means none.

    Attributes:
        classes: The names of the labels, where the source has them.
        keeps_id: In an SC-OOD set, an image that has a label counts as in-distribution.
        groups: A whole number an image. A split that ltood makes keeps each group on one side.
        bits: How many bits its 16-bit files use.
        digests: Each image's identity, once the set is checked; `identity.UNKNOWN` for one that is not decoded yet.
        crops: For small images, all of them as the network takes them: uint8 (N, S, S, 3).
        source: The config's source that it was read from, so that an error can give the option that mends it.
        notes: How the source was understood, and what was left out.
    """

    store: Store
    rows: np.ndarray
    labels: np.ndarray
    classes: list[str] | None = None
    keeps_id: bool = False
    groups: np.ndarray | None = None
    bits: int | None = None
    digests: np.ndarray | None = None
    crops: np.ndarray | None = None
    source: "Source | None" = None
    notes: tuple[str, ...] = ()

    @classmethod
    def whole(cls, store: Store, labels: ArrayLike, classes: list[str] | None = None) -> Self:
        numbers = np.asarray(labels, dtype=np.int64)
        return cls(store, np.arange(len(numbers)), numbers, classes)

    @classmethod
    def unlabelled(cls, store: Store, size: int) -> Self:
        return cls.whole(store, np.full(size, -1))

    @classmethod
    def joined(cls, origin: str, parts: Sequence["ImageSet"]) -> Self:
        """Return the images of one or more sets as one, without labels."""
        if len(parts) == 1:
            return cls(parts[0].store, parts[0].rows, np.full(len(parts[0]), -1))
        return cls.unlabelled(Joined(origin, parts), sum(map(len, parts)))

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return self.store.origin

    def take(self, which: np.ndarray | slice | list[int]) -> Self:
        """Return the images that a mask, a slice or indices choose."""
        per_image = {name: getattr(self, name) for name in ("rows", "labels", "groups", "digests", "crops")}
        return replace(self, **{name: values[which] for name, values in per_image.items() if values is not None})

    def spread(self, count: int) -> Self:
        """Return at most `count` of the images, evenly spaced."""
        return self.take(np.unique(np.linspace(0, len(self) - 1, count).astype(int)))

    def open(self, index: int, min_side: int | None = None) -> Image.Image:
        return self.store.open(int(self.rows[index]), min_side, self.bits)

    def name(self, index: int) -> str:
        return self.store.name(int(self.rows[index]))

    def each(self, work: Callable[[int], T], action: str) -> Iterator[T]:
        """Yield `work(row)` for each image, in order. During a job's checks only its first process does the work."""
        return through_ledger(
            (action, work.__qualname__, str(self), digest(self.rows.tobytes())), self.own(work, action)
        )

    def own(self, work: Callable[[int], T], action: str) -> Iterator[T]:
        """Yield `work(row)` for each image, done in this process. Files go to threads: they may be on a network."""
        rows = self.rows.tolist()
        with ThreadPoolExecutor(THREADS) as pool, progress(None, f"{action} {self}", total=len(rows)) as bar:
            apply = pool.map if self.store.in_threads else map
            for start in range(0, len(rows), 512):
                yield from apply(work, rows[start : start + 512])
                bar.update(len(rows[start : start + 512]))

    @cached_property
    def samples(self) -> list[bytes]:
        """Each image's `Store.sample`. The sets of one store read a row only once between them."""
        known = self.store.sampled
        new = self.take(np.array([row not in known for row in self.rows.tolist()], dtype=bool))
        known.update(zip(new.rows.tolist(), new.each(self.store.sample, "Checking"), strict=True))
        return [known[row] for row in self.rows.tolist()]

    def fingerprint(self) -> str:
        """Return a digest that is equal for sets with the same stored images and labels in the same order."""
        return digest(*self.samples, self.labels.tobytes()).hex()
