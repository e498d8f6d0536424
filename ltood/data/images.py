"""A set of images: where their pixels are stored, which of them it holds, and their labels."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from ltood.data import decode
from ltood.errors import InputError
from ltood.progress import progress


def digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=12).digest()


class Store(ABC):
    """Images by row number."""

    def __init__(self, origin: str) -> None:
        self.origin = origin

    @abstractmethod
    def open(self, row: int, min_side: int | None = None, bits: int | None = None) -> Image.Image:
        """In 8-bit RGB. The other arguments are those of `decode`."""

    def name(self, row: int) -> str:
        return f"{self.origin}#{row}"

    def sample(self, row: int) -> bytes:
        """A quick digest of what is stored. It is equal for copies of a file, but it is not an image's identity."""
        return digest(self.open(row).tobytes())

    def identify(self, row: int) -> bytes:
        return self.sample(row)


class Encoded(Store):
    """Image files, or their bytes."""

    @abstractmethod
    def encoded(self, row: int) -> Path | bytes: ...

    def open(self, row: int, min_side: int | None = None, bits: int | None = None) -> Image.Image:
        return decode.decode(self.encoded(row), self.name(row), min_side, bits)


class Files(Encoded):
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
        """From the size and three 4 KB pieces, so that a large set is not read in full."""
        try:
            with open(self.encoded(row), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                parts = [os.pread(file.fileno(), 4096, at) for at in (0, size // 2, max(size - 4096, 0))]
        except OSError as error:
            raise InputError(f"{self.name(row)}: {error.strerror}") from error
        return digest(str(size).encode(), *parts)


class Pixels(Store):
    """A uint8 array (N, H, W) or (N, H, W, 3), possibly memory-mapped."""

    def __init__(self, origin: str, array: np.ndarray) -> None:
        super().__init__(origin)
        self.array = array

    def open(self, row: int, min_side: int | None = None, bits: int | None = None) -> Image.Image:
        return Image.fromarray(np.ascontiguousarray(self.array[row])).convert("RGB")

    def sample(self, row: int) -> bytes:
        return digest(self.array[row].tobytes())


class Items(Store):
    """A torch Dataset of (PIL image, label) pairs."""

    def __init__(self, origin: str, dataset: Any) -> None:
        super().__init__(origin)
        self.dataset = dataset

    def picture(self, row: int) -> Image.Image:
        """As the data set gives it."""
        image = self.dataset[row][0]
        if not isinstance(image, Image.Image):
            raise InputError(f"{self.origin} must yield PIL images: build it without a transform")
        return image

    def open(self, row: int, min_side: int | None = None, bits: int | None = None) -> Image.Image:
        return decode.upright(self.picture(row), self.name(row), bits)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Some rows of a store. A label of -1 means none.

    `classes` names the labels where the source does. With `keeps_id` (SC-OOD), an image of an OOD
    set that has a label counts as in-distribution.
    """

    store: Store
    rows: np.ndarray
    labels: np.ndarray
    classes: list[str] | None = None
    keeps_id: bool = False
    groups: np.ndarray | None = None  # a whole number an image; a split that ltood makes keeps a group on one side

    @classmethod
    def whole(cls, store: Store, labels: Any, classes: list[str] | None = None) -> Self:
        return cls(store, np.arange(len(labels)), np.asarray(labels, dtype=np.int64), classes)

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return self.store.origin

    def take(self, which: Any) -> Self:
        groups = None if self.groups is None else self.groups[which]
        return replace(self, rows=self.rows[which], labels=self.labels[which], groups=groups)

    def open(self, index: int, min_side: int | None = None) -> Image.Image:
        return self.store.open(int(self.rows[index]), min_side)

    def name(self, index: int) -> str:
        return self.store.name(int(self.rows[index]))

    @cached_property
    def digests(self) -> list[bytes]:
        """One per image. Computing them checks every image."""
        rows = progress(self.rows.tolist(), f"Checking {self}", unit="image")
        if not isinstance(self.store, Files):
            return [self.store.identify(row) for row in rows]
        with ThreadPoolExecutor(8) as pool, rows:  # network file systems are slow a file, fast in parallel
            found: list[bytes] = []
            for start in range(0, len(self), 1024):
                found += pool.map(self.store.identify, self.rows[start : start + 1024].tolist())
                rows.update(len(found) - rows.n)
        return found

    def fingerprint(self) -> str:
        """Equal for sets with the same images and labels in the same order, wherever they lie."""
        return digest(*self.digests, self.labels.tobytes()).hex()
