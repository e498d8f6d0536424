"""A SOURCE in a config, and which reader it goes to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ltood.data.classes.names import as_numbers
from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Files, ImageSet
from ltood.data.sources import columns, parquet
from ltood.data.sources.arrays import read_npy
from ltood.data.sources.columns import Choices, Table, role_of
from ltood.data.sources.folders import entries, read_folder, sub_folders, walk
from ltood.data.sources.listed import TABLE_SUFFIXES
from ltood.data.sources.lists import read_list
from ltood.data.sources.standard import SETS, holds_torchvision_copy, read_standard
from ltood.data.sources.tables import parse_table, read_table
from ltood.errors import InputError, require, unknown
from ltood.runtime.progress import note

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.parquet")
_ADVICE_FOR_SUFFIXES = {
    (".npz",): "a NumPy archive; save its array of images alone, with numpy.save",
    (".xlsx", ".xls", ".ods", ".numbers"): "a workbook; save its sheet as CSV",
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "an archive; unpack it first",
    (".json", ".jsonl", ".h5", ".hdf5", ".mat", ".pt", ".pkl", ".arrow"): "not a folder, list, table, Parquet or .npy",
}


@dataclass(frozen=True)
class Source:
    """A path or a standard set's name; in a config, that string alone or a mapping of these fields."""

    path: str
    images: str | None = None  # the folder that the paths of a list or a table start at
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None  # images that are equal in it stay on one side of a split
    split: str | None = None  # one of the splits that a table or a folder of Parquet files holds, or "all"
    classes: dict[int, str] | None = None  # the name of each number; in a config, also a list
    limit: int | None = None  # only the first so many images
    group: str | None = None  # OOD sets of one group (near, far) are also averaged together

    @classmethod
    def parse(cls, value: Any, key: str) -> "Source":
        if isinstance(value, str | os.PathLike):
            return cls(os.fspath(value))
        require(isinstance(value, dict), f"{key} must be a path, a standard set's name or a mapping")
        names = [field.name for field in fields(cls)]
        if strange := [name for name in value if name not in names]:
            raise unknown(f"key of {key}", strange[0], names)
        require(value.get("path"), f"{key} needs a `path`")
        return cls(**{name: _parse_entry(key, name, entry) for name, entry in value.items() if entry is not None})

    def locate(self, root: Path) -> Path:
        return root / os.path.expanduser(self.path)

    def image_folders(self, file: Path, root: Path) -> list[Path]:
        """Where the paths in `file` may start."""
        return [root / os.path.expanduser(self.images)] if self.images else [file.parent, root]


def _parse_entry(key: str, name: str, entry: Any) -> Any:
    wrong = f"{key}.{name} cannot be {entry!r}"
    if name == "limit":
        require(isinstance(entry, int) and entry > 0, wrong)
        return entry
    if name == "classes":
        names = dict(enumerate(entry)) if isinstance(entry, list) else entry
        require(isinstance(names, dict) and as_numbers([str(number) for number in names]), wrong)
        return {int(number): str(text) for number, text in names.items()}
    require(isinstance(entry, str | int | os.PathLike) and not isinstance(entry, bool), wrong)
    return str(entry)


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {error}") from error


def open_source(value: Any, key: str, root: Path, labelled: bool) -> ImageSet:
    """Read the source that the config gives under `key`. In Python it may also be a torch Dataset."""
    if isinstance(value, ImageSet):
        return value
    if not isinstance(value, str | os.PathLike | dict):
        from ltood.data.sources.torch_datasets import read_dataset  # the other readers need no torch

        return read_dataset(value, key, labelled)
    source = Source.parse(value, key)
    role = key.removeprefix("data.").partition(".")[0]
    with _under(key):
        images = _read(source, root, labelled, role)
        if source.classes and (labelled or images.keeps_id):
            images = _with_names(images, source.classes)
    return images.take(slice(source.limit))


def _read(source: Source, root: Path, labelled: bool, role: str) -> ImageSet:
    path = source.locate(root)
    choices = Choices(source.image_column, source.label_column, source.group_column, source.split, role)
    name, _, split = source.path.partition(":")
    if name.lower() in SETS and (not path.exists() or holds_torchvision_copy(path)):
        return read_standard(name.lower(), split or source.split or ("train" if role == "train" else "test"), root)
    files = parquet.shards(path)
    if files and parquet.holds_images(files[0]):
        return parquet.read_parquet(path, files, labelled, choices)
    if not files and not path.exists():
        hint = unknown("standard set", name, SETS, show_all=False) if "/" not in name else ""
        raise InputError(f"{path} does not exist. {hint}")
    if file := _table_file(path, labelled):
        folders = source.image_folders(file, root)
        if choices == Choices(role=role) and path.suffix.lower() in TABLE_SUFFIXES:
            with suppress(InputError):  # a list stays one, whatever its file is called
                return read_list(file, folders)
        table = _cells(file, folders)
        if path.is_dir():
            listed = len(next(iter(table.values())))
            found = sum(1 for _ in walk(path))
            require(
                found <= listed, f"{path} holds {found} images and {file.name} lists {listed}; name that file itself"
            )
        return read_table(str(file), table, folders, labelled, choices)
    columns.require_no_split(str(path), choices)
    require(not source.group_column, f"{path} has no columns, so `group_column` cannot be used")
    if not path.is_dir():
        return _read_file(path, source, root)
    if metadata := _metadata(path):
        note(f"{path} is read as a folder. To use the labels, groups or splits in {metadata.name}, name that file.")
    return read_folder(path, labelled)


