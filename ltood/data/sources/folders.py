"""Folders of images. Class sub-folders give the labels, or else a small file beside each image does."""

import itertools
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ltood.data.decoding.formats import has_image_suffix, holds_image
from ltood.data.images import Files, ImageSet
from ltood.data.sources.columns import images_of
from ltood.data.sources.settings import NoLabels, Source, question
from ltood.data.sources.table import Column, Table, columns_of, role_in, role_of
from ltood.errors import InputError, require

OnError = Callable[[tuple[str, str]], None]

# In a path: hidden files, and the thumbnails, bins and snapshots of macOS, Windows, Linux, Synology and QNAP.
LEFT_BEHIND = re.compile(
    r"(^|/)(\.[^/.]|\.\.[^/]|(__MACOSX|@eaDir|#recycle|#snapshot|@Recycle|@Recently-Snapshot|\$RECYCLE\.BIN|\$Recycle\.Bin"
    r"|System Volume Information|lost\+found)(/|$))"
)
SIDECARS = (".cls", ".json")  # WebDataset's
BY_FOLDER = "the folders"
_IN_IMAGES = re.compile(r"(^|/)images/[^/]*$")
_UNLABELLED = "_unlabeled"  # FiftyOne's folder for images of no class


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Return what a folder holds, sorted by name, without what drives and programs leave behind."""
    with os.scandir(folder) as scan:
        return sorted((entry for entry in scan if not LEFT_BEHIND.match(entry.name)), key=lambda entry: entry.name)


def sub_folders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def _refuse(failure: tuple[str, str]) -> None:
    raise InputError(": ".join(failure))


def walk(folder: Path, on_error: OnError | None = None) -> Iterator[Path]:
    """Yield the files under `folder` that may be images, by their suffix or content, sorted and through links.

    A folder that cannot be listed or a link that leads nowhere raises, or goes to `on_error` as (path, cause).
    """
    return map(Path, _walk(folder, on_error or _refuse, True, ()))


def paths_under(folder: Path, on_error: OnError = _refuse, by_content: bool = True) -> list[str]:
    """Return the files that `walk` yields, as paths from `folder`. Without `by_content`, only suffixes count."""
    start = len(os.path.join(folder, ""))
    found = _walk(folder, on_error, by_content, ())
    return [path[start:] if folder.parts else path.removeprefix("./") for path in found]


def _walk(folder: Path, on_error: OnError, by_content: bool, above: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        found = entries(folder)
    except OSError as error:
        on_error((str(folder), str(error.strerror)))
        return
    for entry in found:
        if entry.is_symlink() and not os.path.exists(entry):
            on_error((entry.path, f"a link to {os.readlink(entry)}, which is not there"))
        elif entry.is_dir():
            yield from _walk(Path(entry), on_error, by_content, (*above, real))
        elif entry.is_file() and (
            has_image_suffix(entry.name)
            or (by_content and not entry.name.endswith(SIDECARS) and holds_image(Path(entry)))
        ):
            yield entry.path


def read_folder(folder: Path, labelled: bool) -> ImageSet:
    source = Source(str(folder), labelled=labelled)
    return images_of(folder_table(source), source)


def folder_table(source: Source) -> Table:
    folder = source.location
    broken: list[tuple[str, str]] = []
    paths = paths_under(folder, broken.append)
    if broken and not source.skips("unreadable"):
        raise InputError(question(f"{': '.join(broken[0])}. To leave it out:", source.skipping("unreadable")))
    require(paths, f"{folder} holds no images")

    def sidecar(row: int, suffix: str) -> bytes | None:
        try:
            with open(os.path.join(folder, paths[row].rpartition(".")[0] + suffix), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    images = ImageSet.unlabelled(Files(str(folder), folder, paths), len(paths))
    if broken:
        images = images.noting(f"left out {len(broken):,} broken links or closed folders, such as {broken[0][0]}")
    return tree_table(images, paths, sidecar, source)


def tree_table(
    images: ImageSet, paths: list[str], sidecar: Callable[[int, str], bytes | None], source: Source
) -> Table:
    """Return the table of the images at `paths` in a folder or archive. `sidecar(row, suffix)` reads beside one."""
    if not source.labelled:
        return replace(Table.of(images), paths=Column(paths, np.arange(len(paths))))
    tops = Column.of(path[: max(path.find("/"), 0)] for path in paths)
    if not source.class_folders and sidecar(0, ".cls") is not None:
        texts = ((sidecar(row, ".cls") or b"").decode("utf-8-sig", "replace").strip() for row in range(len(paths)))
        labels = Column.typed([int(text) if text.isdecimal() else text or None for text in texts])
        return Table.of(images, {"label": replace(labels, place="the .cls files")})
    if tops.values == [""] and sidecar(0, ".json") is not None:
        return Table.of(images, columns_of([_record(sidecar(row, ".json")) for row in range(len(paths))]))
    if _UNLABELLED in tops.values:
        kept = tops.codes != tops.values.index(_UNLABELLED)
        images = images.take(kept).noting(f"left out {len(kept) - kept.sum():,} images in {_UNLABELLED}/")
        tops, paths = Column.of(tops.cells(kept)), list(itertools.compress(paths, kept))
    inner = {path.rpartition("/")[0] for path in paths}
    if len(inner) > len(tops.values) and not source.label_column:
        example = max(inner, key=lambda folder: (folder.count("/"), folder))
        images = images.noting(f"folders inside a class, such as {example}, are no classes or groups")
    label_of = {name: label for label, name in enumerate(sorted(filter(None, tops.values)))}
    classes = [unicodedata.normalize("NFC", name) for name in label_of]  # macOS writes an accent as two code points
    numbers = [label_of.get(name, -1) for name in tops.values]
    labels = replace(tops, numbers=numbers, classes=classes, place=BY_FOLDER)
    return replace(Table.of(images, {"label": labels}), paths=Column(paths, np.arange(len(paths))))


def _record(content: bytes | None) -> dict:
    try:
        return dict(json.loads(content or "{}"))
    except (ValueError, TypeError, RecursionError):  # the image then has no label
        return {}


def class_folders(table: Table) -> list[str] | None:
    """Return the folders that label a table's images, with an empty name for images in none, if folders do that."""
    labels = table.columns.get("label")
    return labels.values if labels and labels.place == BY_FOLDER else None


