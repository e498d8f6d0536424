"""Finding the files that a list or a table names."""

import glob
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Files, ImageSet
from ltood.data.sources.columns import given_column, only_column
from ltood.data.sources.folders import paths_under
from ltood.data.sources.settings import NoImages, Source, question
from ltood.data.sources.table import Column, Table, named
from ltood.errors import InputError, require

HEAD = 50  # rows from which a file's layout is found
IMAGE_NAMES = ("path", "filepath", "imagepath", "imgpath", "image", "img", "file", "filename", "imagefile", "photo")
ELSEWHERE = "If the images are in another folder, name it with the source's `images`."

_WHOLE_PATH = re.compile(r"/|[A-Za-z][\w+.-]*:/")  # also of Windows, or an address
_IMAGENET_CLASS_FOLDER = re.compile(r"^val/n\d{8}/")
_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".tif", ".tiff")


class Finder:
    """Looks for a source's listed files.

    Their paths start at its `images` folder, or else beside it or at `root`. Where they start at none of these, the
    folder is searched: a path then names the one file whose own path ends in the same way.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        places = [str(source.root / os.path.expanduser(folder)) for folder in source.images or []]
        given = [folder for at in places for folder in ([at] if os.path.exists(at) else sorted(glob.glob(at)) or [at])]
        self.folders = given or [str(source.location.parent), str(source.root)]
        self._names_in = cache(_names_in)
        self._index = cache(partial(_index, cache(_images_under)))

    def _find(self, path: str, folder: str) -> str | None:
        """Return the path of a listed file from `folder`, or None if it is not there.

        It may have backslashes, lack its suffix, or spell accents as another system does. One of ImageNet-LT's public
        lists also has class folders that ILSVRC's own val/ has not.
        """
        slashed = path.replace("\\", "/")
        parent, slash, name = slashed.rpartition("/")
        names = self._names_in(folder, parent + slash)
        if name in names:
            return slashed
        if len(endings := [ending for ending in _USUAL_SUFFIXES if name + ending in names]) == 1:
            return slashed + endings[0]
        accented = (unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
        spellings = dict.fromkeys((slashed, path, *accented, _IMAGENET_CLASS_FOLDER.sub("val/", slashed)))
        return next((other for other in spellings if os.path.isfile(os.path.join(folder, other))), None)

    def _search(self, path: str) -> tuple[str, list[str]]:
        """Return a folder, and the files under it that end as a path does. Of a whole path, the longest end counts."""
        path = unicodedata.normalize("NFC", path.replace("\\", "/"))
        suffix = path[path.rfind(".") :] if has_image_suffix(path) else ""
        stem = path.removesuffix(suffix)
        is_whole = _WHOLE_PATH.match(path)
        ends = [stem[slash.end() :] for slash in re.finditer("/", stem)] if is_whole else [stem]
        for folders in [self.folders] if self.source.images else [[at] for at in self.folders[: 2 if is_whole else 1]]:
            base, index = self._index(0 if is_whole else path.count("/") + 1, *folders)
            for end in ends:
                if found := [own for own in index.get(end, ()) if own.endswith(suffix)]:
                    return base, found
        return self.folders[0], []

    def holds(self, path: str) -> bool:
        return any(self._find(path, folder) for folder in self.folders)

    def images_among(self, cells: Iterable[str]) -> set[str]:
        """Return the cells that name an image which is there."""
        likely = {cell for cell in cells if has_image_suffix(cell) or (cell and "." not in cell[-5:])}
        return set(filter(self.holds, likely)) or {cell for cell in likely if self._search(cell)[1]}

    def open(self, origin: str, paths: Sequence[str]) -> ImageSet:
        """Return the listed files. A missing one is an error, unless the source skips what is unreadable."""
        start = self._start(origin, paths)
        folder, located = (
            (start, [self._find(path, start) for path in paths]) if start else self._searched(origin, paths)
        )
        absent = [path for path, found in zip(paths, located, strict=True) if found is None]
        if absent:
            example = f"'{absent[0][:200]}'" if absent[0] else "that of a row with no path"
            found = f"{origin}: {len(absent)} of {len(paths)} listed files are not in {folder}, such as {example}."
            if len(absent) == len(paths):
                raise NoImages(f"{found} {ELSEWHERE}")
            advice = question(f"{found} {ELSEWHERE} To leave them out:", self.source.skipping("unreadable"))
            require(self.source.skips("unreadable"), advice)
        files = Files(origin, Path(folder), [found or path for path, found in zip(paths, located, strict=True)])
        images = ImageSet.unlabelled(files, len(paths))
        return images if start else images.noting(f"files found by the ends of their paths under {folder}")

    def _start(self, origin: str, paths: Sequence[str]) -> str | None:
        """Return the one folder at which the paths start, if there is one."""
        if self.source.images and len(self.folders) > 1:
            return None
        for path in (*paths[:HEAD], *paths[:: len(paths) // HEAD + 1]):
            holding = {os.path.realpath(Path(at, found)): at for at in self.folders if (found := self._find(path, at))}
            if len(holding) > 1:
                raise self._which_folder(origin, list(holding), [[folder] for folder in holding.values()])
            if holding:
                return holding.popitem()[1]
        return None

    def _searched(self, origin: str, paths: Sequence[str]) -> tuple[str, list[str | None]]:
        """Return a folder, and the file under it that each path names. Refuse unless they match one to one."""
        bases, matches = zip(*map(self._search, paths), strict=True)
        base = next((base for base, found in zip(bases, matches, strict=True) if found), self.folders[0])
        if several := next((found for found in matches if len(found) > 1), None):
            rows_under = defaultdict(set)
            for row, (path, found) in enumerate(zip(paths, matches, strict=True)):
                for own in found:
                    above = own.split("/")[: -1 - path.replace("\\", "/").count("/")]
                    rows_under[os.path.join(base, *above)].add(row)
            require(
                len({own.rpartition(".")[0] for own in several}) > 1,
                f"{origin}: add the suffix to the paths, as one fits both {' and '.join(several[:2])}",
            )
            raise self._which_folder(
                origin, [os.path.join(base, own) for own in several], _covers(rows_under, len(paths))
            )
        listed_as: dict[str, str] = {}
        for path, found in zip(paths, matches, strict=True):
            if found and (other := listed_as.setdefault(found[0], path)) != path:
                raise InputError(f"{origin}: both '{other}' and '{path}' would be {Path(base, found[0])}. {ELSEWHERE}")
        return base, [found[0] if found and own == base else None for own, found in zip(bases, matches, strict=True)]

    def _which_folder(self, origin: str, files: list[str], choices: list[list[str]]) -> InputError:
        options = [self.source.option(images=[os.path.relpath(at, self.source.root) for at in own]) for own in choices]
        return InputError(question(f"{origin}: one row fits both {files[0]} and {files[1]}. Set `images`:", *options))

    def table(self, paths: Column, columns: dict[str, Column], keeps_id: bool = False) -> Table:
        """Return the table whose images are the files at `paths`."""

        def images(origin: str, rows: np.ndarray) -> ImageSet:
            return self.open(origin, paths.cells(rows))

        return Table(len(paths.codes), columns, images, paths, has_own_headings=True, keeps_id=keeps_id)

    def table_from(self, columns: dict[str, Column]) -> Table:
        """Return the table whose images are the files that one of the columns names."""
        heading = self._image_column(columns)
        return self.table(columns[heading], {name: column for name, column in columns.items() if name != heading})

    def _image_column(self, columns: dict[str, Column]) -> str:
        if self.source.image_column:
            return given_column(self.source, self.source.image_column, columns)
        heads = {heading: column.values[:HEAD] for heading, column in columns.items()}
        there = self.images_among(cell for cells in heads.values() for cell in cells)
        with_suffix = [heading for heading, cells in heads.items() if any(map(has_image_suffix, cells))]
        likely = [heading for heading, cells in heads.items() if there.intersection(cells)] or with_suffix
        if not likely:
            raise NoImages(f"{self.source.location} lists no images: no column has an image's path. {ELSEWHERE}")
        likely = [heading for heading in likely if heading in with_suffix] or likely
        likely = named(likely, IMAGE_NAMES) or likely
        most = max(len(columns[heading].values) for heading in likely)  # numeric labels may look like numeric ids
        return only_column(self.source, "image_column", [own for own in likely if 2 * len(columns[own].values) > most])


def _names_in(folder: str, parent: str) -> frozenset[str]:
    """Return the names of the files in a folder's sub-folder. One listing is far quicker than asking for each."""
    with suppress(OSError, ValueError), os.scandir(os.path.join(folder, parent)) as scan:
        return frozenset(entry.name for entry in scan if entry.is_file())
    return frozenset()


