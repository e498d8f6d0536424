"""Image lists: `path label` (ImageNet-LT, OpenOOD), `path {dict}` (SC-OOD), or a bare path."""

import ast
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Files, ImageSet
from ltood.data.sources.columns import LABEL_NAMES
from ltood.data.sources.listed import HEAD, IMAGE_NAMES, Finder
from ltood.data.sources.table import Column, Table, named
from ltood.errors import InputError, require

_LABELLED = re.compile(r"(.*\S)\s+(-?\d{1,9})")
_SC_OOD = re.compile(r"(.*?\S)\s+(\{[^{}]*\})")
_MAX_LINE = 4096
_IMAGES = "# images: "
_CLASSES = "# classes: "


def is_list(lines: list[str], finder: Finder) -> bool:
    """Return whether each of the first lines names a file, as those of a table do not."""
    found = [finder.holds(path) for _, path, _ in itertools.islice(_entries(lines, finder), HEAD)]
    return bool(found) and all(found)


def read_list(lines: list[str], finder: Finder) -> Table:
    """Read a list. Unless the source has `images`, its paths start at the folder in its `# images:` line, if any."""
    file = finder.source.location
    if not finder.source.images and (own := _stated(lines, _IMAGES)) and os.path.isdir(file.parent / own):
        finder.folders = [file.parent / own]
    paths, labels, is_sc_ood = parse_list(lines, finder)
    return finder.table(Column.of(paths), {"label": Column.numbered(labels, _classes(lines))}, keeps_id=is_sc_ood)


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
    require(paths, f"{file} lists no images")
    return paths, labels, is_sc_ood


def _entries(lines: list[str], finder: Finder) -> Iterator[tuple[int, str, str]]:
    """Yield the number, the path and the label's text of each line that is not blank or a comment."""
    for number, line in enumerate(map(str.strip, lines), 1):
        match = len(line) <= _MAX_LINE and (_SC_OOD if line.endswith("}") else _LABELLED).fullmatch(line)
        path, label = match.groups() if match else (line, "-1")
        path = path.strip('"')
        if line and not (line[0] == "#" and _is_comment(path, finder)):
            yield number, path, label


def _is_comment(path: str, finder: Finder) -> bool:
    """Return whether a path that starts with # is a remark or an entry put out of use, and no file such as `#1.png`."""
    bare = path.lstrip("#")
    return not finder.holds(path) and (not has_image_suffix(path) or bare[0].isspace() or finder.holds(bare))


def _label(path: str, text: str, is_sc_ood: bool) -> int:
    require(len(path) <= _MAX_LINE, "it is too long for a path")
    require((text[0] == "{") == is_sc_ood, "SC-OOD lines are mixed with others")
    with suppress(ValueError, SyntaxError, KeyError, TypeError):
        label = ast.literal_eval(text)["sc_label"] if is_sc_ood else int(text)
        if isinstance(label, int) and label >= -1:
            return label
    raise InputError(f"expected {'a dict with an integer sc_label' if is_sc_ood else 'a label'} of -1 or more: {text}")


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
    lines = [f"{_IMAGES}{os.path.abspath(store.folder)}"]
    if images.classes:
        lines.append(_CLASSES + json.dumps(images.classes, ensure_ascii=False))
    for row, label in zip(images.rows, images.labels.tolist(), strict=True):
        path = store.relative(row)
        quoted = path if path == path.strip() else f'"{path}"'
        lines.append(f"{quoted} {{'sc_label': {label}}}" if images.keeps_id else f"{quoted} {label}")
    return "\n".join(lines) + "\n"