def require_classes(table: Table, source: Source) -> None:
    """Refuse sub-folders that are missing, or that may be splits or a wrapping and no classes."""
    names = class_folders(table)
    if names == [""]:
        raise NoLabels(f"{source.location}: its images have no class: put each image in its class's sub-folder")
    if names is None or source.class_folders or source.label_column or source.split_column:
        return
    nested = [
        name for name in names if name and (source.location / name).is_dir() and _wraps(source.location / name, names)
    ]
    roles = list(filter(None, map(role_in, names)))
    are_splits = 2 * len(roles) >= len(names) and (len(set(roles)) > 1 or len(names) == len(nested))
    if are_splits or (nested and source.role == "train"):
        options = options_for(source, [source.inside(name) for name in nested]) + as_classes(source, names)
        advice = "Say what to read:" if options else "Give a table of labels, or a folder of class folders."
        found = f"{source.location}: its folders ({', '.join(names[:10])}) may be no classes. {advice}"
        raise InputError(question(found, *options))
    paths = table.paths.values if table.paths else []
    others = [path for path in paths if not _IN_IMAGES.search(path)]
    if 0 < len(others) < len(paths):
        found = f"{source.location} has pictures beside those in `images`, which may be masks, such as {others[0]}."
        options = [source.option(split_column="folder", split="images"), source.option(class_folders=True)]
        raise InputError(question(f"{found} Leave them out, or take all:", *options))


def as_classes(source: Source, names: list[str] | None) -> list[str]:
    """Return the option that takes the folders, or those inside `train`, for the classes, if they could be."""
    if not names or len(names) < 2 or "" in names:
        return []
    inner = [
        sub_folders(path) for name in names if role_of(name) == "train" and (path := source.location / name).is_dir()
    ]
    return [source.option(class_folders=True)] if any(inner) or not all(map(role_in, names)) else []


def options_for(source: Source, parts: list[Source]) -> list[str]:
    """Return an option for each part of a folder, but one for all that are named after `train` and other splits."""

    def option(part: Source, key: str) -> str:
        return source.option(path=part.path, images=part.images, label_column=part.label_column, key=key)

    by_role: dict[str | None, Source] = {}
    for part in parts:
        by_role.setdefault(role_in(part.location.name), part)
    roles = [role for role in ("train", "val", "test") if role in by_role and source.role == "train"]
    together = {f"data.{role}": by_role[role] for role in roles} if "train" in roles else {}
    options = [option(part, source.key) for part in parts if part not in together.values()]
    return [" ".join(option(part, key) for key, part in together.items())] * bool(together) + options


def _wraps(folder: Path, siblings: list[str]) -> bool:
    """Return whether a folder may hold the classes: it has sub-folders, and is alone or named like a split."""
    is_like_split = role_of(folder.name) or (role_in(folder.name) and len(siblings) <= 4)
    return bool(len(siblings) == 1 or is_like_split) and bool(sub_folders(folder))
