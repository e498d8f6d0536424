"""From a table to a set of images: which columns hold the splits, the labels and the groups."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ltood.data.classes.names import label_texts
from ltood.data.images import Files, ImageSet
from ltood.data.sources.settings import Source
from ltood.data.sources.table import Column, Table, key, named, role_of
from ltood.errors import InputError, require, unknown
from ltood.runtime.progress import note

ALL = "all"  # as a source's `split`
NONE = "none"  # as a source's `group_column`

_LABEL_NAMES = ("label", "labels", "finelabel")
LABEL_NAMES = (*_LABEL_NAMES, "class", "category", "target", "species", "diagnosis", "dx", "breed")
_SPLIT_NAMES = ("split", "splits", "datasplit", "set", "subset", "dataset", "partition", "fold", "phase", "usage")
_GROUP_NAMES = (
    *("group", "patient", "subject", "participant", "person", "individual", "case", "study", "lesion", "specimen"),
    *("slide", "camera", "site", "location", "hospital", "device", "video", "sequence", "seq", "series", "scene"),
    *("session", "visit", "day", "date", "batch", "lot"),
)
_ROW_NUMBER_NAMES = ("id", "index", "row", "no", "unnamed0")
_NO_LABEL = re.compile(r"|-1|NA|#?N/A|NaN|nan|NULL|null|#[A-Z/0]+[!?]")  # the last is a formula's error, as #REF!
_WRITTEN_AS_FLOAT = re.compile(r"-?\d+[.,]0{1,2}|-?\d+\.0{4,}|-?\d([.,]\d+)?[eE]\+0\d")  # 1.000 may be a thousand
_MOST_SPLITS = 100


def images_of(table: Table, source: Source) -> ImageSet:
    """Return the images of the source's split, with their labels and groups if it wants labels."""
    split = split_column(table, source)
    rows = rows_of_split(table.columns[split] if split else Column([""], np.zeros(table.size, int)), source)
    origin = str(source.location) + (f":{source.split or source.role}" if len(rows) < table.size else "")
    require(len(rows), f"{origin} holds no images")
    if not (source.labelled or table.keeps_id):
        return table.images(origin, rows)
    label = _label_column(table, source, split)
    labels, classes = _labels(table.columns[label], rows)
    groups = _groups(table, source, label)
    images = replace(table.images(origin, rows), labels=labels, classes=classes, keeps_id=table.keeps_id)
    if table.has_own_headings and isinstance(store := images.store, Files):
        first: dict[bytes, int] = {}
        for row, (path, number) in enumerate(zip(store.paths.tolist(), labels.tolist(), strict=True)):
            if first.setdefault(path, number) != number:
                raise InputError(f"{origin}: '{store.relative(row)}' is listed with two different labels")
    return replace(images, groups=None if groups is None else groups[rows])


def given_column(source: Source, given: str, headings: Collection[str]) -> str:
    """Return the heading that a setting names, whatever its letter case and punctuation."""
    found = [given] if given in headings else [heading for heading in headings if key(heading) == key(given)]
    if len(found) != 1:
        raise unknown(f"column of {source.location}", given, headings)
    return found[0]


def split_column(table: Table, source: Source) -> str | None:
    """Return the column that is called `split`, or that holds the names of roles."""
    found = []
    for heading, column in table.columns.items():
        if key(heading) == key(source.label_column or "") or named([heading], LABEL_NAMES):
            continue
        if key(heading) == "split":
            return heading
        roles = {role_of(value) for value in column.values[:_MOST_SPLITS] if value}
        if (named([heading], _SPLIT_NAMES) and "train" in roles) or (len(roles) > 1 and None not in roles):
            found.append(heading)
    require(len(found) < 2, f"{source.location}: {' and '.join(found)} both hold splits; call the one to use 'split'")
    return found[0] if found else None


def splits_in(column: Column) -> list[str]:
    """Return the different splits in a column, each by its role if it has one."""
    return sorted({role_of(value) or value for value in column.values})


