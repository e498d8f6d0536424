"""Writing that leaves either the old file or the whole new one, whenever the process dies and whoever else writes."""

import csv
import fcntl
import glob
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ltood.errors import InputError, require

_TOKEN_BYTES = 6  # the random part of a partial file's name


@contextmanager
def atomic(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Open a partial file beside `path`, and move it there once it is safely on disk. `options` go to `open`.

    Each writer has a partial file of its own, and the last to finish wins. A file that is replaced keeps its
    permissions. What a killed writer left behind is removed by the next writer of the same path.
    """
    prefix = f".{path.name[:50]}."  # cut, since a name may have only 255 bytes
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent, prefix)
        while True:
            partial = path.with_name(f"{prefix}{os.urandom(_TOKEN_BYTES).hex()}.partial")
            try:
                with open(partial, mode, **options) as file:
                    with suppress(OSError):  # some cluster file systems have no locks
                        fcntl.flock(file, fcntl.LOCK_EX)
                    if not partial.exists():  # before it was locked, another writer took it for abandoned
                        continue
                    with suppress(OSError):
                        shutil.copymode(path, partial)
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                    os.replace(partial, path)
                    return
            finally:
                with suppress(OSError):
                    partial.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}") from error


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove the partial files that nobody holds a lock on. A lock ends with its process, however that ends."""
    for name in glob.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 2 * _TOKEN_BYTES}.partial", root_dir=folder):
        with suppress(OSError), open(folder / name, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(folder / name)


def write(path: Path, content: bytes | str) -> None:
    """Write a whole file through `atomic`. Text is written as UTF-8."""
    with atomic(path) as file:
        file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


def for_csv(text: str) -> str:
    """Put a quote before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


@contextmanager
def csv_writer(path: Path, columns: Sequence[str]) -> Iterator[Callable[..., None]]:
    """Write a table through `atomic`, with a function that takes one row's cells. Their text stays text."""
    with atomic(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        yield lambda *cells: writer.writerow([for_csv(cell) if isinstance(cell, str) else cell for cell in cells])


def require_replaceable(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse an output path that holds anything but an empty file or an earlier output of the same kind.

    So no slip of the hand can cost a label table, an image, a plug-in or a file of a run.
    """
    try:
        is_free = not path.exists() or (path.is_file() and (path.stat().st_size == 0 or is_of_kind(path)))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}") from error
    require(is_free, f"{path} exists and is not {kind}, so it stays. Choose another name, or delete it first.")


def cache_folder() -> Path:
    """Return the folder that keeps downloads and cached features."""
    return Path(os.environ.get("LTOOD_CACHE") or Path.home() / ".cache" / "ltood")
