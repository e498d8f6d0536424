"""Whatever a caller gives as images, taken one at a time and before the caller can change or close it."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

import numpy as np
import torch
from PIL import Image, ImageSequence

from ltood.data.decoding import decode
from ltood.data.decoding.formats import explained
from ltood.data.sources.folders import walk
from ltood.data.sources.source import all_images, is_data_set
from ltood.errors import InputError, require

Picture = str | os.PathLike[str] | Image.Image | bytes | bytearray | memoryview | IO[bytes] | np.ndarray | torch.Tensor
Pictures = Picture | dict | Iterable[Picture | dict]  # a dict is a source, as a config gives it

MOST_CHANNELS = 4
MOST_BYTES_HELD = 2**26  # of a file that waits for a thread to decode it; a larger one is decoded at once


class Taken(NamedTuple):
    """An image that no longer depends on its caller. `open` gives it as RGB in any thread, or raises InputError."""

    name: str  # a file's path; an image in memory has none
    open: Callable[[], Image.Image]


def can_wait(given: Pictures) -> bool:
    """Return whether `given` may be read after the call that took it: a folder, a list of paths, or a stream."""
    if _is_single(given):
        return isinstance(given, str | os.PathLike) and (os.path.isdir(given) or is_data_set(given))
    if isinstance(given, Collection):
        return all(isinstance(item, str | os.PathLike) for item in given)
    return not isinstance(given, ImageSequence.Iterator)  # its file is the caller's to close


def take_each(given: Pictures, bits: int | None) -> Iterator[Taken]:
    """Yield every image in `given`. An item is taken before the next is asked for, as that may reuse its memory."""
    is_single = _is_single(given)
    for item in given if isinstance(given, Iterable) and not is_single else [given]:
        if isinstance(item, torch.Tensor):
            values = (item.float() if item.is_floating_point() else item).numpy(force=True)
            is_one_image = values.ndim == 3 and not is_single  # torch's datasets give (C, H, W)
            yield from (_take(image, bits) for image in ([values] if is_one_image else _images_in(values)))
        elif isinstance(item, np.ndarray):
            yield from (_take(image, bits) for image in _images_in(item))
        elif isinstance(item, dict) or (isinstance(item, str | os.PathLike) and is_data_set(item)):
            yield from _images_of(item, bits)
        elif isinstance(item, str | os.PathLike) and os.path.isdir(item):
            yield from _files_in(Path(item), bits)
        else:
            yield _take(Path(item) if isinstance(item, str | os.PathLike) else item, bits)


def _is_single(given: object) -> bool:
    """Return whether `given` is one `Picture`, and no sequence of them. An array of paths is a sequence."""
    if isinstance(given, np.ndarray):
        return given.dtype.kind not in "OU"
    kinds = (str, os.PathLike, dict, Image.Image, bytes, bytearray, memoryview, torch.Tensor)
    return isinstance(given, kinds) or hasattr(given, "read")


def _images_in(array: np.ndarray) -> Iterable[np.ndarray]:
    """Return the images of a batch, or the one image that the array is. Refuse a shape that could be either."""
    may_be_grey_batch = array.ndim == 3 and array.shape[-1] > MOST_CHANNELS
    require(
        not (may_be_grey_batch and len(array) in (3, 4)),
        f"An array of the shape {array.shape} may be one colour image or a batch of grey ones. "
        "Pass array[None] for one image, or array[:, None] for a batch.",
    )
    return array if array.ndim == 4 or may_be_grey_batch else [array]


def _images_of(data_set: str | os.PathLike[str] | dict, bits: int | None) -> Iterator[Taken]:
    """Yield the images of all of a data set's splits, or one failure if it cannot be read."""
    try:
        images = all_images(data_set)
    except InputError as error:
        yield Taken(str(data_set), partial(_refuse, str(error)))
        return
    for index, row in enumerate(images.rows.tolist()):
        yield Taken(images.name(index), partial(images.store.open, row, bits=bits))


def _files_in(folder: Path, bits: int | None) -> Iterator[Taken]:
    """Yield a folder's images, and then one failure for each part of it that could not be listed."""
    failures: list[tuple[str, str]] = []
    is_empty = True
    for path in walk(folder, on_error=failures.append):
        is_empty = False
        yield Taken(str(path), partial(decode.decode, path, str(path), bits=bits))
    if is_empty and not failures:
        failures.append((str(folder), "the folder holds no images"))
    yield from (Taken(name, partial(_refuse, cause)) for name, cause in failures)


def _take(picture: object, bits: int | None) -> Taken:
    """Copy one image's bytes or pixels. Decoding bytes is left to `open`, so that threads can share that work."""
    name = str(picture if isinstance(picture, Path) else getattr(picture, "filename", ""))
    try:
        with explained(name):
            if hasattr(picture, "read"):  # an open file, or an upload
                picture = picture.read()
            elif isinstance(picture, Path) and picture.is_file() and picture.stat().st_size <= MOST_BYTES_HELD:
                picture = picture.read_bytes()
        if isinstance(picture, bytes | bytearray | memoryview):
            return Taken(name, partial(decode.decode, bytes(picture), name, bits=bits))
        if isinstance(picture, Path):
            image = decode.decode(picture, name, bits=bits)
        elif isinstance(picture, Image.Image):
            image = decode.upright(picture, name, bits)
        elif isinstance(picture, np.ndarray):
            image = decode.from_array(picture, name, bits)
        else:
            _refuse(f"a {type(picture).__name__} is no file, PIL image, array or bytes")
    except InputError as error:
        return Taken(name, partial(_refuse, str(error)))
    return Taken(name, lambda: image)


def _refuse(cause: str) -> NoReturn:
    raise InputError(cause)
