"""A bound on the memory that decoding takes, however many threads do it."""

import os
import threading
from collections.abc import Iterator

from PIL import Image

BUDGET = 100_000_000  # pixels that a process's threads hold at once; Pillow keeps four bytes for each
PATIENCE_SECONDS = 30
_SMALL = 2_000_000  # pixels; such images are not counted
_STRIP = 1 << 20  # pixels
_USUAL_BLOCK = Image.core.get_block_size()
_LARGE_BLOCK = 64 << 20  # bytes; glibc gives such blocks back at once, and keeps smaller ones for the thread


class Share:
    """An image's part of the budget, which lasts as long as this object.

    Making one waits until other threads' images leave room. A thread never waits for its own. Images that nobody
    gives up within `PATIENCE_SECONDS` are being kept on purpose, and no longer count.
    """

    changed: threading.Condition
    held: dict[int, tuple[int, int]]  # the thread and the pixels of each share

    def __init__(self, pixels: int) -> None:
        self.counts = pixels > _SMALL
        if self.counts:
            own = threading.get_ident()
            with self.changed:
                while sum(size for thread, size in self.held.copy().values() if thread != own) + pixels > BUDGET:
                    if not self.changed.wait(PATIENCE_SECONDS):
                        self.held.clear()
                self.held[id(self)] = (own, pixels)
                Image.core.set_block_size(max(_LARGE_BLOCK, _USUAL_BLOCK))

    def __del__(self) -> None:
        if self.counts:
            with self.changed:
                self.held.pop(id(self), None)
                if not self.held:
                    Image.core.set_block_size(_USUAL_BLOCK)
                self.changed.notify_all()

    @classmethod
    def reset(cls) -> None:
        cls.changed = threading.Condition()
        cls.held = {}


Share.reset()
os.register_at_fork(after_in_child=Share.reset)  # a worker has none of its parent's threads


def strips(width: int, height: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield boxes of whole rows that cover an image, so that converting it needs no further copy of it all.

    >>> list(strips(1 << 19, 3))
    [(0, 0, 524288, 2), (0, 2, 524288, 3)]
    """
    step = max(_STRIP // max(width, 1), 1)
    return ((0, top, width, min(top + step, height)) for top in range(0, height, step))
