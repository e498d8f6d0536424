"""Which image is this? Its identity is a digest of its decoded pixels, whatever file or array held them."""

import hashlib

import numpy as np
from PIL import Image

from ltood.data.decoding.memory import strips
from ltood.data.images import ImageSet, digest

UNKNOWN = 0  # stands for the digest of an image that is not decoded yet


def pixel_digest(image: Image.Image) -> int:
    """A positive 63-bit digest of an upright RGB image at its own size.

    >>> grey = Image.new("RGB", (2, 3), "grey")
    >>> pixel_digest(grey) == pixel_digest(grey.copy()) != pixel_digest(Image.new("RGB", (3, 2), "grey"))
    True
    """
    state = hashlib.sha256(str(image.size).encode())
    for box in strips(*image.size):
        state.update((image if box[3] - box[1] == image.height else image.crop(box)).tobytes())
    return as_number(state.digest())


def as_number(digest: bytes) -> int:
    return int.from_bytes(digest[:8]) >> 1 or 1


def content_id(digests: np.ndarray, labels: np.ndarray) -> str:
    """Equal for the same images divided into the same classes, in any order and under any numbering."""
    order = np.lexsort((digests, labels))
    by_class = np.split(digests[order], np.flatnonzero(np.diff(labels[order])) + 1)
    return digest(*sorted(digest(members.tobytes()) for members in by_class)).hex()


def is_identified(images: ImageSet) -> bool:
    return images.digests is not None and bool((images.digests != UNKNOWN).all())


def training_fingerprint(images: ImageSet) -> str:
    """What a model remembers of its training set. A large set is not decoded yet, so its files stand in."""
    if images.digests is not None and is_identified(images):
        return content_id(images.digests, images.labels)
    return images.fingerprint()


def order_id(images: ImageSet) -> str:
    """Equal for the same images and labels in the same order, which a resumed run needs."""
    if images.digests is not None and is_identified(images):
        return digest(images.digests.tobytes(), images.labels.tobytes()).hex()
    return images.fingerprint()
