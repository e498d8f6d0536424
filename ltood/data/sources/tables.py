"""Tables of paths and labels, as spreadsheets save them: CSV and TSV."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ltood.data.classes.names import label_texts
from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import ImageSet
from ltood.data.sources import columns
from ltood.data.sources.columns import Choices, Table
from ltood.data.sources.listed import is_there, listed_files, read_lines
from ltood.errors import InputError, require

_DELIMITERS = ",;\t|"
_HEAD = 50  # rows from which the layout is found
_ROW_NUMBER_NAMES = {"id", "index", "row", "no", "unnamed0"}
_NO_LABEL = re.compile(r"|-1|NA|#?N/A|NaN|nan|NULL|null|#[A-Z/0]+[!?]")  # the last is a formula's error, as #REF!
_WRITTEN_AS_FLOAT = re.compile(r"-?\d+[.,]0{1,2}|-?\d+\.0{4,}|-?\d([.,]\d+)?[eE]\+0\d")  # 1.000 may be a thousand


def parse_table(file: Path, folders: Sequence[Path]) -> Table:
    """The cells under each heading. Title rows are left out, and a column with no heading is called by its number."""
    lines = read_lines(file)
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(lines, delimiter, folders))
    rows = _rows(file, lines, delimiter)
    head = [cells for _, cells in rows[:_HEAD]]
    first = _first_image_row(file, head, folders)
    heading_row = _heading_row(file, head, first)
    headings = [] if heading_row is None else head[heading_row]
    body = rows[first if heading_row is None else heading_row + 1 :]
    body = [(number, cells) for number, cells in body if cells != headings and not _is_comment(cells, folders)]
    width = len(headings) or max(len(cells) for _, cells in body)
    for number, cells in body:
        require(
            len(cells) <= width,
            f"{file}, line {number} has {len(cells)} cells under {width} headings; quote cells that hold {delimiter!r}",
        )
    table: Table = {}
    for place, heading in itertools.zip_longest(range(width), headings):
        column = [cells[place] if place < len(cells) else "" for _, cells in body]
        if any(column) or heading:
            require(table.get(heading, column) == column, f"{file} has two columns called '{heading}'")
            table[heading or str(place + 1)] = column
    return table


def _reader(lines: Sequence[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _fit(lines: list[str], delimiter: str, folders: Sequence[Path]) -> tuple[int, int, int]:
    """How well a delimiter cuts the first lines: into files that exist, into images' names, and into cells at all."""
    head = [line[:10_000] for line in lines[:_HEAD]]
    cells = [cell.strip() for line in head for row in _reader([line], delimiter, strict=False) for cell in row]
    return sum(is_there(cell, folders) for cell in cells), sum(map(has_image_suffix, cells)), len(cells)


