"""Tables of paths and labels in text: CSV and TSV as spreadsheets save them, and JSON."""

import csv
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ltood.data.decoding.formats import has_image_suffix
from ltood.data.sources.columns import LABEL_NAMES
from ltood.data.sources.listed import ELSEWHERE, HEAD, IMAGE_NAMES, Finder, read_lines
from ltood.data.sources.settings import NoImages
from ltood.data.sources.table import Column, Table, columns_of, named
from ltood.errors import InputError, require

_DELIMITERS = ",;\t|"


def read_sheet(lines: list[str], finder: Finder) -> Table:
    """Read the rows under the headings. Title rows are left out, and a column with no heading goes by its number."""
    file = finder.source.location
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(lines, delimiter, finder))
    rows = _rows(file, lines, delimiter, finder)
    head = list(itertools.islice(rows, HEAD))
    headings, start = _headings(file, [cells for _, cells in head], finder)
    body = []
    for number, cells in itertools.chain(head[start:], rows):
        if len(cells) > len(headings) > 0:
            raise InputError(
                f"{file}, line {number} has {len(cells)} cells under {len(headings)} headings; "
                f"quote cells that hold {delimiter!r}"
            )
        if cells != headings:
            body.append(cells)
    columns: dict[str, Column] = {}
    for place in range(len(headings) or max(map(len, body))):
        heading = headings[place] if headings else ""
        column = Column.of(cells[place] if place < len(cells) else "" for cells in body)
        if heading in columns:
            require(columns[heading].cells() == column.cells(), f"{file} has two columns called '{heading}'")
        if heading or any(column.values):
            columns[heading or str(place + 1)] = column
    return finder.table_from(columns)


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _fit(lines: list[str], delimiter: str, finder: Finder) -> tuple[int, int, int]:
    """Return how many files that exist, names of images and cells a delimiter cuts the first lines into."""
    cells = [
        cell.strip() for line in lines[:HEAD] for row in _reader([line[:10_000]], delimiter, False) for cell in row
    ]
    return sum(map(finder.holds, cells)), sum(map(has_image_suffix, cells)), len(cells)


def _rows(file: Path, lines: list[str], delimiter: str, finder: Finder) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield the number and the cells of each row that is not blank or a comment, without empty cells at its end."""
    number = 0
    try:
        for number, row in enumerate(_reader(lines, delimiter, strict=True), 1):
            cells = tuple(map(str.strip, row))
            while cells and not cells[-1]:
                cells = cells[:-1]
            if cells and (not cells[0].startswith("# ") or any(map(finder.holds, cells))):
                yield number, cells
    except csv.Error as error:
        raise InputError(f"{file}, line {number + 1}: a quotation mark is out of place ({error})") from error


def _headings(file: Path, head: list[tuple[str, ...]], finder: Finder) -> tuple[tuple[str, ...], int]:
    """Return the headings, if there are any, and the place of the row after them.

    Of the rows before the first image, they are the last with the most usual names. A title fills only one cell.
    """
    there = finder.images_among(cell for cells in head for cell in cells)
    rows_with_image = (at for at, cells in enumerate(head) if any(c in there or has_image_suffix(c) for c in cells))
    if (first := next(rows_with_image, None)) is None:
        raise NoImages(f"{file} lists no images: none of its first {HEAD} rows has an image's path. {ELSEWHERE}")
    filled = [sum(map(bool, cells)) for cells in head]
    wide = [place for place in range(first) if filled[place] >= min(2, filled[first])]
    if not wide:
        return (), first
    usual, best = max((len(named(head[place], (*IMAGE_NAMES, *LABEL_NAMES))), place) for place in wide)
    below = {pair for cells in head[first:] for pair in enumerate(cells) if pair[1]}
    require(
        usual or below.isdisjoint(enumerate(head[best])),
        f"{file}: the row '{', '.join(head[best])}' names no image, and is no row of headings",
    )
    return head[best], best + 1


def read_records(finder: Finder) -> Table:
    """Read JSON with a record a line (`metadata.jsonl`), a list of records, or COCO's layout."""
    file = finder.source.location
    lines = read_lines(file)
    is_by_line = file.suffix.lower() != ".json"
    text = "\n".join(f"{line}," if is_by_line and line.strip() else line for line in lines)
    del lines
    try:
        content = json.loads(f"[{text.rstrip()[:-1]}]" if is_by_line else text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not {'one JSON record a line' if is_by_line else 'JSON'}: {error}") from error
    del text
    if isinstance(content, dict) and "images" in content:
        try:
            return _coco(content, finder)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is not in COCO's layout: {error} is missing or unknown") from error
    if not (isinstance(content, list) and all(isinstance(record, dict) for record in content)):
        raise NoImages(f"{file} lists no images: it is neither a list of records nor in COCO's layout")
    return finder.table_from(columns_of(content))


def _coco(content: dict, finder: Finder) -> Table:
    """Return a row for each image and each category that its annotations give it. `location` is the group."""
    source = finder.source
    categories = content.get("categories", []) if source.labelled else []
    rank = str(source.label_column) if categories and source.label_column in categories[0] else "name"
    names = {str(category["id"]): category[rank] for category in categories}
    labels_of: dict[str, dict[object, None]] = defaultdict(dict)
    for annotation in content.get("annotations", []) if names else []:
        labels_of[str(annotation["image_id"])][names[str(annotation["category_id"])]] = None
    rows = [(image, label) for image in content["images"] for label in labels_of.get(str(image["id"]), [None])]
    wanted = {"location", "split", source.group_column, source.split_column, source.label_column}
    columns = columns_of([image for image, _ in rows], wanted)
    heading = rank if rank == source.label_column else "label"
    columns[heading] = replace(Column.of(label for _, label in rows), place=f"the categories' '{rank}'")
    return finder.table(Column.of(image[source.image_column or "file_name"] for image, _ in rows), columns)
