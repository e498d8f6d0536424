"""Standard sets, by `name:split`. They are kept as torchvision keeps them, so that either finds the other's copy."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock

from ltood.data.images import ImageSet, Pixels
from ltood.data.sources.folders import read_folder
from ltood.data.sources.standard import imagenet
from ltood.errors import InputError, unknown
from ltood.files import cache_folder

# For each archive of image files: its address, its MD5 checksum, and the folder in it that holds the images.
ARCHIVES = {
    "textures": (
        "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz",
        "fff73e5086ae6bdbea199a49dfb8a4c1",
        "dtd/images",
    ),
    "places365": (
        "http://data.csail.mit.edu/places/places365/val_256.tar",
        "e27b17d8d44f4af9a78502beb927f808",
        "val_256",
    ),
}
_KNOWN_DIGITS = 7
_COPIES = ("cifar-10*-py*", "*_32x32.mat", "MNIST/raw", "raw/*-ubyte", "val_256*", "val_large*", "data_*_standard")


def holds_torchvision_copy(folder: Path) -> bool:
    """Return whether a folder with a standard set's name holds that set in torchvision's own files."""
    return any(any(folder.glob(pattern)) for pattern in _COPIES)


def _downloads() -> Path:
    return cache_folder() / "data"


def _home(name: str, root: Path, item: str) -> Path | None:
    """Return the folder in which `item` lies already. torchvision's DTD class adds a `dtd` folder of its own."""
    return next((at for at in (root, root / name, root / "dtd", _downloads()) if (at / item).exists()), None)


def _obtained(name: str, root: Path, item: str, files: dict[str, str], unpack_into: str | None = "") -> Path:
    """Return the folder that holds `item`, after downloading `files` (address: MD5) if none does.

    They are unpacked aside and then moved, so a killed job leaves no half. One process at a time does this.
    """
    from torchvision.datasets.utils import check_integrity, extract_archive

    from ltood.runtime.downloads import download

    if home := _home(name, root, item):
        return home
    home = _downloads()
    try:
        home.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(cache_folder() / "data.lock"),
            tempfile.TemporaryDirectory(dir=home, prefix=".unpacking") as aside,
        ):
            if (home / item).exists():
                return home
            for url, md5 in files.items():
                file_name = url.rpartition("/")[2]
                file = (_home(name, root, file_name) or home) / file_name
                if not check_integrity(file, md5):
                    file = download(url, home / file_name, f"md5:{md5}")
                if unpack_into is None:
                    return home
                Path(aside, unpack_into).mkdir(parents=True, exist_ok=True)
                extract_archive(file, Path(aside, unpack_into))
            (home / item).parent.mkdir(exist_ok=True)
            Path(aside, item).rename(home / item)
    except (InputError, OSError) as error:
        raise InputError(
            f"Cannot download {name}: {str(error).removeprefix('Cannot download ').rstrip('.')}. "
            f"With no network, copy torchvision's '{item}' into data.root or {home}."
        ) from None
    return home


@contextmanager
def _reading(copy: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"{copy} is incomplete or damaged; remove it, and it will be downloaded again") from error


def _cifar(name: str, split: str, root: Path) -> ImageSet:
    from torchvision.datasets import CIFAR10, CIFAR100

    kind = CIFAR10 if name == "cifar10" else CIFAR100
    home = _obtained(name, root, kind.base_folder, {kind.url: kind.tgz_md5})
    with _reading(home / kind.base_folder):
        found = kind(home, train=split == "train")
    return ImageSet.whole(Pixels(f"{name}:{split}", found.data), found.targets, found.classes)


def _svhn(name: str, split: str, root: Path) -> ImageSet:
    from torchvision.datasets import SVHN

    url, file, md5 = SVHN.split_list[split]
    home = _obtained(name, root, file, {url: md5}, unpack_into=None)
    with _reading(home / file):
        found = SVHN(home, split)
    return ImageSet.whole(Pixels(f"{name}:{split}", found.data.transpose(0, 2, 3, 1)), found.labels)


def _mnist(name: str, split: str, root: Path) -> ImageSet:
    from torchvision.datasets import MNIST

    files = {MNIST.mirrors[0] + file: md5 for file, md5 in MNIST.resources}
    home = _obtained(name, root, "MNIST/raw", files, unpack_into="MNIST/raw")
    with _reading(home / "MNIST"):
        found = MNIST(home, train=split == "train")
    return ImageSet.whole(Pixels(f"{name}:{split}", found.data.numpy()), found.targets.numpy())


def _image_files(name: str, split: str, root: Path) -> ImageSet:
    url, md5, images = ARCHIVES[name]
    return read_folder(_obtained(name, root, images, {url: md5}) / images, labelled=False)


def _digits(name: str, split: str, root: Path) -> ImageSet:
    """Return the demo's digits: 0 to 6 are the classes, 7 is `ood_val`, and 8 and 9 are `ood`."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    order = np.random.default_rng(0).permutation(len(bunch.target))  # the file is ordered by writer
    labels = bunch.target[order]
    store = Pixels(f"{name}:{split}", (bunch.images[order] * 255 / 16).round().astype(np.uint8))
    place = np.array([(labels[:i] == label).sum() for i, label in enumerate(labels)])
    known = labels < _KNOWN_DIGITS
    chosen = {
        "train": known & (place < 100),
        "val": known & (place >= 100) & (place < 130),
        "test": known & (place >= 130),
        "ood_val": labels == _KNOWN_DIGITS,
        "ood": labels > _KNOWN_DIGITS,
    }[split]
    return ImageSet.whole(store, labels, [str(digit) for digit in range(_KNOWN_DIGITS)]).take(chosen)


def _photos(name: str, split: str, root: Path) -> ImageSet:
    """Return grey patches of scikit-learn's two photographs, as small as the digits. Each split has its own third."""
    from sklearn.datasets import load_sample_images

    third = ("test", "val", "aux").index(split)
    bands = [np.array_split(photo.mean(2), 3, axis=1)[third] for photo in load_sample_images().images]
    rng = np.random.default_rng(third)
    patches = []
    for band in bands * 150:
        top, left = rng.integers(np.array(band.shape) - 64)
        patches.append(band[top : top + 64, left : left + 64].reshape(8, 8, 8, 8).mean((1, 3)))
    return ImageSet.unlabelled(Pixels(f"{name}:{split}", np.array(patches).astype(np.uint8)), len(patches))


SETS: dict[str, tuple[tuple[str, ...], Callable[[str, str, Path], ImageSet]]] = {
    "cifar10": (("train", "test"), _cifar),
    "cifar100": (("train", "test"), _cifar),
    "svhn": (("train", "test"), _svhn),
    "mnist": (("train", "test"), _mnist),
    "textures": (("test",), _image_files),
    "places365": (("test",), _image_files),
    "digits": (("train", "val", "test", "ood", "ood_val"), _digits),
    "photos": (("test", "val", "aux"), _photos),
    "imagenet100_lt": (("train", "val", "test", "ood", "ood_val", "aux"), imagenet.read_split),
    "imagenet_lt": (("train", "val", "test"), imagenet.read_split),
}


def read_standard(name: str, split: str, root: Path) -> ImageSet:
    splits, read = SETS[name]
    if split not in splits:
        raise unknown(f"split of {name}", split, splits)
    return read(name, split, root)
