"""Training images per second at 224 pixels: ltood's two ways of loading, beside ready tensors and a stock loop.

    python benchmarks/large_images.py FOLDER_OF_JPEGS [--images 12000] [--backbone resnet50]

The files are repeated to reach `--images`. Every loop trains the same network for two epochs, and the second is
timed. It uses the GPU if there is one, and then also times torchvision's decoding there, with no training.
"""

import argparse
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import timm
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import datasets, io, transforms

import ltood
from ltood.data.loading.augment import Augment
from ltood.data.loading.loaders import TrainLoader
from ltood.data.sources.folders import read_folder, walk
from ltood.runtime.devices import default_precision

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PLAIN = ltood.Preprocessing(224, 256)
WORKERS = ltood.LongTailData().workers_for(1)
Epoch = Callable[[], Iterable[Tensor]]  # batches of floats, on the device


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def rate(epoch: Epoch, backbone: str) -> float:
    model = timm.create_model(backbone, num_classes=100).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    for _ in range(2):
        start, count = now(), 0
        for images in epoch():
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=default_precision(DEVICE.type) == "bf16-mixed"):
                loss = model(images.contiguous(memory_format=torch.channels_last)).logsumexp(1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            count += len(images)
    return count / (now() - start)


def stock(folder: Path, batch: int) -> Epoch:
    steps = [transforms.RandomResizedCrop(224, (0.2, 1)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = DataLoader(images, batch, True, num_workers=WORKERS, pin_memory=DEVICE.type == "cuda", drop_last=True)
    return lambda: (x.to(DEVICE, non_blocking=True) for x, _ in loader)


def ours(folder: Path, batch: int, on_device: bool) -> Epoch:
    options = {"device": DEVICE, "workers": WORKERS, "cache_bytes": 32e9, "on_device": on_device}
    loader, flip = (
        TrainLoader(read_folder(folder, True), None, PLAIN, batch, lambda: (0, 0), **options),
        Augment(trivial=0),
    )
    return lambda: (flip.apply(one.views[0].to(DEVICE, non_blocking=True), cropped=True) for one in loader)


def decoded_on_gpu(files: list[Path], batch: int) -> Iterator[int]:
    for start in range(0, len(files), batch):
        contents = [io.read_file(str(file)) for file in files[start : start + batch]]
        yield len(io.decode_jpeg(contents, io.ImageReadMode.RGB, DEVICE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=12_000)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--batch_size", type=int, default=256)
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    batch, ready = options.batch_size, torch.rand(options.batch_size, 3, 224, 224, device=DEVICE)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "class")).mkdir()
        for index, file in enumerate(itertools.islice(itertools.cycle(walk(options.folder)), options.images)):
            shutil.copy(file, folder / f"{index}.jpg")
        epochs = {
            "ready tensors": lambda: [ready] * (options.images // batch),
            "a stock loop": stock(folder.parent, batch),
            "ltood, streaming": ours(folder.parent, batch, on_device=False),
            "ltood, on the device": ours(folder.parent, batch, on_device=True),
        }
        rates = {name: rate(epoch, options.backbone) for name, epoch in epochs.items()}
        if DEVICE.type == "cuda":
            start = now()
            rates["GPU decoding alone"] = sum(decoded_on_gpu(sorted(folder.iterdir()), batch)) / (now() - start)
    best, usual = rates["ready tensors"], rates["a stock loop"]
    for name, value in rates.items():
        print(f"{name}: {value:.0f} images/s, {value / best:.0%} of ready, {value / usual:.2f} times stock")


if __name__ == "__main__":
    main()
