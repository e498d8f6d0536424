"""`data.exclude`: a list of training images to leave out, such as the rows of a `suspects.csv` that were confirmed."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import ImageSet
from ltood.data.sources.listed import read_lines
from ltood.errors import require

_DELIMITERS = ",;\t|"


def without_listed(images: ImageSet, file: Path) -> ImageSet:
    """Leave out the images that a file names, one in each line or row.

    A name is a path, or enough of its end to tell the image from all others. Lines before the first name are headings.
    """
    require(file.is_file(), f"data.exclude: {file} does not exist")
    by_name: dict[str, list[tuple[int, str]]] = {}
    for index in range(len(images)):
        path = _plain(os.path.abspath(images.name(index)))
        by_name.setdefault(os.path.basename(path), []).append((index, path))

    def places(name: str) -> list[int]:
        name = _plain(name)
        whole, end = os.path.abspath(name), "/" + re.sub(r"^(\.*/)+", "", name)
        namesakes = by_name.get(os.path.basename(name), [])
        exact = [index for index, path in namesakes if path == whole]
        return exact or [index for index, path in namesakes if path.endswith(end)]

    is_listed, headings = np.zeros(len(images), dtype=bool), []
    for number, line in enumerate(map(str.strip, read_lines(file)), 1):
        cells = list(_cells(line))
        found, where = (
            next(filter(None, map(places, cells)), []),
            f"data.exclude: {file}, line {number}: '{line[:200]}'",
        )
        require(
            len({images.name(index) for index in found}) <= 1, f"{where} fits several images; give more of its path"
        )
        if not found and line.strip(_DELIMITERS + '" ') and not line.startswith("#"):
            is_heading = not is_listed.any() and not any(map(has_image_suffix, cells))
            require(is_heading, f"{where} is no image of {images}")
            headings.append(line)
        is_listed[found] = True
    has_only_headings = any("file" in _cells(line.lower()) for line in headings[-1:])
    require(is_listed.any() or has_only_headings or not headings, f"data.exclude: {file} names no image of {images}")
    require(not is_listed.all(), f"data.exclude: {file} names every image of {images}")
    below = f", below the heading '{' '.join(headings)[:60]}'" if headings else ""
    return images.take(~is_listed).noting(f"left out the {is_listed.sum():,} that {file} names{below}")


def _cells(line: str) -> Iterator[str]:
    """Yield the line, and its cells under each delimiter that a spreadsheet may have used."""
    yield line
    for delimiter in _DELIMITERS:
        for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []):
            yield from (cell.strip(), cell.strip().removeprefix("'"))


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/"))
