"""Writing that leaves either the old file or the whole new one, whenever the process dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ltood.errors import InputError


@contextmanager
def atomic(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Open a file beside `path`, and move it there once it is safely on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write(path: Path, content: bytes | str) -> None:
    with atomic(path) as file:
        file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


def cache_folder() -> Path:
    """Where downloads are kept."""
    return Path(os.environ.get("LTOOD_CACHE") or Path.home() / ".cache" / "ltood")
