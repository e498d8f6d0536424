"""Image lists: `path label` (ImageNet-LT, OpenOOD), `path {dict}` (SC-OOD), a bare path, or `number path` (CUB)."""

import ast
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Files, ImageSet
from ltood.data.sources.columns import LABEL_NAMES
from ltood.data.sources.listed import HEAD, IMAGE_NAMES, Finder, read_lines
from ltood.data.sources.settings import NoImages
from ltood.data.sources.table import Column, Table, named
from ltood.errors import InputError, require

SHEETS = (".csv", ".tsv", ".tab")

_LABELLED = re.compile(r"(.*\S)\s+(-?\d{1,9})")
_SC_OOD = re.compile(r"(.*?\S)\s+(\{[^{}]*\})")
_MAX_LINE = 4096
_ESCAPED = "json"  # before a path in JSON's quotes, which can hold any file name
_CUB_LABELS = "image_class_labels.txt"
_IMAGES = "# images: "
_CLASSES = "# classes: "


def is_list(lines: list[str], finder: Finder) -> bool:
    """Return whether text is a list and no table: by its lines if they all name files, and else by the file's name."""
    paths = [path for _, path, _ in itertools.islice(_entries(lines, finder), HEAD)]
    if _stated(lines, _IMAGES) or (paths and all(map(finder.holds, paths))):
        return True
    has_cells = any(has_image_suffix(cell.strip(' "')) for path in paths for cell in re.split("[,;\t|]", path)[:-1])
    return not (has_cells or finder.source.location.suffix.lower() in SHEETS)


def read_list(lines: list[str], finder: Finder) -> Table:
    """Read a list. Unless the source has `images`, its paths start at the folder in its `# images:` line, if any."""
    file = finder.source.location
    if (
        not finder.source.images
        and (own := _unquoted(_stated(lines, _IMAGES) or ""))
        and os.path.isdir(file.parent / own)
    ):
        finder.folders = [str(file.parent / own)]
    paths, labels, is_sc_ood = parse_list(lines, finder)
    columns = {"label": replace(Column.numbered(labels, _classes(lines)), place="the list")}
    if _is_numbered(paths, finder):
        numbers, paths = ([path.split(maxsplit=1)[place] for path in paths] for place in (0, -1))
        columns |= _joined_by_number(file.parent, numbers)
    return finder.table(Column(paths, np.arange(len(paths))), columns, keeps_id=is_sc_ood)


def _is_numbered(paths: list[str], finder: Finder) -> bool:
    """Return whether each path starts with a row's own number, or with its id if CUB's labels lie beside the list."""
    head = [path.split(maxsplit=1) for path in paths[:HEAD]]
    numbers = {words[0] for words in head if len(words) == 2 and has_image_suffix(words[1])}
    are_ids = all(map(str.isdecimal, numbers)) or finder.source.location.with_name(_CUB_LABELS).is_file()
    return len(numbers) == len(head) and are_ids and not finder.images_among(paths[:HEAD])


def _joined_by_number(folder: Path, numbers: list[str]) -> dict[str, Column]:
    """Return the labels and splits that CUB's other lists, where they are in `folder`, give the numbered rows."""

    def pairs(name: str) -> dict[str, str]:
        rows = (line.split(maxsplit=1) for line in read_lines(folder / name)) if (folder / name).is_file() else ()
        return {row[0]: row[1].strip() for row in rows if len(row) == 2}

    columns = {}
    meanings = {"label": pairs("classes.txt"), "split": {"1": "train", "0": "test"}}
    for heading, name in (("label", _CUB_LABELS), ("split", "train_test_split.txt")):
        if cells := pairs(name):
            column = Column.of(cells.get(number) for number in numbers)
            values = [meanings[heading].get(value, value) for value in column.values]
            columns[heading] = replace(column, values=values, place=name)
    return columns


def parse_list(lines: list[str], finder: Finder) -> tuple[list[str], list[int], bool]:
    """Return the paths, the labels, and whether it is an SC-OOD list, whose `sc_label` is then the label."""
    file = finder.source.location
    paths: list[str] = []
    labels = []
    is_sc_ood = False
    for number, path, label in _entries(lines, finder):
        if not paths:
            if len(named(words := lines[number - 1].split(), (*IMAGE_NAMES, *LABEL_NAMES))) == len(words) > 1:
                continue
            is_sc_ood = label[0] == "{"
        paths.append(path)
        try:
            labels.append(_label(path, label, is_sc_ood))
        except InputError as error:
            raise InputError(f"{file}, line {number}: {error}") from None
    if not paths:
        raise NoImages(f"{file} lists no images")
    return paths, labels, is_sc_ood


def _entries(lines: list[str], finder: Finder) -> Iterator[tuple[int, str, str]]:
    """Yield the number, the path and the label's text of each line that is not blank or a comment."""
    for number, line in enumerate(map(str.strip, lines), 1):
        match = len(line) <= _MAX_LINE and (_SC_OOD if line.endswith("}") else _LABELLED).fullmatch(line)
        path, label = match.groups() if match else (line, "-1")
        path = _unquoted(path)
        if line and not (line[0] == "#" and _is_comment(path, finder)):
            yield number, path, label


def _quoted(path: str) -> str:
    is_plain = path.isprintable() and path == path.strip() and '"' not in path and not path.startswith("#")
    return path if is_plain else _ESCAPED + json.dumps(path)


def _unquoted(text: str) -> str:
    if text.startswith(f'{_ESCAPED}"'):
        with suppress(ValueError):
            return json.loads(text.removeprefix(_ESCAPED))
    return text.strip('"')


def _is_comment(path: str, finder: Finder) -> bool:
    """Return whether a path that starts with # is a remark or an entry put out of use, and no file such as `#1.png`."""
    bare = path.lstrip("#")
    return not finder.holds(path) and (not has_image_suffix(path) or bare[0].isspace() or finder.holds(bare))


def _label(path: str, text: str, is_sc_ood: bool) -> int:
    require(len(path) <= _MAX_LINE, "it is too long for a path")
    require((text[0] == "{") == is_sc_ood, "SC-OOD lines are mixed with others")
    try:
        label = ast.literal_eval(text)["sc_label"] if is_sc_ood else int(text)
    except (ValueError, SyntaxError, KeyError, TypeError):
        label = None
    if not isinstance(label, int) or label < -1:
        raise InputError(f"expected {'a dict with an integer sc_label' if is_sc_ood else 'a label'} from -1 up: {text}")
    return label


def _stated(lines: list[str], start: str) -> str | None:
    return next((line.removeprefix(start).strip() for line in lines[:10] if line.startswith(start)), None)


def _classes(lines: list[str]) -> list[str] | None:
    try:
        names = json.loads(_stated(lines, _CLASSES) or "")
    except json.JSONDecodeError:  # no such line, or somebody's own remark
        return None
    return [str(name) for name in names] if isinstance(names, list) else None


def format_list(images: ImageSet) -> str | None:
    """Return the list that `read_list` reads as this set, from any folder, or None unless its images are files."""
    if not isinstance(store := images.store, Files):
        return None
    lines = [f"{_IMAGES}{_quoted(os.path.abspath(store.folder))}"]
    if images.classes:
        lines.append(_CLASSES + json.dumps(images.classes, ensure_ascii=not "".join(images.classes).isprintable()))
    for row, label in zip(images.rows, images.labels.tolist(), strict=True):
        quoted = _quoted(store.relative(row))
        lines.append(f"{quoted} {{'sc_label': {label}}}" if images.keeps_id else f"{quoted} {label}")
    return "\n".join(lines) + "\n"
