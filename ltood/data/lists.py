"""Image lists: `path label` (ImageNet-LT, OpenOOD), `path {dict}` (SC-OOD), or a bare path."""

import ast
import os
import re
from dataclasses import replace
from pathlib import Path

from ltood.data.images import Files, ImageSet
from ltood.errors import InputError, require

_LABELLED = re.compile(r"(.*\S)\s+(-?\d{1,9})")
_SC_OOD = re.compile(r"(.*?\S)\s+(\{[^{}]*\})")
_MAX_LINE = 4096


def parse_list(file: Path) -> tuple[list[str], list[int], bool]:
    """Paths, labels, and whether it is an SC-OOD list (whose `sc_label` is then the label)."""
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save the list as UTF-8") from error
    paths, labels, kinds = [], [], set()
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        require(len(line) <= _MAX_LINE and "\0" not in line, f"{file}, line {number}: not a path in UTF-8")
        if line.endswith("}") and (match := _SC_OOD.fullmatch(line)):
            path, label = match[1], _sc_label(match[2], f"{file}, line {number}")
        elif match := _LABELLED.fullmatch(line):
            path, label = match[1], int(match[2])
        else:
            path, label = line, -1
        require(label >= -1, f"{file}, line {number}: the label {label} is below -1")
        kinds.add(match is not None and match.re is _SC_OOD)
        require(len(kinds) == 1, f"{file}, line {number}: SC-OOD lines are mixed with others")
        paths.append(path.strip('"').replace("\\", "/"))
        labels.append(label)
    require(paths, f"{file} lists no images")
    return paths, labels, kinds.pop()


def _sc_label(text: str, where: str) -> int:
    try:
        label = ast.literal_eval(text)["sc_label"]
    except (ValueError, SyntaxError, KeyError, TypeError):
        label = None
    require(isinstance(label, int), f"{where}: expected a dict with an integer 'sc_label', got {text}")
    return label


def read_list(file: Path, folders: list[Path]) -> ImageSet:
    """The paths start at whichever of `folders` holds the images."""
    paths, labels, is_sc_ood = parse_list(file)
    holding = {os.path.realpath(f / paths[0]): f for f in folders if os.path.exists(f / paths[0])}
    require(
        len(holding) < 2,
        f"{file}: '{paths[0]}' is in both {' and '.join(map(str, holding.values()))}; choose with `images`",
    )
    folder = next(iter(holding.values()), folders[0])
    return replace(listed_images(str(file), folder, paths, labels), keeps_id=is_sc_ood)


def listed_images(origin: str, folder: Path, paths: list[str], labels: list[int]) -> ImageSet:
    if absent := [path for path in paths if not os.path.isfile(os.path.join(folder, path))]:
        raise InputError(
            f"{origin}: {len(absent)} of {len(paths)} listed files are not in {folder}, such as "
            f"'{absent[0]}'. A line is a path, then a space and a whole-number label if it has one."
        )
    return ImageSet.whole(Files(origin, folder, paths), labels)


def format_list(images: ImageSet) -> str | None:
    """The list that `read_list` reads as this set; None unless its images are files."""
    if not isinstance(store := images.store, Files):
        return None
    pairs = zip(images.rows, images.labels, strict=True)
    form = "{} {{'sc_label': {}}}\n" if images.keeps_id else "{} {}\n"
    lines = (form.format(store.relative(row), label) for row, label in pairs)
    return f"# images: {os.path.abspath(store.folder)}\n" + "".join(lines)
