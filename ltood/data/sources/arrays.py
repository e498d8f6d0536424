"""Unlabelled images in one .npy array."""

from pathlib import Path

import numpy as np

from ltood.data.images import ImageSet, Pixels
from ltood.data.sources.table import Table
from ltood.errors import InputError, require


def read_npy(file: Path) -> Table:
    """Map an array into memory. It is never unpickled."""
    try:
        array: np.ndarray = np.lib.format.open_memmap(file, mode="c")
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{file} is not a whole .npy array of numbers: {error}") from error
    shape = array.shape
    require(array.dtype == np.uint8, f"{file} holds {array.dtype} values; images must be uint8, from 0 to 255")
    if array.ndim == 3 and shape[-1] in (1, 3, 4):  # one image, and not so many that are three pixels wide
        array = array[None]
    require(
        not (array.ndim == 3 and shape[0] == 3),
        f"{file} has the shape {shape}, which may be one colour image or three grey ones; save it as (N, H, W, C)",
    )
    if array.ndim == 4 and shape[-1] > 4:
        array = array.transpose(0, 2, 3, 1)
    if array.shape[3:] == (1,):
        array = array[..., 0]
    require(
        array.ndim >= 3 and array.shape[3:] in ((), (3,)) and array.size,
        f"{file} must hold images as (N, H, W, 3), (N, 3, H, W) or (N, H, W); it has the shape {shape}",
    )
    return Table.of(ImageSet.unlabelled(Pixels(str(file), array), len(array)))
