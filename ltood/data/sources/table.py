"""The table that every source becomes: one row an image, with its label, group and split among the columns."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ltood.data.images import ImageSet

IN_PATH = "path"  # as a source's `split_column`
_SAMPLE = 500
_DEEPEST = 8
_ROLE_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("ood", "oodtest"), "ood"),
    **dict.fromkeys(("oodval", "oodvalid", "oodvalidation"), "ood_val"),
}


@dataclass(frozen=True, eq=False)
class Column:
    """A cell a row, with each different cell stored once.

    Attributes:
        values: The different cells, as text. A missing one is empty.
        codes: Each row's place in `values`.
        numbers: The label that each value stands for, if the format numbers its classes itself.
        classes: The names of those numbers, if it has any.
        place: Where the cells come from, if that is no column of the file.
    """

    values: list[str]
    codes: np.ndarray
    numbers: list[int] | None = None
    classes: list[str] | None = None
    place: str = ""

    @classmethod
    def of(cls, cells: Iterable[Hashable]) -> Self:
        places: dict[Hashable, int] = {}
        codes = np.array([places.setdefault(cell, len(places)) for cell in cells], dtype=np.int32)
        return cls(["" if cell is None else str(cell) for cell in places], codes)

    @classmethod
    def numbered(cls, labels: Iterable[int | None], classes: list[str] | None = None) -> Self:
        """Return a column of labels that keep their numbers."""
        column = cls.of(labels)
        numbers = [int(value or -1) for value in column.values]
        names = dict(enumerate(classes or []))
        values = [names.get(number, value) for number, value in zip(numbers, column.values, strict=True)]
        return replace(column, values=values, numbers=numbers, classes=classes)

    @classmethod
    def typed(cls, cells: Sequence, classes: list[str] | None = None) -> Self:
        """Return a column in which whole numbers, if it holds nothing else, keep their numbers as labels."""
        return cls.numbered(cells, classes) if set(map(type, cells)) <= {int, type(None)} else cls.of(cells)

    def cells(self, rows: np.ndarray | slice = slice(None)) -> list[str]:
        return [self.values[code] for code in self.codes[rows].tolist()]

    def is_like(self, other: "Column") -> bool:
        """Return whether two columns divide the rows alike. Values are numbered as they first appear."""
        return np.array_equal(self.codes, other.codes)


@dataclass(frozen=True)
class Table:
    """What a format's reader returns.

    Attributes:
        size: The number of rows.
        columns: All but the images, by heading.
        images: Opens the images of some rows, without labels, under a name for messages.
        paths: Each row's path, as the source gives it, if its images are files.
        has_own_headings: Whether a person chose the columns, so that the only one left may hold the labels.
        keeps_id: Whether the labels count in an OOD set too, as SC-OOD's do.
        part: The split that it is, if the choice of files has settled that.
        notes: What the reader has to tell the user.
    """

    size: int
    columns: dict[str, Column]
    images: Callable[[str, np.ndarray], ImageSet]
    paths: Column | None = None
    has_own_headings: bool = False
    keeps_id: bool = False
    part: str | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, images: ImageSet, columns: dict[str, Column] | None = None) -> Self:
        """Return the table of images that are open already."""
        return cls(len(images), columns or {}, lambda origin, rows: images.take(rows))


def columns_of(records: Sequence[dict], wanted: Container[str | None] | None = None) -> dict[str, Column]:
    """Return a column for each wanted key of the records that holds no lists or mappings."""
    columns = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(records)):
        if wanted is None or name in wanted:
            with suppress(TypeError):  # unhashable
                columns[name] = Column.of(record.get(name) for record in records)
    return columns


def from_paths(paths: Column, heading: str) -> Column | None:
    """Return the column that is called `folder` (the innermost), `folderN` (the Nth) or `path` (the split), if any.

    >>> paths = Column.of(["train/ann/cat/1.jpg", "test/bob/dog/2.jpg"])
    >>> [from_paths(paths, heading).cells() for heading in ("folder", "folder2", "path")]
    [['cat', 'dog'], ['ann', 'bob'], ['train', 'test']]
    """
    if heading == IN_PATH:
        place = place_of_split(paths)
        cells = (
            [role_in(_part(path, place)) for path in paths.values] if place is not None else [""] * len(paths.values)
        )
    elif match := re.fullmatch(r"folder([1-9]?)", heading):
        cells = [_part(path.replace("\\", "/").rpartition("/")[0], int(match[1] or 0) - 1) for path in paths.values]
    else:
        return None
    return replace(Column.of(cells[code] for code in paths.codes.tolist()), place=f"the images' {heading}s")


def place_of_split(paths: Column) -> int | None:
    """Return which part of the paths names a split in nearly all of them, and `train` in only some."""
    sample = paths.values[:: 1 + len(paths.values) // _SAMPLE]
    for place in (*range(_DEEPEST), -1):
        roles = [role for path in sample if (role := role_in(_part(path, place)))]
        if len(roles) >= 0.9 * len(sample) and "train" in roles and len(set(roles)) > 1:
            return place
    return None


def _part(path: str, place: int) -> str:
    parts = path.replace("\\", "/").strip("/").split("/")
    return parts[place] if place < len(parts) else ""


def key(name: str) -> str:
    """Return a name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def named(headings: Iterable[str], usual: Sequence[str]) -> list[str]:
    """Return the headings that have one of the `usual` names, in the order of those, and the exact ones first.

    >>> named(["Patient ID", "width", "site"], ["patient", "site"])
    ['site', 'Patient ID']
    """
    keys = {heading: key(heading) for heading in headings}
    stems = {heading: re.sub(r"(?<=.)(id|idx|index|name|no|nr|number)$", "", keys[heading]) for heading in keys}
    found = (heading for texts in (keys, stems) for name in usual for heading in texts if texts[heading] == name)
    return list(dict.fromkeys(found))


def role_of(name: str) -> str | None:
    """Return the role that a folder's or a split's name stands for.

    >>> role_of("Validation"), role_of("OOD-val"), role_of("cat")
    ('val', 'ood_val', None)
    """
    return _ROLE_OF_WORD.get(key(name))


def role_in(name: str) -> str | None:
    """Return the last role that a word of a name stands for, as `train` does in `x-train-0.parquet`."""
    words = re.findall(r"ood[-_ ]?val[a-z]*|[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next(filter(None, map(role_of, reversed(words))), None)
