"""The columns of a table, in CSV or in Parquet: which holds the labels, the groups and the splits."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ltood.errors import InputError, require, unknown
from ltood.runtime.progress import note

Table = dict[str, list[str]]  # the cells of each column, as text

ALL = "all"  # as a source's `split`
NONE = "none"  # as a source's `group_column`

_SPELLINGS_OF_ROLE = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "validate", "dev"),
    "test": ("test", "testing"),
    "ood": ("ood", "oodtest"),
    "ood_val": ("oodval", "oodvalid", "oodvalidation"),
}
# These are compared with a column's `key`. Earlier ones are preferred.
IMAGE_NAMES = ("path", "filepath", "imagepath", "imgpath", "image", "img", "file", "filename", "imagefile", "photo")
LABEL_NAMES = ("label", "labels", "finelabel")
OTHER_LABEL_NAMES = ("class", "category", "target", "species", "diagnosis", "dx", "breed")
ANY_LABEL_NAMES = (*LABEL_NAMES, *OTHER_LABEL_NAMES)
_SPLIT_NAMES = ("split", "splits", "datasplit", "set", "subset", "dataset", "partition", "fold", "phase", "usage")
_GROUP_NAMES = (
    *("group", "patient", "subject", "participant", "person", "individual", "case", "study", "lesion", "specimen"),
    *("slide", "camera", "site", "location", "hospital", "device", "video", "sequence", "seq", "series", "scene"),
    *("session", "visit", "day", "date", "batch", "lot"),
)


@dataclass(frozen=True)
class Choices:
    """What a source says about its table, and the role (train, val, test, ood or ood_val) that it is read for."""

    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    split: str | None = None
    role: str | None = None


def key(name: str) -> str:
    """A name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _stem(name: str) -> str:
    return re.sub(r"(?<=.)(id|idx|index|name|no|nr|number)$", "", key(name))


def role_of(name: str) -> str | None:
    """The role that a folder's or a split's name stands for.

    >>> role_of("Validation"), role_of("OOD-val"), role_of("cat")
    ('val', 'ood_val', None)
    """
    return next((role for role, spellings in _SPELLINGS_OF_ROLE.items() if key(name) in spellings), None)


def named(columns: Iterable[str], usual: Sequence[str]) -> list[str]:
    """The columns that have one of the `usual` names, in the order of those. `Patient ID` counts as `patient`."""
    columns = list(columns)
    exact = [column for name in usual for column in columns if key(column) == name]
    return exact + [column for name in usual for column in columns if _stem(column) == name and column not in exact]


def is_header(cells: Sequence[str]) -> bool:
    """Whether each cell is a usual name of a column."""
    usual = (*IMAGE_NAMES, *ANY_LABEL_NAMES)
    return len(cells) > 1 and not any(map(str.isdecimal, cells)) and len(named(cells, usual)) == len(cells)


def given_column(origin: str, given: str, columns: Sequence[str]) -> str:
    found = [given] if given in columns else [column for column in columns if key(column) == key(given)]
    if len(found) != 1:
        raise unknown(f"column of {origin}", given, columns)
    return found[0]


def likely_group_columns(columns: Iterable[str]) -> list[str]:
    return sorted(named(columns, _GROUP_NAMES), key=lambda column: _GROUP_NAMES.index(_stem(column)))


def likely_split_columns(columns: Iterable[str]) -> list[str]:
    return named(columns, _SPLIT_NAMES)


def read_groups(origin: str, table: Table, given: str | None) -> np.ndarray | None:
    """A whole number a row, equal for rows of one group. A row with an empty cell is a group of its own."""
    if given == NONE and given not in table:
        return None
    columns = [given_column(origin, given, list(table))] if given else likely_group_columns(table)
    if not columns:
        return None
    if len(columns) > 1 and key(columns[0]) != "group":
        note(f"{origin}: grouping the images by '{columns[0]}'. Set `group_column` to use '{columns[1]}' instead.")
    numbers: dict[str | int, int] = {}
    cells = enumerate(table[columns[0]])
    return np.array([numbers.setdefault(cell.casefold() or row, len(numbers)) for row, cell in cells], dtype=np.int64)


def split_column(origin: str, table: Table) -> str | None:
    """The column that is called `split`, or that holds the names of roles."""
    likely = likely_split_columns(table)
    found = []
    for column, cells in table.items():
        if key(column) == "split":
            return column
        roles = {role_of(cell) for cell in set(cells) if cell}
        if (column in likely and "train" in roles) or (len(roles) > 1 and None not in roles):
            found.append(column)
    require(len(found) < 2, f"{origin}: {' and '.join(found)} both hold splits; call the one to use 'split'")
    return found[0] if found else None


def splits_in(cells: Iterable[str]) -> list[str]:
    """The different splits in a column, each by its role if it has one."""
    return sorted({role_of(cell) or cell for cell in set(cells)})


def chosen_rows(origin: str, cells: Sequence[str], choices: Choices) -> np.ndarray:
    """The rows of the source's split. By default that is the only one, or the one for the source's role."""
    splits = splits_in(cells)
    if choices.split == ALL or (choices.split is None and len(splits) == 1):
        return np.arange(len(cells))
    shown = ", ".join(split or "(empty)" for split in splits[:10])
    if choices.split is None and not (choices.role in splits and all(map(role_of, splits))):
        raise InputError(f"{origin} holds several splits ({shown}); choose one with the source's `split`, or `{ALL}`")
    wanted = choices.split or choices.role or ""
    wanted = role_of(wanted) or wanted
    require(wanted in splits, f"{origin} has no split '{choices.split}'; it has {shown}")
    spellings = {cell for cell in set(cells) if (role_of(cell) or cell) == wanted}
    return np.flatnonzero([cell in spellings for cell in cells])


def require_no_split(origin: str, choices: Choices) -> None:
    require(choices.split in (None, ALL), f"{origin} has no splits, so `split: {choices.split}` cannot be used")
