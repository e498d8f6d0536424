"""Standard sets, by `name:split`. torchvision downloads them and checks their checksums."""

import http.client
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from ltood.data import demo, imagenet
from ltood.data.folders import read_folder
from ltood.data.images import ImageSet, Pixels
from ltood.errors import InputError, unknown
from ltood.files import cache_folder


def _download(name: str, root: Path, marker: str, build: Callable[[Path], Any]) -> Any:
    """Use the copy in `root` if `marker` is there, else the cache, where one process at a time downloads."""
    folder = root if (root / marker).exists() else cache_folder() / "data"
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder() / "data.lock"):
            return build(folder)
    except (OSError, RuntimeError, EOFError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {name} into {folder}: {error}. "
            f"With no network, copy torchvision's '{marker}' there or into data.root."
        ) from error


def _cifar(name: str, split: str, root: Path) -> ImageSet:
    from torchvision import datasets

    kind = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    marker = kind.filename if (root / kind.filename).exists() else kind.base_folder
    found = _download(name, root, marker, lambda at: kind(at, train=split == "train", download=True))
    return ImageSet.whole(Pixels(f"{name}:{split}", found.data), found.targets, found.classes)


def _svhn(name: str, split: str, root: Path) -> ImageSet:
    from torchvision.datasets import SVHN

    found = _download(name, root, f"{split}_32x32.mat", lambda at: SVHN(at, split, download=True))
    return ImageSet.whole(Pixels(f"{name}:{split}", found.data.transpose(0, 2, 3, 1)), found.labels)


def _mnist(name: str, split: str, root: Path) -> ImageSet:
    from torchvision.datasets import MNIST

    found = _download(name, root, "MNIST", lambda at: MNIST(at, train=split == "train", download=True))
    return ImageSet.whole(Pixels(f"{name}:{split}", found.data.numpy()), found.targets.numpy())


def _archive(name: str, split: str, root: Path) -> ImageSet:
    """An archive of image files. It is moved into place once unpacked, so a killed job leaves no half."""
    from torchvision import datasets

    url, md5, top, images = {
        "textures": (datasets.DTD._URL, datasets.DTD._MD5, "dtd", "dtd/images"),
        "places365": (
            "http://data.csail.mit.edu/places/places365/val_256.tar",
            "e27b17d8d44f4af9a78502beb927f808",
            "val_256",
            "val_256",
        ),
    }[name]

    def fetch(folder: Path) -> Path:
        if not (folder / images).exists():
            datasets.utils.download_and_extract_archive(url, folder, folder / ".unpacking", md5=md5)
            (folder / ".unpacking" / top).rename(folder / top)
        return folder / images

    return read_folder(_download(name, root, images, fetch), labelled=False)


SETS: dict[str, tuple[tuple[str, ...], Callable[[str, str, Path], ImageSet]]] = {
    "cifar10": (("train", "test"), _cifar),
    "cifar100": (("train", "test"), _cifar),
    "svhn": (("train", "test"), _svhn),
    "mnist": (("train", "test"), _mnist),
    "textures": (("test",), _archive),
    "places365": (("test",), _archive),
    "digits": (("train", "val", "test", "ood", "ood_val"), demo.digits),
    "photos": (("test", "val", "aux"), demo.photos),
    "imagenet100_lt": (("train", "val", "test", "ood", "ood_val", "aux"), imagenet.read_split),
    "imagenet_lt": (("train", "val", "test"), imagenet.read_split),
}


def read_standard(name: str, split: str, root: Path) -> ImageSet:
    splits, read = SETS[name]
    if split not in splits:
        raise unknown(f"split of {name}", split, splits)
    return read(name, split, root)
