"""The answers of a `predict` that has not finished, so that the next one need not run the network for them again."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ltood.data.duplicates.identity import as_number
from ltood.data.images import digest

_ROW = np.dtype([("pixels", "<i8"), ("label", "<i8"), ("score", "<f8"), ("confidence", "<f8")])


class Answer(NamedTuple):
    """What the network and the detector say of one image, whatever the threshold."""

    label: int
    score: float
    confidence: float


class Journal:
    """A hidden file beside the output. An answer is used again only for the same model, detector and pixels.

    So the images may have been added to, moved or edited meanwhile. A fault in the file costs only time.
    """

    def __init__(self, output: Path, model: str) -> None:
        key = digest(f"{output.name} {model}".encode(errors="replace")).hex()
        self.file = output.with_name(f".{output.name[:50]}.{key}.unfinished")
        self.earlier: dict[int, Answer] = {}
        with suppress(OSError), open(self.file, "r+b") as file:
            rows = np.fromfile(file, _ROW)
            file.truncate(rows.nbytes)  # a kill may have left half a row
            self.earlier = {pixels: Answer(*rest) for pixels, *rest in rows.tolist()}

    def find(self, pixels: np.ndarray) -> Answer | None:
        return self.earlier.get(_key(pixels)) if self.earlier else None

    def add(self, answers: Iterable[tuple[np.ndarray, Answer]]) -> None:
        with suppress(OSError), open(self.file, "ab") as file:
            file.write(np.array([(_key(pixels), *answer) for pixels, answer in answers], _ROW).tobytes())

    def remove(self) -> None:
        self.file.unlink(missing_ok=True)


def _key(pixels: np.ndarray) -> int:
    return as_number(digest(pixels.tobytes()))
