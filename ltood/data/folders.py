"""Folders of images. Class sub-folders give the labels."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from ltood.data.formats import has_image_suffix, holds_image
from ltood.data.images import Files, ImageSet
from ltood.errors import InputError, require


def _entries(folder: Path) -> list[tuple[str, bool]]:
    with os.scandir(folder) as scan:
        return sorted((e.name, e.is_dir()) for e in scan if e.name[0] != "." and e.name != "__MACOSX")


def walk(
    folder: Path, on_error: Callable[[tuple[str, str]], None] | None = None, above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """The images under `folder` in sorted order, through links, without hidden files.

    A folder that cannot be listed raises, or goes to `on_error` with the cause.
    """
    if (real := folder.resolve()) in above:
        return
    try:
        entries = _entries(folder)
    except OSError as error:
        if on_error is None:
            raise InputError(f"{folder}: {error.strerror}") from error
        on_error((str(folder), str(error.strerror)))
        return
    for name, is_folder in entries:
        if is_folder:
            yield from walk(folder / name, on_error, (*above, real))
        elif has_image_suffix(name) or ((folder / name).is_file() and holds_image(folder / name)):
            yield folder / name


def read_folder(folder: Path, labelled: bool) -> ImageSet:
    paths = [path.relative_to(folder) for path in walk(folder)]
    require(paths, f"{folder} holds no images")
    store = Files(str(folder), folder, [str(path) for path in paths])
    if not labelled:
        return ImageSet.whole(store, [-1] * len(paths))
    if loose := next((path for path in paths if len(path.parts) == 1), None):
        raise InputError(f"{folder / loose} has no class: put each image in its class's sub-folder")
    names = [name for name, is_folder in _entries(folder) if is_folder]
    label = {name: i for i, name in enumerate(names)}
    # macOS writes accents as two code points, and most other systems as one.
    classes = [unicodedata.normalize("NFC", name) for name in names]
    return ImageSet.whole(store, [label[path.parts[0]] for path in paths], classes)