def rows_of_split(column: Column, source: Source) -> np.ndarray:
    """Return the rows of the source's split. By default that is the only one, or the one for the source's role."""
    splits = splits_in(column)
    if source.split == ALL or (source.split is None and len(splits) == 1):
        return np.arange(len(column.codes))
    require(splits != [""], f"{source.location} has no splits, so `split: {source.split}` cannot be used")
    shown = ", ".join(split or "(empty)" for split in splits[:10])
    require(
        source.split or (source.role in splits and all(map(role_of, splits))),
        f"{source.location} holds several splits ({shown}); choose one with the source's `split`, or `{ALL}`",
    )
    wanted = role_of(source.split or source.role) or source.split
    require(wanted in splits, f"{source.location} has no split '{source.split}'; it has {shown}")
    return np.flatnonzero(np.array([(role_of(value) or value) == wanted for value in column.values])[column.codes])


def _label_column(table: Table, source: Source, split: str | None) -> str:
    """Return the column with a label's usual name, or else the only one that can hold labels."""
    columns = table.columns
    if source.label_column:
        return given_column(source, source.label_column, columns)
    taken = [split, source.group_column, *named(columns, _GROUP_NAMES)]
    rest = [heading for heading in columns if heading not in taken and key(heading) not in _ROW_NUMBER_NAMES]
    if len(rest) > 1 and len(first := columns[rest[0]].values) == table.size > 2 and all(map(str.isdecimal, first)):
        del rest[0]  # it counts the rows
    likely = (
        [heading for heading in columns if key(heading) in _LABEL_NAMES]
        or [heading for heading in columns if columns[heading].classes and heading != split]
        or named(columns, _LABEL_NAMES)
        or named(columns, LABEL_NAMES)
        or (rest if table.has_own_headings else [])
    )
    require(likely, f"{source.location} has no column of labels; add one, or name it with `label_column`")
    alike = [
        heading for heading in (*likely, *named(columns, LABEL_NAMES)) if columns[heading].is_like(columns[likely[0]])
    ]
    require(set(likely) <= set(alike), f"{source.location}: set `label_column` to one of {', '.join(likely)}")
    if len(likely) == 1 and columns[likely[0]].numbers:
        return likely[0]
    # Where a class has both a number and a name, the name is the one that other sources can share.
    worded = [name for name in alike if not all(label_text(cell).isdecimal() for cell in columns[name].values if cell)]
    return (worded or alike)[0]


def _labels(column: Column, rows: np.ndarray) -> tuple[np.ndarray, list[str] | None]:
    """Return the label of each of the rows, and the labels' names if they have any."""
    if column.numbers:
        return np.array(column.numbers, dtype=np.int64)[column.codes[rows]], column.classes
    labels, classes = label_texts(replace(column, values=[label_text(value) for value in column.values]).cells(rows))
    return np.array(labels, dtype=np.int64), classes


def label_text(cell: str) -> str:
    """Return a label's cell as a class's name, or an empty string if it holds none.

    >>> label_text("3.0"), label_text("#N/A"), label_text("red fox")
    ('3', '', 'red fox')
    """
    text = cell.strip()
    if _WRITTEN_AS_FLOAT.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        text = str(int(number))
    return "" if _NO_LABEL.fullmatch(text) else text


def _groups(table: Table, source: Source, label: str) -> np.ndarray | None:
    """Return a whole number a row, equal for rows of one group. A row with an empty cell is a group of its own."""
    given = source.group_column
    if given == NONE and given not in table.columns:
        return None
    others = [heading for heading in table.columns if heading != label]
    likely: Sequence[str] = [heading for name in _GROUP_NAMES for heading in named(others, [name])]
    if given:
        likely = [given_column(source, given, table.columns)]
    if not likely:
        return None
    if len(likely) > 1 and key(likely[0]) != "group":
        note(f"{source.location}: grouping the images by '{likely[0]}'. Set `group_column` to use '{likely[1]}'.")
    cells = table.columns[likely[0]].cells()
    return Column.of(cell.casefold() or row for row, cell in enumerate(cells)).codes.astype(np.int64)
