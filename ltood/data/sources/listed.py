"""Finding the files that a list or a table names."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Files, ImageSet
from ltood.data.sources.columns import given_column
from ltood.data.sources.settings import Source
from ltood.data.sources.table import Column, Table, named
from ltood.errors import InputError, require
from ltood.runtime.progress import note

HEAD = 50  # rows from which a file's layout is found
IMAGE_NAMES = ("path", "filepath", "imagepath", "imgpath", "image", "img", "file", "filename", "imagefile", "photo")

_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//")
_IMAGENET_CLASS_FOLDER = re.compile(r"^val/n\d{8}/")
_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".tif", ".tiff")


class Finder:
    """Looks for a source's listed files in its `images` folder, or else beside it and in `root`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        given = source.images and [source.root / os.path.expanduser(source.images)]
        self.folders = given or [source.location.parent, source.root]

    def find(self, path: str, folder: Path) -> str | None:
        """Return the path of a listed file from `folder`, or None if it is not there.

        It may have backslashes, spell accents as another system does, or lack its suffix. One of ImageNet-LT's public
        lists also has class folders that ILSVRC's own val/ has not.
        """
        slashed = path.replace("\\", "/")
        if os.path.isfile(os.path.join(folder, slashed)):
            return slashed
        accented = (unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
        for other in (path, *accented, _IMAGENET_CLASS_FOLDER.sub("val/", slashed)):
            if other != slashed and os.path.isfile(os.path.join(folder, other)):
                return other
        completed = [slashed + end for end in _USUAL_SUFFIXES if os.path.isfile(os.path.join(folder, slashed + end))]
        return completed[0] if len(completed) == 1 else None

    def holds(self, path: str) -> bool:
        return any(self.find(path, folder) for folder in self.folders)

    def names_image(self, cell: str) -> bool:
        return has_image_suffix(cell) or (bool(cell) and self.holds(cell) and "." not in cell[-5:])

    def open(self, origin: str, paths: Sequence[str]) -> ImageSet:
        """Return the files, whose paths start at whichever of the folders holds them."""
        require(all(paths), f"{origin}: a row has no path")
        paths = self._without_windows_root(origin, paths)
        folder = self.folders[0]
        for path in paths[:HEAD]:
            holding = {os.path.realpath(at / found): at for at in self.folders if (found := self.find(path, at))}
            require(
                len(holding) < 2,
                f"{origin}: '{path}' is in both {' and '.join(map(str, holding.values()))}; choose with `images`",
            )
            if holding:
                [folder] = holding.values()
                break
        located = [self.find(path, folder) for path in paths]
        if absent := [path for path, found in zip(paths, located, strict=True) if found is None]:
            raise InputError(
                f"{origin}: {len(absent)} of {len(paths)} listed files are not in {folder}, such as "
                f"'{absent[0][:200]}'. If the paths start at another folder, name it with the source's `images`."
            )
        return ImageSet.unlabelled(Files(origin, folder, list(filter(None, located))), len(located))

    def _without_windows_root(self, origin: str, paths: Sequence[str]) -> Sequence[str]:
        """Return whole Windows paths from another machine, less the shortest start that makes them paths here."""
        if not _WINDOWS_ROOT.match(paths[0].replace("\\", "/")) or self.holds(paths[0]):
            return paths
        slashed = [path.replace("\\", "/") for path in paths]
        common = os.path.commonprefix(slashed)  # noqa: RUF071  (it is cut at a slash below)
        for slash in re.finditer("/+", common):
            if self.holds(slashed[0][slash.end() :]):
                note(f"{origin}: reading the paths without their start, {common[: slash.end()]}")
                return [path[slash.end() :] for path in slashed]
        return paths

    def table(self, paths: Column, columns: dict[str, Column], **traits: bool) -> Table:
        """Return the table whose images are the files at `paths`."""

        def images(origin: str, rows: np.ndarray) -> ImageSet:
            return self.open(origin, paths.cells(rows))

        return Table(len(paths.codes), columns, images, **traits)

    def table_from(self, columns: dict[str, Column]) -> Table:
        """Return the table whose images are the files that one of the columns names."""
        heading = self._image_column(columns)
        others = {name: column for name, column in columns.items() if name != heading}
        return self.table(columns[heading], others, has_own_headings=True)

    def _image_column(self, columns: dict[str, Column]) -> str:
        if self.source.image_column:
            return given_column(self.source, self.source.image_column, columns)
        heads = {heading: column.values[:HEAD] for heading, column in columns.items()}
        likely = [heading for heading, cells in heads.items() if any(map(self.names_image, cells))]
        for is_better in (self.holds, has_image_suffix):
            likely = [heading for heading in likely if any(map(is_better, heads[heading]))] or likely
        likely = named(likely, IMAGE_NAMES) or likely
        require(
            len(likely) == 1, f"{self.source.location}: set `image_column` to one of {', '.join(likely or columns)}"
        )
        return likely[0]


def read_lines(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')") from error
    require("\0" not in text, f"{file} is not UTF-8 text; save it as UTF-8")
    return text.split("\n")
