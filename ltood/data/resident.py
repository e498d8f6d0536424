"""Small images, decoded once into one uint8 tensor."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ltood.data.images import ImageSet, Pixels
from ltood.preprocessing import Preprocessing
from ltood.progress import progress

MAX_SIDE, MAX_BYTES = 64, 4 << 30

_decoded: WeakKeyDictionary[ImageSet, dict[Preprocessing, Tensor]] = WeakKeyDictionary()


def is_small(images: ImageSet, preprocessing: Preprocessing) -> bool:
    return preprocessing.size <= MAX_SIDE and len(images) * 3 * preprocessing.size**2 <= MAX_BYTES


def pixels(images: ImageSet, preprocessing: Preprocessing) -> Tensor:
    """The whole set as (N, S, S, 3) on the CPU. A memory-mapped array that needs no resizing stays mapped."""
    known = _decoded.setdefault(images, {})
    if preprocessing not in known:
        known[preprocessing] = torch.from_numpy(_decode(images, preprocessing))
    return known[preprocessing]


def _decode(images: ImageSet, preprocessing: Preprocessing) -> np.ndarray:
    shape, store = (preprocessing.size, preprocessing.size, 3), images.store
    if isinstance(store, Pixels) and store.array.shape[1:] == shape and preprocessing.side == shape[0]:
        is_prefix = np.array_equal(images.rows, np.arange(len(images)))
        return store.array[: len(images)] if is_prefix else store.array[images.rows]
    array = np.empty((len(images), *shape), dtype=np.uint8)
    for i in progress(range(len(images)), f"Decoding {images}", unit="image"):
        array[i] = preprocessing.crop(images.open(i))
    return array