def _images_under(*folders: str) -> tuple[str, list[str]]:
    """Return the folder that holds all `folders`, and the paths from it of their images."""
    base = folders[0] if len(folders) == 1 else os.path.commonpath([os.path.abspath(at) for at in folders])
    paths = []
    for folder in folders:
        start = "" if folder == base else os.path.join(os.path.relpath(folder, base), "")
        paths += [start + path for path in paths_under(Path(folder), lambda failure: None, by_content=False)]
    return base, paths


def _index(images_under: Callable[..., tuple[str, list[str]]], depth: int, *folders: str) -> tuple[str, dict]:
    """Return what `images_under` does, by the last `depth` parts (0 for all) of each path without its suffix."""
    base, paths = images_under(*folders)
    index = defaultdict(list)
    for path in paths:
        index["/".join(unicodedata.normalize("NFC", path).rpartition(".")[0].split("/")[-depth:])].append(path)
    return base, index


def _covers(rows_under: dict[str, set[int]], count: int) -> list[list[str]]:
    """Return sets of folders that hold each of `count` rows once: each that does so alone, or else one of several."""
    chosen: list[str] = []
    covered: set[int] = set()
    for folder, rows in rows_under.items():
        if covered.isdisjoint(rows):
            chosen.append(folder)
            covered |= rows
    return [[folder] for folder, rows in rows_under.items() if len(rows) == count] or [chosen]


def read_lines(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')") from error
    require("\0" not in text, f"{file} is not UTF-8 text; save it as UTF-8")
    return text.split("\n")
