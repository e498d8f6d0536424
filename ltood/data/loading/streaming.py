"""Large images, read from disk by worker processes."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ltood.data.images import ImageSet
from ltood.errors import InputError

Job = TypeVar("Job")
Result = TypeVar("Result")


class DownscaledImages:
    """A set's images as uint8 (H, W, 3) with the shorter side at most `side`, cached raw in a bounded temporary file.

    The file has no name, so it goes with the job however that ends, and no later run's cost profits
    from it. A hit and a miss give the same pixels.
    """

    def __init__(self, images: ImageSet, side: int, max_bytes: float) -> None:
        self.images = images
        self.side = side
        self.slot = 8 + 3 * side * 2 * side  # a header, and room for an aspect ratio of 2
        room = min(max_bytes, shutil.disk_usage(tempfile.gettempdir()).free / 4)
        self.capacity = int(room // self.slot)
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def __getitem__(self, index: int) -> Tensor:
        file = self.file.fileno()
        start = index * self.slot
        if index < self.capacity and any(header := os.pread(file, 8, start)):
            height, width = np.frombuffer(header, np.uint32).tolist()
            data = bytearray(os.pread(file, 3 * height * width, start + 8))
            return torch.frombuffer(data, dtype=torch.uint8).view(height, width, 3)
        image = self.images.open(index, self.side)
        pixels = torch.from_numpy(np.array(image))
        if (scale := self.side / min(image.size)) < 1:
            pixels = _resized(pixels, round(image.height * scale), round(image.width * scale))
        if index < self.capacity and 8 + pixels.numel() <= self.slot:
            with suppress(OSError):  # a full disk only costs speed
                if os.pwrite(file, pixels.numpy().data, start + 8) == pixels.numel():
                    # The header goes last: it marks a hit.
                    os.pwrite(file, np.array(pixels.shape[:2], np.uint32).tobytes(), start)
        return pixels


def _resized(pixels: Tensor, height: int, width: int) -> Tensor:
    """Resize with Pillow's bilinear filter, which torch applies to uint8 several times faster."""
    batch = pixels.contiguous()[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(batch, (height, width), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).contiguous()


def random_resized_crops(
    pixels: Tensor, size: int, min_area: float, count: int, rng: np.random.Generator
) -> list[Tensor]:
    """Return views (size, size, 3) of an image (H, W, 3), drawn as torchvision's RandomResizedCrop draws them."""
    full_height, full_width = pixels.shape[:2]
    views = []
    for _ in range(count):
        width, height = _crop_size(full_width, full_height, min_area, rng)
        left, top = rng.integers(full_width - width + 1), rng.integers(full_height - height + 1)
        views.append(_resized(pixels[top : top + height, left : left + width], size, size))
    return views


def _crop_size(width: int, height: int, min_area: float, rng: np.random.Generator) -> tuple[int, int]:
    for _ in range(10):
        area = width * height * rng.uniform(min_area, 1)
        aspect = (4 / 3) ** rng.uniform(-1, 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return w, h
    return min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))


@dataclass
class _Jobs(Dataset[object], Generic[Job]):
    work: Callable[[Job], object]
    jobs: Sequence[Job]

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, index: int) -> object:
        try:
            return self.work(self.jobs[index])
        except InputError as error:  # raised here, torch would put a traceback in its message
            return error


def in_workers(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int, pin: bool) -> Iterator[Result]:
    """Yield `work(job)` for each job, in order. The workers are forked, so they share the open caches."""
    workers = min(workers, len(jobs) - 1) if jobs else 0
    loader = DataLoader(
        _Jobs(work, jobs),
        batch_size=None,
        num_workers=workers,
        pin_memory=pin,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),  # or starting it would draw from the training's random stream
    )
    for result in loader:
        if isinstance(result, InputError):
            raise result
        yield result
