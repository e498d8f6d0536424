"""Whatever a caller gives as images, one at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ltood.data.decoding import decode
from ltood.data.sources.folders import walk
from ltood.errors import InputError

Picture = str | os.PathLike[str] | Image.Image | bytes | bytearray | np.ndarray | torch.Tensor
_ONE = (str, os.PathLike, Image.Image, bytes, bytearray, np.ndarray, torch.Tensor)


class Unlisted(NamedTuple):
    """A folder that gives no images."""

    name: str
    cause: str


def each_picture(given: Any) -> Iterator[Any]:
    """Folders give their files, and an array of four dimensions gives its images."""
    for picture in [given] if isinstance(given, _ONE) or hasattr(given, "read") else given:
        if hasattr(picture, "read"):  # an open file, or an upload
            picture = picture.read()
        if isinstance(picture, torch.Tensor):
            picture = picture.detach().cpu().numpy()
        if isinstance(picture, np.ndarray) and picture.ndim == 4:
            yield from picture
        elif not isinstance(picture, str | os.PathLike):
            yield picture
        elif os.path.isdir(picture):
            yield from _files_in(Path(picture))
        else:
            yield Path(picture)


def _files_in(folder: Path) -> Iterator[Path | Unlisted]:
    failures: list[tuple[str, str]] = []
    is_empty = True
    for path in walk(folder, on_error=failures.append):
        is_empty = False
        yield path
    if is_empty and not failures:
        failures.append((str(folder), "the folder holds no images"))
    yield from (Unlisted(*failure) for failure in failures)


def name_of(picture: Any) -> str:
    """A file's path. An image in memory has none."""
    if isinstance(picture, Unlisted):
        return picture.name
    return str(picture if isinstance(picture, Path) else getattr(picture, "filename", ""))


def opened(picture: Any, bits: int | None) -> Image.Image:
    name = name_of(picture)
    if isinstance(picture, Unlisted):
        raise InputError(picture.cause)
    if isinstance(picture, Image.Image):
        return decode.upright(picture, name, bits)
    if isinstance(picture, np.ndarray):
        return decode.from_array(picture, name, bits)
    if isinstance(picture, Path | bytes | bytearray):
        return decode.decode(picture if isinstance(picture, Path) else bytes(picture), name, bits=bits)
    raise InputError(f"a {type(picture).__name__} is no file, PIL image, array or bytes")
