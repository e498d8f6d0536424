"""Reading a run's images before the long work: are they whole, how many bits do they use, and which are they?

Small images are decoded here, once and for all. A large set is not decoded for its identities alone: here only its
suspects are, and the rest get theirs when the network sees them.
"""

import time
from collections import Counter
from dataclasses import replace

import numpy as np

from ltood.data.decoding.decode import Header
from ltood.data.duplicates.identity import UNKNOWN, pixel_digest
from ltood.data.images import ImageSet
from ltood.data.loading import resident
from ltood.data.preprocessing import Preprocessing
from ltood.data.skipping import offering_to_skip, without_conflicts
from ltood.data.splitting.splits import Splits

FEW_PIXELS = 300_000_000  # a set with no more than these decodes in seconds
MOST_CONFLICTS = 0.001  # published sets have a few pictures under two labels, such as 4 of CIFAR-100's 10,000 tests


def identified(splits: Splits, preprocessing: Preprocessing, everything: bool = False) -> Splits:
    """Return the same sets, checked and with their digests. With `everything`, large sets are decoded in full too."""
    sets = splits.by_key()
    streamed = [key for key, images in sets.items() if not resident.is_small(images, preprocessing)]
    headers = {key: _headers(sets[key]) for key in streamed}
    if preprocessing.bits is None:
        preprocessing = replace(preprocessing, bits=_bits(splits.train, headers.get("train")))
    sets = {key: replace(images, bits=preprocessing.bits) for key, images in sets.items()}
    seconds = splits.load_seconds
    for key in sets:
        start = time.perf_counter()
        if key not in streamed:
            with offering_to_skip(sets[key]):
                sets[key] = resident.decoded(sets[key], preprocessing)
        if key in ("train", "aux"):
            seconds += time.perf_counter() - start
    if streamed:
        headers |= {key: _headers(images) for key, images in sets.items() if key not in streamed}
        few = {key for key in streamed if everything or sum(h.width * h.height for h in headers[key]) <= FEW_PIXELS}
        for key in streamed:
            chosen = np.ones(len(sets[key]), dtype=bool) if key in few else _suspects(splits, headers, key)
            sets[key] = _with_digests(sets[key], chosen)
    if splits.numbering and splits.numbering.is_new:
        sets |= {key: _with_one_label_each(sets[key]) for key in ("train", "val", "test") if key in sets}
    return replace(splits, **splits.arranged(sets), preprocessing=preprocessing, load_seconds=seconds)


def _with_one_label_each(images: ImageSet) -> ImageSet:
    assert images.digests is not None
    identities = np.where(images.digests == UNKNOWN, -1 - np.arange(len(images)), images.digests)
    return without_conflicts(images, identities, MOST_CONFLICTS)


def _headers(images: ImageSet) -> list[Header]:
    with offering_to_skip(images):
        return list(images.each(images.store.inspect, "Checking"))


def _bits(train: ImageSet, headers: list[Header] | None) -> int | None:
    """Return how many bits the training images' 16-bit files use, or None if there are no such files."""
    deep = train.take(np.array([header.is_deep for header in headers or _headers(train)]))
    return max(deep.each(deep.store.bits_used, "Measuring the 16-bit images of"), default=None)


def _suspects(splits: Splits, headers: dict[str, list[Header]], key: str) -> np.ndarray:
    """Return a mask of the images that may be copies, as far as that must be known before training.

    A copied file shows in its bytes. An image that was saved again does not, which matters now only for `aux`,
    as it cannot be left out once it is trained on. Such a copy has its original's size, and is no JPEG of a JPEG.
    """
    sets = splits.by_key()
    others = [other for other in sets if other != key]
    samples = {sample for other in others for sample in sets[other].samples}
    samples |= {sample for sample, count in Counter(sets[key].samples).items() if count > 1}
    mask = np.array([sample in samples for sample in sets[key].samples])
    if splits.aux is None or key == "train":
        return mask
    opposite = [other for other in others if other != "train"] if key == "aux" else ["aux"]
    sizes = {(h.width, h.height) for other in opposite for h in headers[other]}
    lossless_sizes = {(h.width, h.height) for other in opposite for h in headers[other] if not h.is_jpeg}
    return mask | np.array([(h.width, h.height) in (lossless_sizes if h.is_jpeg else sizes) for h in headers[key]])


def _with_digests(images: ImageSet, chosen: np.ndarray) -> ImageSet:
    def identify(row: int) -> int:
        return pixel_digest(images.store.open(row, bits=images.bits))

    digests = np.full(len(images), UNKNOWN, dtype=np.int64)
    with offering_to_skip(images):
        digests[chosen] = list(images.take(chosen).each(identify, "Identifying"))
    return replace(images, digests=digests)
