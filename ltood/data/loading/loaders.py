"""Batches of uint8 images: shuffled ones for training, and ordered, unaugmented ones for evaluation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltood.data.duplicates.identity import pixel_digest
from ltood.data.images import ImageSet
from ltood.data.loading import resident
from ltood.data.loading.on_device import DeviceImages, canvas_side
from ltood.data.loading.streaming import DownscaledImages, cache_room, in_workers
from ltood.data.preprocessing import Preprocessing
from ltood.runtime import processes
from ltood.runtime.devices import free_memory
from ltood.runtime.progress import note


class Batch(NamedTuple):
    """One device's share of a step. Views and `aux` are uint8 (N, 3, S, S), to be augmented."""

    views: list[Tensor]
    labels: Tensor
    aux: Tensor | None
    cropped: bool  # the loader has already made the random crops


class Needs(NamedTuple):
    """What a step wants.

    Attributes:
        views: How many views of each image.
        aux: How many auxiliary images for each.
        by_class: Whether every class is drawn equally often, and not every image.
    """

    views: int = 1
    aux: int = 0
    by_class: bool = False


@dataclass
class TrainLoader:
    """Every batch is a function of (seed, epoch, batch number, rank), so a run can resume anywhere.

    `position` gives the epoch and the first batch still to do. The global batch is the same for any
    number of devices; an incomplete last one is dropped.
    """

    train: ImageSet
    aux: ImageSet | None
    preprocessing: Preprocessing
    batch_size: int
    position: Callable[[], tuple[int, int]]
    needs: Callable[[int, int], Needs] = lambda epoch, batch: Needs()
    seed: int = 0
    rank: int = 0
    world: int = 1
    device: torch.device | str = "cpu"
    workers: int = 0
    cache_bytes: float = 0
    min_area: float = 0.2
    on_device: bool = False

    def __post_init__(self) -> None:
        self.sets = [self.train] if self.aux is None else [self.train, self.aux]
        self.streams = not all(resident.is_small(images, self.preprocessing) for images in self.sets)
        self.stores: list[Any] = []  # tensors, DeviceImages or DownscaledImages

    def __len__(self) -> int:
        return len(self.train) // self.batch_size

    # These tell Lightning that the loader resumes in mid-epoch; its place comes from `position`.
    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state: dict[str, object]) -> None:
        pass

    def __iter__(self) -> Iterator[Batch]:
        # A generator: Lightning makes the iterator before it has restored the epoch.
        epoch, first = self.position()
        needs = [self.needs(epoch, batch) for batch in range(len(self))]
        orders = [self._order(len(self.train), self.batch_size, [self.seed, epoch, 0])]
        if any(by_class := [need.by_class for need in needs]):
            orders[0][by_class] = self._order_by_class([self.seed, epoch, 3])[by_class]
        if self.aux is not None:
            size = self.batch_size * max(1, *(need.aux for need in needs))
            orders.append(self._order(len(self.aux), size, [self.seed, epoch, 1]))
        yield from (self._streamed if self.streams else self._resident)(epoch, first, needs, orders)

    def _order(self, count: int, size: int, seed: list[int]) -> np.ndarray:
        """Return this rank's indices, (batches, size / world). A small auxiliary set goes round again."""
        order = np.resize(np.random.default_rng(seed).permutation(count), len(self) * size)
        return order.reshape(len(self), self.world, -1)[:, self.rank]

    def _order_by_class(self, seed: list[int]) -> np.ndarray:
        """Return this rank's indices, in rounds in which each class gives one of its images, drawn at random."""
        rng, total = np.random.default_rng(seed), len(self) * self.batch_size
        sizes = np.unique(self.train.labels, return_counts=True)[1]
        rounds = np.tile(np.arange(len(sizes)), (math.ceil(total / len(sizes)), 1))
        classes = rng.permuted(rounds, axis=1).ravel()[:total]
        places = (sizes.cumsum() - sizes)[classes] + rng.integers(sizes[classes])
        return self.train.labels.argsort(kind="stable")[places].reshape(len(self), self.world, -1)[:, self.rank]

    def _resident(self, epoch: int, first: int, needs: list[Needs], orders: list[np.ndarray]) -> Iterator[Batch]:
        if not self.stores:
            self.stores = [resident.pixels(s, self.preprocessing).to(self.device) for s in self.sets]
        labels = torch.as_tensor(self.train.labels[orders[0]], device=self.device)
        indices = [torch.as_tensor(order, device=self.device) for order in orders]
        for i in range(first, len(self)):
            images = self.stores[0].index_select(0, indices[0][i]).permute(0, 3, 1, 2)
            aux = None
            if needs[i].aux:
                chosen = indices[1][i, : needs[i].aux * len(images)]
                aux = self.stores[1].index_select(0, chosen).permute(0, 3, 1, 2)
            yield Batch([images] * needs[i].views, labels[i], aux, cropped=False)

    def _large_stores(self) -> list[DeviceImages] | list[DownscaledImages]:
        """Return where the large images are kept. Every process takes the same way."""
        side, count = self.preprocessing.side, sum(map(len, self.sets))
        if self.on_device:
            needed = 3 * canvas_side(side) ** 2 * count
            if all(processes.gather_everywhere(needed <= free_memory(torch.device(self.device)) / 2)):
                return [DeviceImages(images, side, self.device, self.workers) for images in self.sets]
            note(
                f"The images take {needed / 1e9:.1f} GB, over half of a device's free memory, so they stream from disk."
            )
        room = cache_room(self.cache_bytes)
        return [DownscaledImages(images, side, room * len(images) / count) for images in self.sets]

    def _streamed(self, epoch: int, first: int, needs: list[Needs], orders: list[np.ndarray]) -> Iterator[Batch]:
        self.stores = self.stores or self._large_stores()
        size = self.preprocessing.size

        def build(i: int) -> Batch:
            rng = np.random.default_rng([self.seed, epoch, 2, i, self.rank])
            chosen = orders[0][i]
            views = self.stores[0].crops(chosen, size, self.min_area, needs[i].views, rng)
            aux = None
            if needs[i].aux:
                [aux] = self.stores[1].crops(orders[1][i, : needs[i].aux * len(chosen)], size, self.min_area, 1, rng)
            return Batch(views, torch.as_tensor(self.train.labels[chosen]), aux, cropped=True)

        if isinstance(self.stores[0], DeviceImages):
            yield from map(build, range(first, len(self)))
        else:
            yield from in_workers(build, range(first, len(self)), self.workers, _is_cuda(self.device))


