"""Images that show nothing: a black frame, a white page, or a sensor's noise.

A head would learn them as their class, and then accept a dead camera with full confidence.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from ltood.data.images import ImageSet
from ltood.data.skipping import offering_to_skip

DRAFT_SIDE = 96  # a large JPEG is decoded at no more than it takes to give this
FLAT = 5  # the most that the parts of a blank image differ by, in grey levels


class Junk(NamedTuple):
    """Some images, and what is wrong with each."""

    images: ImageSet
    reasons: list[str]


def without_junk(images: ImageSet) -> tuple[ImageSet, Junk]:
    """Divide labelled images into the sound ones and the junk. A class that is mostly junk is meant to look like it."""

    def fault(row: int) -> str:
        image = images.store.open(row, DRAFT_SIDE)
        if np.ptp(np.asarray(image.resize((32, 32), Image.Resampling.BOX)), axis=(0, 1)).max() <= FLAT:
            return "a blank image"
        corner = image.crop((0, 0, min(image.width, 256), min(image.height, 256)))
        grey = np.asarray(corner.convert("L"), dtype=np.float32)
        # In noise, neighbouring pixels differ as much as any two do, which is by twice the variance.
        is_noise = all(np.square(np.diff(grey, axis=axis)).sum() > 1.6 * grey.var() * grey.size for axis in (0, 1))
        return "nothing but noise" if is_noise and grey.std() > FLAT else ""

    with offering_to_skip(images):
        reasons = list(images.each(fault, "Looking for blank images in"))
    is_junk, labels = np.array(reasons) != "", images.labels
    is_junk &= (2 * np.bincount(labels, is_junk) < np.bincount(labels))[labels]
    junk = Junk(replace(images.take(is_junk), notes=()), [reasons[index] for index in np.flatnonzero(is_junk)])
    if not junk.reasons:
        return images, junk
    said = f"left out {len(junk.reasons):,} that show nothing, such as {junk.images.name(0)}"
    return images.take(~is_junk).noting(said), junk
