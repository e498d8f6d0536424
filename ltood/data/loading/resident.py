"""Small images, decoded once into one uint8 array."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ltood.data.duplicates.identity import pixel_digest
from ltood.data.images import ImageSet, Pixels
from ltood.data.preprocessing import Preprocessing

MAX_SIDE = 64
MAX_BYTES = 4 << 30


def is_small(images: ImageSet, preprocessing: Preprocessing) -> bool:
    return preprocessing.size <= MAX_SIDE and len(images) * 3 * preprocessing.size**2 <= MAX_BYTES


def decoded(images: ImageSet, preprocessing: Preprocessing) -> ImageSet:
    """Return the set with its crops and digests. A memory-mapped array that needs no resizing stays mapped."""
    store, shape = images.store, (preprocessing.size, preprocessing.size, 3)
    if isinstance(store, Pixels) and store.array.shape[1:] == shape and preprocessing.side == preprocessing.size:
        is_prefix = np.array_equal(images.rows, np.arange(len(images)))
        crops = store.array[: len(images)] if is_prefix else store.array[images.rows]
        digests = np.fromiter(images.each(lambda row: pixel_digest(store.open(row)), "Identifying"), np.int64)
        return replace(images, crops=crops, digests=digests)

    def read(row: int) -> tuple[np.ndarray, int]:
        image = store.open(row, bits=images.bits)
        return preprocessing.crop(image), pixel_digest(image)

    crops = np.empty((len(images), *shape), dtype=np.uint8)
    digests = np.empty(len(images), dtype=np.int64)
    for index, (crop, digest) in enumerate(images.own(read, "Decoding")):
        crops[index] = crop
        digests[index] = digest
    return replace(images, crops=crops, digests=digests)


def pixels(images: ImageSet, preprocessing: Preprocessing) -> Tensor:
    """Return the whole set as uint8 (N, S, S, 3) on the CPU."""
    return torch.from_numpy(decoded(images, preprocessing).crops if images.crops is None else images.crops)
