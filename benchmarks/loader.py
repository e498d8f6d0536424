"""Images per second per core from full-size JPEGs: ltood's loader beside a stock ImageFolder pipeline.

    python benchmarks/loader.py FOLDER_OF_JPEGS

Both make a 224-pixel random resized crop, in this process and on one thread. The stock pipeline also flips and
normalises; ltood does that on the device, so the last row adds it for a machine whose device is this core.
"""

import argparse
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import ltood
from ltood.data.loading.augment import Augment
from ltood.data.loading.loaders import TrainLoader
from ltood.data.sources.folders import read_folder, walk


def rate(batches: Iterable[Any], count: int) -> float:
    start = time.perf_counter()
    for _ in batches:
        pass
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=512, help="files are repeated to reach this")
    options = parser.parse_args()
    torch.set_num_threads(1)
    plain, count = ltood.Preprocessing(224, 256), options.images // 64 * 64
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "class").mkdir()
        for i, file in enumerate(itertools.islice(itertools.cycle(walk(options.folder)), count)):
            shutil.copy(file, Path(scratch) / "class" / f"{i}.jpg")
        normalise = transforms.Normalize(plain.mean, plain.std)
        steps = [
            transforms.RandomResizedCrop(224, (0.2, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            normalise,
        ]
        stock = DataLoader(datasets.ImageFolder(scratch, transforms.Compose(steps)), 64, shuffle=True)
        ours = TrainLoader(read_folder(Path(scratch), True), None, plain, 64, lambda: (0, 0), cache_bytes=32e9)
        first, flip = rate(ours, count), Augment(trivial=0)
        rounds = [
            (
                rate(stock, count),
                rate(ours, count),
                rate((normalise(flip.apply(batch.views[0], cropped=True)) for batch in ours), count),
            )
            for _ in range(3)
        ]
    theirs, later, with_device = map(statistics.median, zip(*rounds, strict=True))
    for name, value in {
        "stock": theirs,
        "ltood, first epoch": first,
        "ltood, later epochs": later,
        "the same, with the device's work on this core": with_device,
    }.items():
        print(f"{name}: {value:.0f} images/s, {value / theirs:.2f} times stock")


if __name__ == "__main__":
    main()
