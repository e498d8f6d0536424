"""Folders of images. Class sub-folders give the labels."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from ltood.data.decoding.formats import has_image_suffix, holds_image
from ltood.data.images import Files, ImageSet
from ltood.data.sources.columns import images_of
from ltood.data.sources.settings import Source
from ltood.data.sources.table import Column, Table
from ltood.errors import InputError, require

OnError = Callable[[tuple[str, str]], None]


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Return what a folder holds, sorted by name, without what is hidden."""
    with os.scandir(folder) as scan:
        shown = [entry for entry in scan if entry.name[0] != "." and entry.name != "__MACOSX"]
    return sorted(shown, key=lambda entry: entry.name)


def sub_folders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if os.path.isdir(entry)]


def _refuse(failure: tuple[str, str]) -> None:
    raise InputError(": ".join(failure))


def walk(folder: Path, on_error: OnError | None = None) -> Iterator[Path]:
    """Yield the files under `folder` that may be images, by their suffix or content, sorted and through links.

    A folder that cannot be listed or a link that leads nowhere raises, or goes to `on_error` as (path, cause).
    """
    return map(Path, _walk(folder, on_error or _refuse, ()))


def _walk(folder: Path, on_error: OnError, above: tuple[str, ...]) -> Iterator[str]:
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
            yield from _walk(Path(entry), on_error, (*above, real))
        elif entry.is_file() and (has_image_suffix(entry.name) or holds_image(Path(entry))):
            yield entry.path


def read_folder(folder: Path, labelled: bool) -> ImageSet:
    return images_of(folder_table(folder, labelled), Source(str(folder), labelled=labelled))


def folder_table(folder: Path, labelled: bool) -> Table:
    start = len(os.path.join(folder, ""))
    paths = [path[start:] if folder.parts else path.removeprefix("./") for path in _walk(folder, _refuse, ())]
    require(paths, f"{folder} holds no images")
    if labelled and (loose := next((path for path in paths if os.sep not in path), None)):
        raise InputError(f"{folder / loose} has no class: put each image in its class's sub-folder")
    label_of = {name: label for label, name in enumerate(sub_folders(folder))}
    classes = [unicodedata.normalize("NFC", name) for name in label_of]  # macOS writes an accent as two code points
    labels = Column.numbered((label_of.get(path.partition(os.sep)[0]) for path in paths), classes)
    return Table.of(ImageSet.unlabelled(Files(str(folder), folder, paths), len(paths)), label=labels)
