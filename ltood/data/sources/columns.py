"""From a table to a set of images: which columns hold the splits, the labels and the groups.

A column is taken for one of these only where the table has no other reading. Otherwise the error gives the options.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from ltood.data.classes.names import label_texts
from ltood.data.images import ImageSet
from ltood.data.sources.settings import NoLabels, Source, question
from ltood.data.sources.table import IN_PATH, Column, Table, from_paths, key, named, place_of_split, role_in, role_of
from ltood.errors import InputError, require, unknown

ALL = "all"  # as a source's `split`
NONE = "none"  # as a source's `group_column` or `split_column`
ONE_HOT = "one_hot"  # as a source's `label_column`

_LABEL_NAMES = ("label", "labels", "finelabel")
LABEL_NAMES = (*_LABEL_NAMES, "class", "category", "target", "species", "diagnosis", "dx", "breed")
_SPLIT_NAMES = ("set", "subset", "dataset", "partition", "fold", "phase", "usage")
_GROUP_NAMES = (
    *("group", "patient", "subject", "participant", "person", "individual", "case", "study", "lesion", "specimen"),
    *("slide", "camera", "site", "location", "hospital", "device", "video", "sequence", "seq", "series", "scene"),
    *("observation", "session", "visit", "day", "date", "batch", "lot"),
)
_ROW_NUMBER_NAMES = ("id", "index", "row", "no", "unnamed0")
_NO_LABEL = re.compile(
    r"|-1|NA|#?N/A|n/a|NaN|nan|-?inf|NULL|null|#[A-Z/0]+[!?]"
)  # the last is a formula's error, as #REF!
_WRITTEN_AS_FLOAT = re.compile(r"-?\d+[.,]0{1,2}|-?\d+\.0{4,}|-?\d([.,]\d+)?[eE]\+0\d")  # 1.000 may be a thousand
_MARKS = {"": False, "0": False, "false": False, "1": True, "true": True}
_MOST_SHOWN = 10
_MOST_SPLITS = 100


def images_of(table: Table, source: Source) -> ImageSet:
    """Return the images of the source's split, with their labels and groups if it wants labels."""
    label = group = None
    if source.labelled or table.keeps_id:
        table, label = with_label_column(table, source)
        group = _group_column(table, source, label)
    split = split_column(table, source)
    if label and not (split or source.split_column or source.class_folders) and source.role == "train" and table.paths:
        _require_one_split(table.paths, source)
    rows = rows_of(table, source)
    part = table.part or (len(rows) < table.size and (source.split or source.role))
    origin = f"{source.location}:{part}" if part else str(source.location)
    require(len(rows), f"{origin} holds no images")
    images = table.images(origin, rows)
    if label:
        labels, classes = labels_in(table.columns[label], rows)
        images = replace(images, labels=labels, classes=classes, keeps_id=table.keeps_id)
    if group:  # a row with an empty cell is a group of its own
        groups = Column.of(cell.casefold() or row for row, cell in enumerate(table.columns[group].cells()))
        images = replace(images, groups=groups.codes[rows].astype(np.int64))
    used = {"labels": label, "groups": group, "splits": split}
    notes = [f"{what} from {table.columns[name].place or repr(name)}" for what, name in used.items() if name]
    unused = [name for name in table.columns if name not in used.values()]
    if label and unused:
        notes.append(f"columns not used: {', '.join(unused[:_MOST_SHOWN])}{', ...' * (len(unused) > _MOST_SHOWN)}")
    return images.noting(*table.notes, *notes)


def _require_one_split(paths: Column, source: Source) -> None:
    if place_of_split(paths) is not None:
        found = f"{source.location}: its images' paths name several splits. Divide it by those, or train on all:"
        raise InputError(question(found, source.option(split_column=IN_PATH), source.option(split_column=NONE)))


def with_path_columns(table: Table, source: Source) -> Table:
    """Add the columns that the source asks for, and that only the images' paths give."""
    asked = filter(None, [source.label_column, source.group_column, source.split_column])
    found = {name: from_paths(table.paths, name) for name in asked if table.paths and name not in table.columns}
    return replace(table, columns=table.columns | {name: column for name, column in found.items() if column})


def given_column(source: Source, given: str, headings: Collection[str]) -> str:
    """Return the heading that a setting names, whatever its letter case and punctuation."""
    found = [given] if given in headings else [heading for heading in headings if key(heading) == key(given)]
    if len(found) != 1:
        raise unknown(f"column of {source.location}", given, headings)
    return found[0]