def _rows(file: Path, lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their numbers, and without empty cells at their end."""
    rows = []
    number = 0
    try:
        for number, row in enumerate(_reader(lines, delimiter, strict=True), 1):
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((number, cells))
    except csv.Error as error:
        raise InputError(f"{file}, line {number + 1}: a quotation mark is out of place ({error})") from error
    return rows


def _names_image(cell: str, folders: Sequence[Path]) -> bool:
    return has_image_suffix(cell) or (bool(cell) and is_there(cell, folders) and "." not in cell[-5:])


def _is_comment(cells: list[str], folders: Sequence[Path]) -> bool:
    return cells[0].startswith("# ") and not any(is_there(cell, folders) for cell in cells)


def _first_image_row(file: Path, head: list[list[str]], folders: Sequence[Path]) -> int:
    for place, cells in enumerate(head):
        if not _is_comment(cells, folders) and any(_names_image(cell, folders) for cell in cells):
            return place
    raise InputError(
        f"{file} lists no images: none of its first {_HEAD} rows has an image's path. "
        "If the paths start at another folder, name it with the source's `images`."
    )


def _heading_row(file: Path, head: list[list[str]], first: int) -> int | None:
    """Of the rows before the first image, the last with the most usual names of columns. A title fills one cell."""
    usual = (*columns.IMAGE_NAMES, *columns.ANY_LABEL_NAMES)
    filled = [sum(map(bool, cells)) for cells in head]
    wide = [place for place in range(first) if filled[place] >= min(2, filled[first])]
    if not wide:
        return None
    best = max(wide, key=lambda place: (len(columns.named(head[place], usual)), place))
    if not columns.named(head[best], usual):
        below = {pair for cells in head[first:] for pair in enumerate(cells)}
        require(
            not any(cell and (place, cell) in below for place, cell in enumerate(head[best])),
            f"{file}: the row '{', '.join(head[best])}' names no image, and is no row of headings",
        )
    return best


def read_table(origin: str, table: Table, folders: Sequence[Path], labelled: bool, choices: Choices) -> ImageSet:
    others = dict(table)
    paths = others.pop(_image_column(origin, table, folders, choices.image_column))
    given_label = choices.label_column and columns.given_column(origin, choices.label_column, list(table))
    rows = np.arange(len(paths))
    if split := columns.split_column(origin, {name: others[name] for name in others if name != given_label}):
        rows = columns.chosen_rows(origin, others.pop(split), choices)
    else:
        columns.require_no_split(origin, choices)
    label_column = (given_label or _label_column(origin, others, choices)) if labelled else None
    if len(rows) < len(paths):
        origin = f"{origin}:{choices.split or choices.role}"
    if empty := [row for row in rows if not paths[row]]:
        raise InputError(f"{origin}: the row '{', '.join(cells[empty[0]] for cells in table.values())}' has no path")
    store = listed_files(origin, [paths[row] for row in rows], folders)
    if label_column is None:
        return ImageSet.whole(store, np.full(len(rows), -1))

    labels, classes = label_texts([label_text(table[label_column][row]) for row in rows])
    label_of: dict[str, int] = {}
    for row, label in enumerate(labels):
        path = store.relative(row)
        require(label_of.setdefault(path, label) == label, f"{origin}: '{path}' is listed with two different labels")
    others.pop(label_column, None)
    groups = columns.read_groups(origin, table if choices.group_column else others, choices.group_column)
    return replace(ImageSet.whole(store, labels, classes), groups=None if groups is None else groups[rows])


def label_text(cell: str) -> str:
    """A label's cell as a class's name, or empty if it holds none.

    >>> label_text("3.0"), label_text("#N/A"), label_text("red fox")
    ('3', '', 'red fox')
    """
    text = cell.strip()
    if _WRITTEN_AS_FLOAT.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        text = str(int(number))
    return "" if _NO_LABEL.fullmatch(text) else text


def _image_column(origin: str, table: Table, folders: Sequence[Path], given: str | None) -> str:
    if given:
        return columns.given_column(origin, given, list(table))
    found = [name for name, cells in table.items() if any(_names_image(cell, folders) for cell in cells[:_HEAD])]
    there = [name for name in found if any(is_there(cell, folders) for cell in table[name][:_HEAD])] or found
    whole = [name for name in there if any(map(has_image_suffix, table[name][:_HEAD]))] or there
    likely = columns.named(whole, columns.IMAGE_NAMES) or whole
    require(len(likely) == 1, f"{origin}: set `image_column` to one of {', '.join(likely or table)}")
    return likely[0]


def _label_column(origin: str, table: Table, choices: Choices) -> str:
    """The column with a label's usual name, or else the only one that can hold labels."""
    groups = [*columns.likely_group_columns(table), choices.group_column]
    rest = [name for name in table if name not in groups and columns.key(name) not in _ROW_NUMBER_NAMES]
    if len(rest) > 1 and _counts_rows(table[rest[0]]):
        del rest[0]
    usual = columns.named(table, columns.LABEL_NAMES)
    other = columns.named(table, columns.OTHER_LABEL_NAMES)
    likely = usual or other or rest
    require(likely, f"{origin} has no column of labels; add one, or name it with `label_column`")
    alike = [name for name in (*likely, *other) if _are_alike(table[name], table[likely[0]])]
    require(set(likely) <= set(alike), f"{origin}: set `label_column` to one of {', '.join(likely)}")
    # Where a class has both a number and a name, the name is the one that other sources can share.
    worded = [name for name in alike if not all(label_text(cell).isdecimal() for cell in set(table[name]) if cell)]
    return (worded or alike)[0]


def _counts_rows(cells: list[str]) -> bool:
    return all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells) > 2


def _are_alike(first: list[str], second: list[str]) -> bool:
    """Whether two columns put the rows into the same classes."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))