def _read_file(file: Path, source: Source, root: Path) -> ImageSet:
    for suffixes, advice in _ADVICE_FOR_SUFFIXES.items():
        require(file.suffix.lower() not in suffixes, f"{file} is {advice}")
    if file.suffix.lower() == ".npy":
        return read_npy(file)
    if has_image_suffix(file.name):
        return ImageSet.whole(Files(str(file), file.parent, [file.name]), [-1])
    return read_list(file, source.image_folders(file, root), use_own_folder=not source.images)


def _metadata(folder: Path) -> Path | None:
    return next((folder / name for name in _METADATA if (folder / name).is_file()), None)


def _table_file(path: Path, labelled: bool) -> Path | None:
    """The table of paths that a source is. A folder's metadata counts if no class folders give the labels."""
    if not path.is_dir():
        return path if path.suffix.lower() in (*TABLE_SUFFIXES, ".parquet") else None
    if not labelled or (metadata := _metadata(path)) is None:
        return None
    if any(has_image_suffix(entry.name) for entry in entries(path)):
        return metadata
    has_one_folder = len(sub_folders(path)) == 1  # such as images/
    return metadata if has_one_folder and columns.named(_cells(metadata, [path]), columns.ANY_LABEL_NAMES) else None


def _cells(file: Path, folders: list[Path]) -> Table:
    return (
        parquet.text_columns(parquet.shards(file)) if file.suffix.lower() == ".parquet" else parse_table(file, folders)
    )


def _with_names(images: ImageSet, names: dict[int, str]) -> ImageSet:
    """A set whose labels are numbers, with each number's name."""
    numbers = as_numbers(images.classes) if images.classes else range(images.labels.max() + 1)
    if numbers is None:
        raise InputError(f"{images} names its classes itself, so `classes` cannot be used")
    unnamed = {numbers[label] for label in np.unique(images.labels) if label >= 0} - set(names)
    require(not unnamed, f"{images} has the label {min(unnamed, default=0)}, which `classes` does not name")
    classes = list(dict.fromkeys(names[number] for number in sorted(names)))
    place = {name: label for label, name in enumerate(classes)}
    places = np.array([*(place.get(names.get(number, ""), -1) for number in numbers), -1])  # the last is for -1
    return replace(images, labels=places[images.labels], classes=classes)


def inner_splits(source: Any, root: Path) -> dict[str, Any]:
    """The source of each role (train, val, test, ood, ood_val) that `data.train` holds; {} if it is one set.

    It may be a folder with train/ and test/ inside, a folder of such Parquet files or lists, or a table with a column
    of splits. Nothing outside it is looked at.
    """
    if not isinstance(source, str | os.PathLike | dict):
        return {}
    parsed = Source.parse(source, "data.train")
    path = parsed.locate(root)
    if parsed.split:
        return {}
    with _under("data.train"):
        if path.is_dir() and (names := _named_by_role(path)):
            return {role: _part(source, role, os.path.join(parsed.path, name)) for role, name in names.items()}
        splits = columns.splits_in(_split_cells(parsed, path, root))
        if len(splits) < 2:
            return {}
        strange = [split for split in splits if not role_of(split)]
        require(
            "train" in splits and not strange,
            f"{path} holds several splits ({', '.join(split or '(empty)' for split in splits[:10])}). Call them train, "
            "val, test, ood or ood_val, or choose one with the source's `split`.",
        )
        return {role: _part(source, role, parsed.path, split=role) for role in splits}


def _part(whole: Any, role: str, path: str, **more: str) -> str | dict[str, Any]:
    """One role's source. It keeps the settings of the whole, but a `limit` was meant for the training images."""
    settings = dict(whole) if isinstance(whole, dict) else {}
    if role != "train":
        settings.pop("limit", None)
    return settings | {"path": path, **more} if settings or more else path


def _named_by_role(folder: Path) -> dict[str, str]:
    """The sub-folders that are named after roles or, if it has no sub-folders, the lists and tables that are."""
    folders = sub_folders(folder)
    lists = [entry.name for entry in entries(folder) if Path(entry).suffix.lower() in (".txt", *TABLE_SUFFIXES)]
    found: dict[str, list[str]] = {}
    for name in folders or lists:
        if role := role_of(name if folders else Path(name).stem):
            found.setdefault(role, []).append(name)
    others = [name for name in folders or lists if not any(name in names for names in found.values())]
    if "train" not in found or (len(found) == 1 and others and folders):
        return {}
    if (
        folders
        and others
        and not (sub_folders(folder / found["train"][0]) or parquet.shards(folder / found["train"][0]))
    ):
        return {}  # a class that is called train
    for role, names in found.items():
        require(len(names) == 1, f"{folder} has both {' and '.join(names)}; say which is data.{role}")
    if others:
        note(f"{folder}: using {', '.join(names[0] for names in found.values())}, and not {', '.join(others)}.")
    return {role: names[0] for role, names in found.items()}


def _split_cells(source: Source, path: Path, root: Path) -> list[str]:
    """The split of each file or row, if the source says."""
    files = parquet.shards(path)
    if files and parquet.holds_images(files[0]):
        by_file = parquet.split_of_each(files, path.is_dir())
        return by_file if len(set(by_file)) > 1 else parquet.split_cells(files, str(path)) or []
    file = _table_file(path, labelled=True) if files or path.exists() else None
    if file is None:
        return []
    try:
        table = _cells(file, source.image_folders(file, root))
    except InputError:  # it may be a list; if not, reading it names the fault
        return []
    column = columns.split_column(str(file), {name: table[name] for name in table if name != source.label_column})
    return table[column] if column else []
