"""Images in NumPy's files: one .npy array, or an .npz of images and labels. Nothing is ever unpickled."""

import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ltood.data.images import ImageSet, Pixels
from ltood.data.sources.table import Column, Table, role_in
from ltood.errors import InputError, require

_IMAGES = {"images", "image", "imgs", "x", "data"}
_ADVICE = "call its arrays images and labels, or train_images, train_labels and so on"
_LABELS = {"labels", "label", "y", "targets"}


@contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file} is not a whole {file.suffix} array of numbers: {error}") from error


def read_npy(file: Path) -> Table:
    """Map an array of images into memory."""
    with _explained(file):
        array = np.lib.format.open_memmap(file, mode="c")
    return Table.of(_images(file, str(file), array))


def read_npz(file: Path) -> Table:
    """Read arrays called `images` and `labels`, or `x` and `y`, with or without a split as in `train_images`."""

    def load(name: str) -> np.ndarray:
        with _explained(file), open(file, "rb") as stream, np.lib.npyio.NpzFile(stream) as content:
            return np.asarray(content[name])

    with _explained(file), open(file, "rb") as stream, np.lib.npyio.NpzFile(stream) as content:
        names = content.files
    pictures = _by_split(file, names, _IMAGES) or ({"": names[0]} if len(names) == 1 else {})
    require(pictures, f"{file} holds {', '.join(names)}; {_ADVICE}")
    labelled = _by_split(file, names, _LABELS)
    cells: list[list] = []
    sizes = []
    for split, name in pictures.items():
        labels = load(labelled[split]) if split in labelled else np.full(len(load(name)), -1)
        require(labels.ndim and labels.size, f"{file} has no labels for {name}")
        cells += (labels.astype(str) if labels.dtype.kind == "S" else labels).reshape(len(labels), -1).tolist()
        sizes.append(len(labels))
    by_place = list(itertools.zip_longest(*cells))  # several, if the labels are one-hot
    columns = {"label" if len(by_place) == 1 else str(at): Column.typed(own) for at, own in enumerate(by_place)}
    splits = Column(list(pictures), np.repeat(np.arange(len(sizes)), sizes), place="the arrays' names")
    if any(pictures):
        columns["split"] = splits

    def images(origin: str, rows: np.ndarray) -> ImageSet:
        places = np.unique(splits.codes[rows])
        parts = [_images(file, f"{file}:{name}", load(name)) for name in np.array(list(pictures.values()))[places]]
        require([*map(len, parts)] == [sizes[at] for at in places], f"{file} has not one label for each image")
        return ImageSet.joined(origin, parts).take(np.cumsum(np.isin(splits.codes, places))[rows] - 1)

    return Table(len(cells), columns, images)


def _by_split(file: Path, names: list[str], words: set[str]) -> dict[str, str]:
    """Return the names that have one of the words, by the split that they name."""
    found = [name for name in names if words.intersection(re.split(r"[\W_]", name.lower()))]
    by_split = {role_in(name) or "": name for name in found}
    require(len(by_split) == len(found), f"{file} holds {', '.join(found)}; {_ADVICE}")
    return by_split


def _images(file: Path, origin: str, array: np.ndarray) -> ImageSet:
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
    return ImageSet.unlabelled(Pixels(origin, array), len(array))
