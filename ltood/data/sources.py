"""A SOURCE in a config, and which reader it goes to."""

import glob
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ltood.data.folders import read_folder
from ltood.data.images import ImageSet, Items, Pixels
from ltood.data.lists import read_list
from ltood.data.parquet import read_parquet
from ltood.data.standard import SETS, read_standard
from ltood.errors import InputError, require, unknown


@dataclass(frozen=True)
class Source:
    """A path or a standard set's name; in a config, that string alone or a mapping of these fields."""

    path: str
    images: str | None = None  # the folder that a list's paths start at
    image_column: str | None = None
    label_column: str | None = None
    limit: int | None = None  # only the first so many images
    group: str | None = None  # OOD sets of one group (near, far) are also averaged together

    @classmethod
    def parse(cls, value: Any, key: str) -> "Source":
        if isinstance(value, str | os.PathLike):
            return cls(os.fspath(value))
        require(isinstance(value, dict), f"{key} must be a path, a standard set's name or a mapping")
        names = [field.name for field in fields(cls)]
        for name, entry in value.items():
            if name not in names:
                raise unknown(f"key of {key}", name, names)
            right = isinstance(entry, int) and entry > 0 if name == "limit" else isinstance(entry, str)
            require(right or entry is None, f"{key}.{name} cannot be {entry!r}")
        require(value.get("path"), f"{key} needs a `path`")
        return cls(**value)


def open_source(value: Any, key: str, root: Path, labelled: bool) -> ImageSet:
    """Read the source that the config gives under `key`. In Python it may also be a torch Dataset."""
    if isinstance(value, ImageSet):
        return value
    if isinstance(value, Dataset):
        return _read_dataset(value, key, labelled)
    source = Source.parse(value, key)
    try:
        images = _read(source, root, labelled, "train" if key == "data.train" else "test")
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {error}") from error
    return images.take(slice(source.limit))


def _read(source: Source, root: Path, labelled: bool, usual_split: str) -> ImageSet:
    path = root / os.path.expanduser(source.path)
    name, _, split = source.path.partition(":")
    if name.lower() in SETS and not path.exists():
        return read_standard(name.lower(), split or usual_split, root)
    if path.is_dir() and not any(path.glob("*.parquet")):
        return read_folder(path, labelled)
    if path.is_dir() or path.suffix.lower() == ".parquet":
        return read_parquet(_shards(path), str(path), labelled, source.image_column, source.label_column)
    if not path.exists():
        hint = unknown("standard set", name, SETS, show_all=False) if "/" not in name else ""
        raise InputError(f"{path} does not exist. {hint}")
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    return read_list(path, [root / source.images] if source.images else [path.parent, root])


def _shards(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        files = sorted(map(Path, glob.glob(str(path))))
        require(files, f"{path} does not exist")
        return files
    files = sorted(file for file in path.glob("*.parquet") if not file.name.startswith("."))
    splits = sorted({file.stem.split("-")[0] for file in files})
    require(len(splits) == 1, f"{path} holds several splits ({', '.join(splits)}); name one, as train-*.parquet")
    return files


def _read_dataset(dataset: Any, key: str, labelled: bool) -> ImageSet:
    store = Items(f"{key} ({type(dataset).__name__})", dataset)
    if not labelled:
        return ImageSet.whole(store, np.full(len(dataset), -1))
    if hasattr(dataset, "targets") and getattr(dataset, "target_transform", None) is None:
        return ImageSet.whole(store, dataset.targets, getattr(dataset, "classes", None))
    return ImageSet.whole(store, [int(dataset[i][1]) for i in range(len(dataset))])


def read_npy(file: Path) -> ImageSet:
    try:
        array = np.load(file, mmap_mode="c", allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{file} is not a whole .npy array of numbers: {error}") from error
    shape = getattr(array, "shape", ())
    if not (len(shape) >= 3 and shape[3:] in ((), (3,)) and all(shape) and array.dtype == np.uint8):
        raise InputError(f"{file} must hold uint8 images (N, H, W, 3) or (N, H, W); it has shape {shape}")
    return ImageSet.whole(Pixels(str(file), array), np.full(len(array), -1))