def _is_cuda(device: torch.device | str) -> bool:
    return torch.device(device).type == "cuda"


def eval_batch_size(preprocessing: Preprocessing, device: torch.device) -> int:
    """Return the images a batch. On a CPU they are few enough for the activations to stay in its cache."""
    pixels = 1 << 22 if device.type == "cuda" else 1 << 16
    return min(max(pixels // preprocessing.size**2, 8), 1024)


class EvalBatch(NamedTuple):
    """Unaugmented images. A process that has run out of them gets an empty batch."""

    images: Tensor  # uint8 (N, 3, S, S), on the device
    labels: Tensor
    digests: Tensor  # each image's identity, a by-product of decoding it


@dataclass
class EvalLoader:
    """One process's share of a set, in order, with no image twice.

    A share is whole batches, so that an image is in the same batch for any number of processes.
    """

    images: ImageSet
    preprocessing: Preprocessing
    device: torch.device
    workers: int = 0
    rank: int = 0
    world: int = 1

    def __post_init__(self) -> None:
        self.batch_size = eval_batch_size(self.preprocessing, self.device)

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.batch_size / self.world)

    @property
    def share(self) -> range:
        """The indices of this process's images."""
        length = len(self) * self.batch_size
        return range(len(self.images))[self.rank * length : (self.rank + 1) * length]

    def __iter__(self) -> Iterator[EvalBatch]:
        spans = [self.share[i * self.batch_size : (i + 1) * self.batch_size] for i in range(len(self))]
        is_cuda = _is_cuda(self.device)
        workers = self.workers if self.images.crops is None else 0
        for crops, labels, digests in in_workers(self._read, spans, workers, is_cuda):
            images = crops.to(self.device, non_blocking=is_cuda).permute(0, 3, 1, 2)
            yield EvalBatch(images, labels, digests)

    def _read(self, span: range) -> tuple[Tensor, Tensor, Tensor]:
        part = self.images.take(slice(span.start, span.stop))
        if part.crops is not None:
            return torch.tensor(part.crops), torch.tensor(part.labels), torch.tensor(part.digests)
        size = self.preprocessing.size
        crops = np.empty((len(part), size, size, 3), dtype=np.uint8)
        digests = np.empty(len(part), dtype=np.int64)
        for index in range(len(part)):
            image = part.open(index)
            crops[index] = self.preprocessing.crop(image)
            digests[index] = pixel_digest(image)
            del image  # or the next one would be decoded beside it
        return torch.from_numpy(crops), torch.tensor(part.labels), torch.from_numpy(digests)