def only_column(source: Source, setting: str, likely: list[str], hint: str = "") -> str:
    """Return the one likely column, or refuse with an option that sets `setting` for each."""
    if len(likely) == 1:
        return likely[0]
    found = f"{source.location}: set `{setting}` to one of {', '.join(likely[:_MOST_SHOWN])}{hint}:"
    raise InputError(question(found, *(source.option(**{setting: heading}) for heading in likely[:_MOST_SHOWN])))


def split_column(table: Table, source: Source) -> str | None:
    """Return the column that is called `split`, that holds the names of two roles, or is a flag like `is_valid`."""
    if given := source.split_column:
        return None if given == NONE and given not in table.columns else given_column(source, given, table.columns)
    likely = []
    for heading, column in table.columns.items():
        if key(heading) == key(source.label_column or "") or named([heading], LABEL_NAMES):
            continue
        if key(heading) == "split":
            return heading
        roles = {role_of(value) for value in column.values[:_MOST_SPLITS]} - {None}
        is_flag = key(heading) != "train" and role_in(heading.removeprefix("is")) and _marks(column) is not None
        if (
            is_flag
            or len(roles) > 1
            or ("train" in roles and ("split" in key(heading) or named([heading], _SPLIT_NAMES)))
        ):
            likely.append(heading)
    return only_column(source, "split_column", likely) if likely else None


def splits_in(column: Column) -> list[str]:
    """Return the different splits in a column, each by its role if it has one."""
    return sorted({role_of(value) or value for value in column.values})


def rows_of(table: Table, source: Source) -> np.ndarray:
    split = split_column(table, source)
    return rows_of_split(table.columns[split] if split else Column([""], np.zeros(table.size, int)), source)


def rows_of_split(column: Column, source: Source) -> np.ndarray:
    """Return the rows of the source's split. By default that is the only one, or the one for the source's role."""
    splits = splits_in(column)
    if source.split == ALL or (source.split is None and len(splits) == 1):
        return np.arange(len(column.codes))
    require(splits != [""], f"{source.location} has no splits, so `split: {source.split}` cannot be used")
    wanted = role_of(source.split or source.role) or source.split
    if wanted not in splits or not (source.split or all(map(role_of, splits))):
        raise which_split(source, splits)
    return np.flatnonzero(np.array([(role_of(value) or value) == wanted for value in column.values])[column.codes])


def which_split(source: Source, splits: list[str], heading: str | None = None) -> InputError:
    """Return the error for splits that do not show which rows are meant."""
    options = [source.option(split=split) for split in (*splits[:_MOST_SHOWN], ALL) if split]

    def together(pairs: Iterable[tuple[str, str]]) -> str:
        return " ".join(source.option(split=split, key=f"data.{role}") for role, split in pairs)

    if source.role == "train" and "train" in splits:
        options = [together((role, role) for role in ("train", "val", "test") if role in splits), options[-1]]
    elif source.role == "train" and len(splits) in (2, 3) and all(splits):
        roles = ("train", "val", "test") if len(splits) == 3 else ("train", "test")
        options = [together(zip(roles, order, strict=True)) for order in (splits, splits[::-1])] + options[-1:]
    shown = ", ".join(split or "(empty)" for split in splits[:_MOST_SHOWN])
    where = f" in '{heading}'" if heading else ""
    found = f"has no split '{source.split}', but" if source.split else "holds several splits"
    return InputError(question(f"{source.location} {found} ({shown}){where}. Say which to use:", *options))


