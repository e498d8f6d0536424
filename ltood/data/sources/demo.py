"""The demo's images, which come with scikit-learn: handwritten digits and two photographs."""

from pathlib import Path

import numpy as np

from ltood.data.images import ImageSet, Pixels

KNOWN_DIGITS = 7


def digits(name: str, split: str, root: Path) -> ImageSet:
    """0 to 6 are the classes, with 100, 30 and about 50 images each; 7 is `ood_val`; 8 and 9 are `ood`."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    order = np.random.default_rng(0).permutation(len(bunch.target))  # the file is ordered by writer
    labels = bunch.target[order]
    store = Pixels(f"{name}:{split}", (bunch.images[order] * 255 / 16).round().astype(np.uint8))
    place = np.array([(labels[:i] == label).sum() for i, label in enumerate(labels)])
    known = labels < KNOWN_DIGITS
    chosen = {
        "train": known & (place < 100),
        "val": known & (place >= 100) & (place < 130),
        "test": known & (place >= 130),
        "ood_val": labels == KNOWN_DIGITS,
        "ood": labels > KNOWN_DIGITS,
    }[split]
    return ImageSet.whole(store, labels, [str(digit) for digit in range(KNOWN_DIGITS)]).take(chosen)


def photos(name: str, split: str, root: Path) -> ImageSet:
    """Grey patches at the digits' resolution. Each split has its own third of both photographs."""
    from sklearn.datasets import load_sample_images

    third = ("test", "val", "aux").index(split)
    bands = [np.array_split(photo.mean(2), 3, axis=1)[third] for photo in load_sample_images().images]
    rng = np.random.default_rng(third)
    patches = []
    for band in bands * 150:
        top, left = rng.integers(np.array(band.shape) - 64)
        patches.append(band[top : top + 64, left : left + 64].reshape(8, 8, 8, 8).mean((1, 3)))
    return ImageSet.whole(Pixels(f"{name}:{split}", np.array(patches).astype(np.uint8)), [-1] * len(patches))
