"""`data.exclude`: a list of training images to leave out, such as the rows of a `suspects.csv` that were confirmed."""

import os
import re
import unicodedata
from pathlib import Path

import numpy as np

from ltood.data.images import ImageSet
from ltood.data.sources.listed import read_lines
from ltood.errors import require

_FIRST_CELL = re.compile(r'"((?:[^"]|"")*)"|[^,;\t|]*')


def without_listed(images: ImageSet, file: Path) -> ImageSet:
    """Leave out the images that a file names, one a line or in a table's first column.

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

    is_listed = np.zeros(len(images), dtype=bool)
    for number, line in enumerate(map(str.strip, read_lines(file)), 1):
        cell = _FIRST_CELL.match(line)
        assert cell is not None
        name = (cell[0] if cell[1] is None else cell[1].replace('""', '"')).strip()
        found = places(line) or places(name) or places(name.removeprefix("'"))
        where = f"data.exclude: {file}, line {number}: '{name}'"
        require(
            len({images.name(index) for index in found}) <= 1, f"{where} fits several images; give more of its path"
        )
        is_heading = not is_listed.any() and not re.search(r"\.\w{3,4}$|#\d+$", name)
        require(found or is_heading or not name or name.startswith("#"), f"{where} is no image of {images}")
        is_listed[found] = True
    require(not is_listed.all(), f"data.exclude: {file} names every image of {images}")
    return images.take(~is_listed).noting(f"left out the {is_listed.sum():,} that {file} names")


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/"))
