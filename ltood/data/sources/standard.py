"""Standard sets, by `name:split`. They are kept as torchvision keeps them, so that either finds the other's copy."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ltood.data.images import ImageSet, Pixels
from ltood.data.sources import demo, imagenet
from ltood.data.sources.folders import read_folder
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
_COPIES = (
    "cifar-10-batches-py",
    "cifar-100-python",
    "cifar-*-python.tar.gz",
    "*_32x32.mat",
    "MNIST/raw",
    "raw/*-ubyte",
)


def holds_torchvision_copy(folder: Path) -> bool:
    """Whether a folder with a standard set's name holds that set in torchvision's own files, not as images."""
    return any(any(folder.glob(pattern)) for pattern in _COPIES)


def _downloads() -> Path:
    return cache_folder() / "data"


def _home(name: str, root: Path, item: str) -> Path | None:
    """The folder in which `item` lies already. torchvision's DTD class adds a `dtd` folder of its own."""
    return next((at for at in (root, root / name, root / "dtd", _downloads()) if (at / item).exists()), None)


@contextmanager
def _obtaining(name: str, item: str) -> Iterator[None]:
    """One process at a time."""
    try:
        _downloads().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder() / "data.lock"):
            yield
    except (InputError, OSError) as error:
        raise InputError(
            f"Cannot download {name}: {str(error).removeprefix('Cannot download ').rstrip('.')}. "
            f"With no network, copy torchvision's '{item}' into data.root or {_downloads()}."
        ) from None


def _fetch(url: str, file: str, md5: str) -> Path:
    from ltood.runtime.downloads import download

    return download(url, _downloads() / file, f"md5:{md5}")


def _unpacked(name: str, root: Path, item: str, url: str, md5: str) -> Path:
    """The folder that holds `item` of an archive. It is moved there once unpacked, so a killed job leaves no half."""
    from torchvision.datasets.utils import check_integrity, extract_archive

    if home := _home(name, root, item):
        return home
    with _obtaining(name, item):
        if not (_downloads() / item).exists():
            file = url.rpartition("/")[2]
            archive = (_home(name, root, file) or _downloads()) / file
            if not check_integrity(archive, md5):
                archive = _fetch(url, file, md5)
            top = item.partition("/")[0]
            with tempfile.TemporaryDirectory(dir=_downloads(), prefix=".unpacking") as unpacking:
                extract_archive(archive, unpacking)
                Path(unpacking, top).rename(_downloads() / top)
    return _downloads()


@contextmanager
def _reading(copy: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"{copy} is incomplete or damaged; remove it, and it will be downloaded again") from error


def _cifar(name: str, split: str, root: Path) -> ImageSet:
    from torchvision.datasets import CIFAR10, CIFAR100

    kind = CIFAR10 if name == "cifar10" else CIFAR100
    home = _unpacked(name, root, kind.base_folder, kind.url, kind.tgz_md5)
    with _reading(home / kind.base_folder):
        found = kind(home, train=split == "train")
    return ImageSet.whole(Pixels(f"{name}:{split}", found.data), found.targets, found.classes)


def _svhn(name: str, split: str, root: Path) -> ImageSet:
    from torchvision.datasets import SVHN

    url, file, md5 = SVHN.split_list[split]
    home = _home(name, root, file)
    if home is None:
        with _obtaining(name, file):
            home = _fetch(url, file, md5).parent
    with _reading(home / file):
        found = SVHN(home, split)
    return ImageSet.whole(Pixels(f"{name}:{split}", found.data.transpose(0, 2, 3, 1)), found.labels)


def _mnist(name: str, split: str, root: Path) -> ImageSet:
    from torchvision.datasets import MNIST
    from torchvision.datasets.utils import extract_archive

    home = _home(name, root, "MNIST/raw")
    if home is None:
        with _obtaining(name, "MNIST"), tempfile.TemporaryDirectory(dir=_downloads(), prefix=".unpacking") as unpacking:
            home = _downloads()
            if not (home / "MNIST/raw").exists():
                (raw := Path(unpacking, "raw")).mkdir()
                for file, md5 in MNIST.resources:
                    extract_archive(_fetch(MNIST.mirrors[0] + file, file, md5), raw)
                (home / "MNIST").mkdir(exist_ok=True)
                raw.rename(home / "MNIST/raw")
    with _reading(home / "MNIST"):
        found = MNIST(home, train=split == "train")
    return ImageSet.whole(Pixels(f"{name}:{split}", found.data.numpy()), found.targets.numpy())


def _image_files(name: str, split: str, root: Path) -> ImageSet:
    url, md5, images = ARCHIVES[name]
    return read_folder(_unpacked(name, root, images, url, md5) / images, labelled=False)


SETS: dict[str, tuple[tuple[str, ...], Callable[[str, str, Path], ImageSet]]] = {
    "cifar10": (("train", "test"), _cifar),
    "cifar100": (("train", "test"), _cifar),
    "svhn": (("train", "test"), _svhn),
    "mnist": (("train", "test"), _mnist),
    "textures": (("test",), _image_files),
    "places365": (("test",), _image_files),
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
