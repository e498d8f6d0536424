"""Batches of uint8 images: shuffled ones for training, and ordered, unaugmented ones for evaluation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltood.data import resident
from ltood.data.images import ImageSet
from ltood.data.streaming import DownscaledImages, in_workers, random_resized_crops
from ltood.preprocessing import Preprocessing


class Batch(NamedTuple):
    """One device's share of a step. Views and `aux` are uint8 (N, 3, S, S), to be augmented."""

    views: list[Tensor]
    labels: Tensor
    aux: Tensor | None
    cropped: bool  # the loader has already made the random crops


class Needs(NamedTuple):
    """What a step wants: how many views of each image, and how many auxiliary images for each."""

    views: int = 1
    aux: int = 0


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

    def __post_init__(self) -> None:
        self.sets = [self.train] if self.aux is None else [self.train, self.aux]
        self.streams = not all(resident.is_small(images, self.preprocessing) for images in self.sets)
        self.stores: list[Any] = []

    def __len__(self) -> int:
        return len(self.train) // self.batch_size

    # These tell Lightning that the loader resumes in mid-epoch; its place comes from `position`.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def __iter__(self) -> Iterator[Batch]:
        # A generator: Lightning makes the iterator before it has restored the epoch.
        epoch, first = self.position()
        needs = [self.needs(epoch, batch) for batch in range(len(self))]
        orders = [self._order(len(self.train), self.batch_size, [self.seed, epoch, 0])]
        if self.aux is not None:
            size = self.batch_size * max(1, *(need.aux for need in needs))
            orders.append(self._order(len(self.aux), size, [self.seed, epoch, 1]))
        yield from (self._streamed if self.streams else self._resident)(epoch, first, needs, orders)

    def _order(self, count: int, size: int, seed: list[int]) -> np.ndarray:
        """This rank's indices, (batches, size / world). A small auxiliary set goes round again."""
        order = np.resize(np.random.default_rng(seed).permutation(count), len(self) * size)
        return order.reshape(len(self), self.world, -1)[:, self.rank]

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

    def _streamed(self, epoch: int, first: int, needs: list[Needs], orders: list[np.ndarray]) -> Iterator[Batch]:
        if not self.stores:
            per_image = self.cache_bytes / sum(map(len, self.sets))
            side = self.preprocessing.side
            self.stores = [DownscaledImages(s, side, per_image * len(s)) for s in self.sets]

        def crops(store: DownscaledImages, indices: np.ndarray, views: int, rng: Any) -> list[Tensor]:
            size = self.preprocessing.size
            each = [random_resized_crops(store[int(i)], size, self.min_area, views, rng) for i in indices]
            return [torch.stack(view).permute(0, 3, 1, 2) for view in zip(*each, strict=True)]

        def build(i: int) -> Batch:
            rng, chosen = np.random.default_rng([self.seed, epoch, 2, i, self.rank]), orders[0][i]
            views, aux = crops(self.stores[0], chosen, needs[i].views, rng), None
            if needs[i].aux:
                [aux] = crops(self.stores[1], orders[1][i, : needs[i].aux * len(chosen)], 1, rng)
            return Batch(views, torch.as_tensor(self.train.labels[chosen]), aux, cropped=True)

        yield from in_workers(build, range(first, len(self)), self.workers, _is_cuda(self.device))


def _is_cuda(device: torch.device | str) -> bool:
    return torch.device(device).type == "cuda"


def eval_batch_size(preprocessing: Preprocessing, device: torch.device) -> int:
    """On a CPU, small enough for the activations to stay in its cache."""
    pixels = 1 << 22 if device.type == "cuda" else 1 << 16
    return min(max(pixels // preprocessing.size**2, 8), 1024)


def eval_batches(
    images: ImageSet, preprocessing: Preprocessing, spans: list[range], device: torch.device, workers: int
) -> Iterator[Tensor]:
    """A uint8 batch (N, 3, S, S) on `device` for each span of indices."""
    batches: Iterator[Tensor]
    if resident.is_small(images, preprocessing):
        pixels = resident.pixels(images, preprocessing)
        batches = (pixels[span.start : span.stop] for span in spans)
    else:

        def build(span: range) -> Tensor:
            return torch.from_numpy(np.stack([preprocessing.crop(images.open(i)) for i in span]))

        batches = in_workers(build, spans, workers, _is_cuda(device))
    for batch in batches:
        yield batch.to(device, non_blocking=_is_cuda(device)).permute(0, 3, 1, 2)
