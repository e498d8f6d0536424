"""Images that cannot be used. Each stops the run, unless its source's `skip` leaves it out; it is then counted."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ltood.data.images import Files, ImageSet
from ltood.data.sources.settings import question
from ltood.errors import InputError, require


def without_faults(images: ImageSet) -> ImageSet:
    """Leave out what the source skips, and refuse a file that is listed with two labels."""
    source = images.source
    assert source is not None
    if source.labelled:
        if source.skips("unlabelled"):
            images = _without(images, images.labels < 0, "without a label")
        store = images.store
        images = without_conflicts(images, store.paths[images.rows] if isinstance(store, Files) else images.rows)
    if source.skips("unreadable"):

        def is_unreadable(row: int) -> bool:
            try:
                images.store.open(row, min_side=1)
            except InputError:
                return True
            return False

        images = _without(images, np.fromiter(images.each(is_unreadable, "Trying"), bool), "that cannot be read")
    return images


def without_conflicts(images: ImageSet, identities: np.ndarray, tolerated: float = 0) -> ImageSet:
    """Refuse an image that has two labels, or leave out all its rows. A share of `tolerated` is kept and counted."""
    keys = identities.tolist()
    if images.source is None or len(set(keys)) == len(keys):
        return images
    labels = images.labels.tolist()
    first: dict[object, int] = {}
    pairs = [
        (at, index) for index, key in enumerate(keys) if labels[at := first.setdefault(key, index)] != labels[index]
    ]
    if not pairs:
        return images
    is_conflicting = np.isin(identities, identities[[at for at, _ in pairs]])
    if images.source.skips("conflicting"):
        return _without(images, is_conflicting, "that have two labels")
    one, other = (
        f"{images.name(at)} as '{images.classes[labels[at]] if images.classes and labels[at] >= 0 else labels[at]}'"
        for at in pairs[0]
    )
    if is_conflicting.mean() <= tolerated:
        return images.noting(f"kept {is_conflicting.sum():,} copies under different labels, such as {one} and {other}")
    found = f"{images} has one image under two different labels: {one} and {other}. Mend it, or leave such images out:"
    raise InputError(question(found, images.source.skipping("conflicting")))


@contextmanager
def offering_to_skip(images: ImageSet) -> Iterator[None]:
    """Add the option that leaves unreadable images out to the error about one."""
    try:
        yield
    except InputError as error:
        if images.source is None:
            raise
        found = f"{error}. To leave out and count what cannot be read:"
        raise InputError(question(found, images.source.skipping("unreadable"))) from error


def _without(images: ImageSet, mask: np.ndarray, cause: str) -> ImageSet:
    if not mask.any():
        return images
    example = images.name(int(mask.argmax()))
    require(not mask.all(), f"{images} has only images {cause}, such as {example}")
    return images.take(~mask).noting(f"left out {mask.sum():,} of {len(mask):,} images {cause}, such as {example}")
