"""Large images, read from disk by worker processes."""

import math
import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ltood.data.images import ImageSet
from ltood.errors import InputError
from ltood.runtime import processes

Job = TypeVar("Job")
Result = TypeVar("Result")


def downscaled(images: ImageSet, index: int, side: int) -> Tensor:
    """Return an image as uint8 (H, W, 3), with its shorter side at most `side`."""
    image = images.open(index, side)
    pixels = torch.from_numpy(np.array(image))
    scale = side / min(image.size)
    return resized(pixels, round(image.height * scale), round(image.width * scale)) if scale < 1 else pixels


def cache_room(max_bytes: float) -> float:
    """Return how many bytes a node's caches may take together."""
    return min(max_bytes, shutil.disk_usage(tempfile.gettempdir()).free / 4)


def _file_of_node(max_bytes: float) -> tuple[IO[bytes], float]:
    """Return a nameless file that all of this node's processes hold, and its limit. Every process calls this."""
    with tempfile.NamedTemporaryFile() as own:
        offers = processes.gather_everywhere((socket.gethostname(), own.name, max_bytes))
        path, limit = next(
            (path, limit) for host, path, limit in offers if host == socket.gethostname() and os.access(path, os.W_OK)
        )
        shared = open(path, "r+b")  # noqa: SIM115
        processes.wait_for_all()
    return shared, limit


class DownscaledImages:
    """A set's `downscaled` images, cached raw in a bounded temporary file that a node's processes share.

    The file has no name, so it goes with the job however that ends, and no later run's cost profits
    from it. A hit and a miss give the same pixels, so two processes may write the same image at once.
    """

    def __init__(self, images: ImageSet, side: int, max_bytes: float) -> None:
        self.images = images
        self.side = side
        self.slot = 8 + 3 * side * 2 * side  # a header, and room for an aspect ratio of 2
        self.file, limit = _file_of_node(max_bytes)
        self.capacity = int(limit // self.slot)
        weakref.finalize(self, self.file.close)

    def __getitem__(self, index: int) -> Tensor:
        file = self.file.fileno()
        start = index * self.slot
        if index < self.capacity and any(header := os.pread(file, 8, start)):
            height, width = np.frombuffer(header, np.uint32).tolist()
            data = bytearray(os.pread(file, 3 * height * width, start + 8))
            return torch.frombuffer(data, dtype=torch.uint8).view(height, width, 3)
        pixels = downscaled(self.images, index, self.side)
        if index < self.capacity and 8 + pixels.numel() <= self.slot:
            with suppress(OSError):  # a full disk only costs speed
                if os.pwrite(file, pixels.numpy().data, start + 8) == pixels.numel():
                    # The header goes last: it marks a hit.
                    os.pwrite(file, np.array(pixels.shape[:2], np.uint32).tobytes(), start)
        return pixels

    def crops(
        self, indices: np.ndarray, size: int, min_area: float, views: int, rng: np.random.Generator
    ) -> list[Tensor]:
        """Return views of these images, uint8 (N, 3, size, size), each a random resized crop."""
        each = []
        for index in indices.tolist():
            pixels = self[index]
            boxes = [random_box(len(pixels), pixels.shape[1], min_area, rng) for _ in range(views)]
            each.append([resized(pixels[y : y + h, x : x + w], size, size) for y, x, h, w in boxes])
        return [torch.stack(view).permute(0, 3, 1, 2) for view in zip(*each, strict=True)]


def resized(pixels: Tensor, height: int, width: int) -> Tensor:
    """Resize (H, W, 3) with Pillow's bilinear filter, which torch applies to uint8 several times faster."""
    batch = pixels.contiguous()[None].permute(0, 3, 1, 2)
    batch = torch.nn.functional.interpolate(batch, (height, width), mode="bilinear", antialias=True)
    return batch[0].permute(1, 2, 0).contiguous()


def random_box(full_height: int, full_width: int, min_area: float, rng: np.random.Generator) -> tuple[int, ...]:
    """Return a crop's top, left, height and width, drawn as torchvision's RandomResizedCrop draws them."""
    width, height = _crop_size(full_width, full_height, min_area, rng)
    left, top = rng.integers(full_width - width + 1), rng.integers(full_height - height + 1)
    return int(top), int(left), height, width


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
