"""Images that show nothing: a black frame, a white page, or a sensor's noise."""

import numpy as np
from PIL import Image

from ltood.data.images import ImageSet

DRAFT_SIDE = 96  # a large JPEG is decoded at no more than it takes to give this
FLAT = 5  # the most that the parts of a blank image differ by, in grey levels


def find_junk(images: ImageSet) -> dict[int, str]:
    """Return the images that are blank or mere noise, with the reason. If most are, that is what the data is like."""

    def fault(row: int) -> str | None:
        image = images.store.open(row, DRAFT_SIDE, images.bits)
        if np.ptp(np.asarray(image.resize((32, 32), Image.Resampling.BOX)), axis=(0, 1)).max() <= FLAT:
            return "a blank image"
        grey = np.asarray(image.convert("L").crop((0, 0, *(min(side, 256) for side in image.size))), dtype=np.float32)
        # In noise, neighbouring pixels differ as much as any two do, which is by twice the variance.
        is_noise = all(np.square(np.diff(grey, axis=axis)).sum() > 1.6 * grey.var() * grey.size for axis in (0, 1))
        return "nothing but noise" if is_noise and grey.std() > FLAT else None

    found = {index: reason for index, reason in enumerate(images.each(fault, "Looking for junk in")) if reason}
    return found if len(found) <= len(images) / 2 else {}
