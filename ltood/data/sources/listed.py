"""Finding the files that a list or a table names."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ltood.data.images import Files
from ltood.errors import InputError, require
from ltood.runtime.progress import note

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")

_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//")
_IMAGENET_CLASS_FOLDER = re.compile(r"^val/n\d{8}/")
_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".tif", ".tiff")
_PROBES = 20  # paths from which the folder is found


def read_lines(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')") from error
    require("\0" not in text, f"{file} is not UTF-8 text; save it as UTF-8")
    return text.split("\n")


def find(path: str, folder: Path) -> str | None:
    """The path of a listed file from `folder`, or None if it is not there.

    It may have backslashes, spell accents as another system does, or lack its suffix. One of ImageNet-LT's public
    lists also has class folders that ILSVRC's own val/ has not.
    """
    slashed = path.replace("\\", "/")
    if os.path.isfile(os.path.join(folder, slashed)):
        return slashed
    accented = (unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    for other in (path, *accented, _IMAGENET_CLASS_FOLDER.sub("val/", slashed)):
        if other != slashed and os.path.isfile(os.path.join(folder, other)):
            return other
    if slashed.endswith(_USUAL_SUFFIXES):
        return None
    completed = [
        slashed + suffix for suffix in _USUAL_SUFFIXES if os.path.isfile(os.path.join(folder, slashed + suffix))
    ]
    return completed[0] if len(completed) == 1 else None


def is_there(path: str, folders: Sequence[Path]) -> bool:
    return any(find(path, folder) for folder in folders)


def listed_files(origin: str, paths: Sequence[str], folders: Sequence[Path], advice: str = "") -> Files:
    """The files, whose paths start at whichever of `folders` holds them."""
    paths = _without_windows_root(origin, paths, folders)
    folder = folders[0]
    for path in paths[:_PROBES]:
        holding = {os.path.realpath(at / found): at for at in folders if (found := find(path, at))}
        require(
            len(holding) < 2,
            f"{origin}: '{path}' is in both {' and '.join(map(str, holding.values()))}; choose with `images`",
        )
        if holding:
            [folder] = holding.values()
            break
    located = [find(path, folder) for path in paths]
    if absent := [path for path, found in zip(paths, located, strict=True) if found is None]:
        raise InputError(
            f"{origin}: {len(absent)} of {len(paths)} listed files are not in {folder}, such as '{absent[0][:200]}'. "
            f"{advice}If the paths start at another folder, name it with the source's `images`."
        )
    return Files(origin, folder, [found for found in located if found])


def _without_windows_root(origin: str, paths: Sequence[str], folders: Sequence[Path]) -> Sequence[str]:
    """Whole Windows paths from another machine, less the shortest common start that makes them paths here."""
    if not _WINDOWS_ROOT.match(paths[0].replace("\\", "/")) or is_there(paths[0], folders):
        return paths
    slashed = [path.replace("\\", "/") for path in paths]
    common = os.path.commonprefix(slashed)  # noqa: RUF071  (it is cut at a slash below)
    for slash in re.finditer("/+", common):
        if is_there(slashed[0][slash.end() :], folders):
            note(f"{origin}: reading the paths without their start, {common[: slash.end()]}")
            return [path[slash.end() :] for path in slashed]
    return paths