def with_label_column(table: Table, source: Source) -> tuple[Table, str]:
    """Return the table and its column of labels: one with a usual name, one made of 0/1 columns, or the only one."""
    columns = table.columns
    split = split_column(table, source)
    if source.label_column == ONE_HOT and (merged := _from_one_hot(table, split)):
        return merged, "label"
    if source.label_column:
        try:
            return table, given_column(source, source.label_column, columns)
        except InputError as error:
            raise NoLabels(str(error)) from None
    likely = (
        [heading for heading in columns if key(heading) in _LABEL_NAMES]
        or [heading for heading in columns if columns[heading].classes and heading != split]
        or named(columns, _LABEL_NAMES)
        or named(columns, LABEL_NAMES)
    )
    if not likely and (merged := _from_one_hot(table, split)):
        rivals = [
            name for name in _columns_left(merged, source, split) if 1 < len(merged.columns[name].values) < table.size
        ]
        only_column(source, "label_column", [ONE_HOT, *(name for name in rivals if name in columns)])
        return merged, "label"
    if not likely:
        likely = _columns_left(table, source, split)
        if not (likely and table.has_own_headings):
            has_folders = table.paths is not None and "/" in table.paths.values[0]
            options = [source.option(label_column=name) for name in likely[:_MOST_SHOWN] + ["folder"] * has_folders]
            raise NoLabels(question(f"{source.location} has no column of labels; set `label_column`.", *options))
    alike = [name for name in (*likely, *named(columns, LABEL_NAMES)) if columns[name].is_like(columns[likely[0]])]
    if not set(likely) <= set(alike) or (len(likely) == 1 and columns[likely[0]].numbers):
        has_marks = sum({"0", "1"} <= set(map(label_text, columns[name].values[:_MOST_SHOWN])) for name in likely) > 1
        hint = " (or, if each column is a class, mend the table so that each row has one 1, and else only 0)"
        return table, only_column(source, "label_column", likely, hint * has_marks)
    # Where a class has both a number and a name, the name is the one that other sources can share.
    worded = [name for name in alike if not all(label_text(cell).isdecimal() for cell in columns[name].values if cell)]
    return table, (worded or alike)[0]


def _columns_left(table: Table, source: Source, split: str | None) -> list[str]:
    """Return the columns that may hold labels. One in which no value repeats holds ids, captions or the like."""
    taken = [split, source.group_column, *named(table.columns, _GROUP_NAMES)]
    left = [name for name in table.columns if name not in taken and key(name) not in _ROW_NUMBER_NAMES]
    repeating = [name for name in left if len(table.columns[name].values) < table.size]
    return repeating if table.size > _MOST_SHOWN or (repeating and table.size > 2) else left


def _from_one_hot(table: Table, split: str | None) -> Table | None:
    """Return the table with one column `label` for its 0/1 columns, if nearly every row marks one of them.

    A row with several marks is repeated, once with each.
    """
    found = {name: _marks(column) for name, column in table.columns.items() if name != split}
    marks = {name: own for name, own in found.items() if own is not None}
    if any(own.any() and not own.all() for own in marks.values()):
        marks = {name: own for name, own in marks.items() if not own.all()}
    counts = sum(marks.values(), np.zeros(table.size, int))
    if len(marks) < 2 or np.mean(counts > 0) < 0.9 or np.mean(counts == 1) <= 0.5:
        return None
    rows, places = np.nonzero(np.stack([*marks.values(), counts == 0], axis=1))
    names = ["" if key(heading) == "unlabeled" else heading for heading in marks]  # Roboflow's column for none
    columns = {name: replace(own, codes=own.codes[rows]) for name, own in table.columns.items() if name not in marks}
    columns["label"] = Column([*names, ""], places, place=f"{len(marks)} columns of 0 and 1")
    return replace(table, size=len(rows), columns=columns, images=lambda name, part: table.images(name, rows[part]))


def _marks(column: Column) -> np.ndarray | None:
    """Return a mask of the rows that say 1 or true, or None if the column holds more than such marks."""
    marks = [_MARKS.get(label_text(value).casefold()) for value in column.values[: len(_MARKS) + 1]]
    return None if None in marks or len(marks) > len(_MARKS) else np.array(marks)[column.codes]


def labels_in(column: Column, rows: np.ndarray) -> tuple[np.ndarray, list[str] | None]:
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
    if text.isdecimal():
        text = unicodedata.normalize("NFKC", text)  # full-width digits
    if _WRITTEN_AS_FLOAT.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        text = str(int(number))
    return "" if _NO_LABEL.fullmatch(text) else text


def _group_column(table: Table, source: Source, label: str) -> str | None:
    """Return the one column with a group's name that joins some rows and parts others. Only training needs it."""
    columns = table.columns
    if given := source.group_column:
        return None if given == NONE and given not in columns else given_column(source, given, columns)
    usual = [heading for heading in named(columns, _GROUP_NAMES) if heading != label]
    telling = [heading for heading in usual if 1 < len(columns[heading].values) < table.size]
    likely = [
        name for at, name in enumerate(telling) if not any(columns[name].is_like(columns[o]) for o in telling[:at])
    ]
    if len(likely) > 1:
        return only_column(source, "group_column", [*likely, NONE]) if source.role == "train" else None
    return next(iter(likely or usual), None)
