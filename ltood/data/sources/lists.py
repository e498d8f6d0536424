"""Image lists: `path label` (ImageNet-LT, OpenOOD), `path {dict}` (SC-OOD), or a bare path."""

import ast
import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Files, ImageSet
from ltood.data.sources.columns import is_header
from ltood.data.sources.listed import TABLE_SUFFIXES, is_there, listed_files, read_lines
from ltood.errors import InputError, require

_LABELLED = re.compile(r"(.*\S)\s+(-?\d{1,9})")
_SC_OOD = re.compile(r"(.*?\S)\s+(\{[^{}]*\})")
_MAX_LINE = 4096
_IMAGES = "# images: "
_CLASSES = "# classes: "
_ADVICE = "A line is a path, then a space and a whole-number label if it has one; a table's name ends in .csv or .tsv. "


def read_list(file: Path, folders: Sequence[Path], use_own_folder: bool = True) -> ImageSet:
    """The paths start at the folder in the list's `# images:` line if that exists, or else at one of `folders`."""
    lines = read_lines(file)
    if use_own_folder and (own := _stated(lines, _IMAGES)) and os.path.isdir(file.parent / own):
        folders = [file.parent / own]
    paths, labels, is_sc_ood = parse_list(file, lines, folders)
    store = listed_files(str(file), paths, folders, _ADVICE)
    return replace(ImageSet.whole(store, labels, _stated_classes(lines)), keeps_id=is_sc_ood)


def parse_list(file: Path, lines: list[str], folders: Sequence[Path]) -> tuple[list[str], list[int], bool]:
    """Paths, labels, and whether it is an SC-OOD list (whose `sc_label` is then the label)."""
    paths: list[str] = []
    labels = []
    kinds = set()
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or (line[0] == "#" and _is_comment(line, folders)):
            continue
        if not paths and is_header(line.split()) and file.suffix.lower() not in TABLE_SUFFIXES:
            continue
        where = f"{file}, line {number}"
        require(len(line) <= _MAX_LINE, f"{where} is too long for a path")
        path, label = _split(line)
        kinds.add(label.startswith("{"))
        require(len(kinds) == 1, f"{where}: SC-OOD lines are mixed with others")
        paths.append(path)
        labels.append(_sc_label(label, where) if label.startswith("{") else int(label))
        require(labels[-1] >= -1, f"{where}: the label {labels[-1]} is below -1")
    require(paths, f"{file} lists no images")
    return paths, labels, kinds.pop()


def _split(line: str) -> tuple[str, str]:
    """A line's path, and its label as text."""
    match = (_SC_OOD if line.endswith("}") else _LABELLED).fullmatch(line)
    return (match[1].strip('"'), match[2]) if match else (line.strip('"'), "-1")


def _is_comment(line: str, folders: Sequence[Path]) -> bool:
    """Whether a line that starts with # is a remark or an entry put out of use, and not a file such as `#1.png`."""
    if len(line) > _MAX_LINE:
        return True
    path, _ = _split(line)
    if is_there(path, folders):
        return False
    uncommented = path.lstrip("#")
    return not has_image_suffix(path) or uncommented[0].isspace() or is_there(uncommented, folders)


def _sc_label(text: str, where: str) -> int:
    try:
        label = ast.literal_eval(text)["sc_label"]
    except (ValueError, SyntaxError, KeyError, TypeError):
        label = None
    if not isinstance(label, int):
        raise InputError(f"{where}: expected a dict with an integer 'sc_label', got {text}")
    return label


def _stated(lines: list[str], start: str) -> str | None:
    return next((line.removeprefix(start).strip() for line in lines[:10] if line.startswith(start)), None)


def _stated_classes(lines: list[str]) -> list[str] | None:
    try:
        names = json.loads(_stated(lines, _CLASSES) or "")
    except json.JSONDecodeError:  # no such line, or somebody's own remark
        return None
    return [str(name) for name in names] if isinstance(names, list) else None


def format_list(images: ImageSet) -> str | None:
    """The list that `read_list` reads as this set, from any folder. None unless its images are files."""
    if not isinstance(store := images.store, Files):
        return None
    lines = [f"{_IMAGES}{os.path.abspath(store.folder)}"]
    if images.classes:
        lines.append(_CLASSES + json.dumps(images.classes, ensure_ascii=False))
    for row, label in zip(images.rows, images.labels.tolist(), strict=True):
        path = store.relative(row)
        quoted = path if path == path.strip() else f'"{path}"'
        lines.append(f"{quoted} {{'sc_label': {label}}}" if images.keeps_id else f"{quoted} {label}")
    return "\n".join(lines) + "\n"
