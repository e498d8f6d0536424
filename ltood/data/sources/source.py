"""Opening a source: which reader it goes to, and which splits it holds."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ltood.data.classes.names import with_names
from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Files, ImageSet
from ltood.data.sources import columns, parquet
from ltood.data.sources.arrays import read_npy
from ltood.data.sources.folders import entries, folder_table, sub_folders, walk
from ltood.data.sources.listed import Finder, read_lines
from ltood.data.sources.lists import is_list, read_list
from ltood.data.sources.settings import Source
from ltood.data.sources.sheets import read_sheet
from ltood.data.sources.standard import SETS, holds_torchvision_copy, read_standard
from ltood.data.sources.table import Column, Table, named, role_in, role_of
from ltood.errors import InputError, require, unknown
from ltood.runtime.progress import note

_SHEETS = (".csv", ".tsv", ".tab")
_METADATA = ("metadata.csv", "metadata.tsv", "metadata.parquet")
_SHARD_NUMBER = re.compile(r"(^|[-_. ])(part|shard|chunk|batch|data)?\d+([-_. ].*)?$")
_ADVICE_FOR_SUFFIXES = {
    (".npz",): "a NumPy archive; save its array of images alone, with numpy.save",
    (".xlsx", ".xls", ".ods", ".numbers"): "a workbook; save its sheet as CSV",
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "an archive; unpack it first",
    (".json", ".jsonl", ".h5", ".hdf5", ".mat", ".pt", ".pkl", ".arrow"): "not a folder, list, table, Parquet or .npy",
}


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {error}") from error


def open_source(value: object, key: str, root: Path, labelled: bool) -> ImageSet:
    """Read the source that the config gives under `key`. In Python it may also be a torch Dataset."""
    if isinstance(value, ImageSet):
        return value
    if not isinstance(value, str | os.PathLike | dict):
        from ltood.data.sources.torch_datasets import read_dataset  # the other readers need no torch

        return read_dataset(value, key, labelled)
    source = Source.parse(value, key, root, labelled)
    with _under(key):
        if _is_standard(source):
            name, _, split = source.path.partition(":")
            usual = "train" if source.role == "train" else "test"
            images = read_standard(name.lower(), split or source.split or usual, root)
        else:
            images = columns.images_of(*_table(source))
        if source.classes and (labelled or images.keeps_id):
            images = with_names(images, source.classes)
    return images.take(slice(source.limit))


def _is_standard(source: Source) -> bool:
    path = source.location
    return source.path.partition(":")[0].lower() in SETS and (not path.exists() or holds_torchvision_copy(path))


def _table(source: Source) -> tuple[Table, Source]:
    """Read a source's table. It comes with the source, less a `split` that the choice of files has settled."""
    path = source.location
    if files := _shards(path):
        splits = _split_of_each(files, path.is_dir())
        if len(splits.values) > 1 or splits.values == [role_of(source.split or "")]:
            files = [files[place] for place in columns.rows_of_split(splits, replace(source, key=""))]
            source = replace(source, split=source.split if source.split == columns.ALL else None)
        return parquet.read_parquet(files, source), source
    if not path.exists():
        hint = unknown("standard set", source.path.partition(":")[0], SETS, show_all=False)
        raise InputError(f"{path} does not exist. {'' if '/' in source.path else hint}")
    return (_read_folder(source) if path.is_dir() else _read_file(source)), source


def _read_file(source: Source) -> Table:
    file = source.location
    suffix = file.suffix.lower()
    for suffixes, advice in _ADVICE_FOR_SUFFIXES.items():
        require(suffix not in suffixes, f"{file} is {advice}")
    if suffix == ".npy":
        return read_npy(file)
    if has_image_suffix(file.name):
        return Table.of(ImageSet.unlabelled(Files(str(file), file.parent, [file.name]), 1))
    lines, finder = read_lines(file), Finder(source)
    has_columns = source.image_column or source.label_column or source.group_column or source.split
    is_sheet = suffix in _SHEETS and (has_columns or not is_list(lines, finder))
    return (read_sheet if is_sheet else read_list)(lines, finder)


def _read_folder(source: Source) -> Table:
    """Read class folders or, where there are none, the folder's metadata."""
    folder = source.location
    name = next((name for name in _METADATA if source.labelled and (folder / name).is_file()), None)
    is_flat = any(has_image_suffix(entry.name) for entry in entries(folder))
    if name and (is_flat or len(sub_folders(folder)) == 1):
        table, _ = _table(replace(source, path=os.path.join(source.path, name)))
        if is_flat or named(table.columns, columns.LABEL_NAMES):
            found = sum(1 for _ in walk(folder))
            require(found <= table.size, f"{folder} holds {found} images and {name} lists {table.size}; name that file")
            return table
    if name:
        note(f"{folder} is read as a folder. To use the labels, groups or splits in {name}, name that file.")
    return folder_table(folder, source.labelled)


def _shards(path: Path) -> list[Path]:
    """Return the Parquet files that a name, a pattern or a folder stands for. A folder's are those with images."""
    if path.is_dir():
        files = [path / entry.name for entry in entries(path) if entry.name.lower().endswith(".parquet")]
        return [file for file in files if file.stem.lower() != "metadata" and parquet.image_columns(file)]
    if path.suffix.lower() != ".parquet":
        return []
    return [path] if path.is_file() else sorted(map(Path, glob.glob(str(path))))


def _split_of_each(files: list[Path], in_folder: bool) -> Column:
    """Return each shard's split, by its name. In a folder, files are also apart if more than their number differs.

    >>> _split_of_each([Path("x-train-0.parquet"), Path("x-test-0.parquet"), Path("0001.parquet")], True).cells()
    ['train', 'test', '']
    """
    common = os.path.commonpath([file.parent for file in files])
    roles = [role_in(os.path.relpath(file, common)) for file in files]
    names = [_SHARD_NUMBER.sub("", file.stem.lower()) if in_folder else "" for file in files]
    data_sets = {(role, name.partition("-")[0]) for role, name in zip(roles, names, strict=True)}
    if len(data_sets) > len(set(roles)):  # such as cifar-test and svhn-test
        return Column.of(names)
    return Column.of(role or name for role, name in zip(roles, names, strict=True))


def inner_splits(value: object, root: Path) -> dict[str, str | dict]:
    """Return the source of each role (train, val, test, ood, ood_val) that `data.train` holds, or {} for one set.

    It may be a folder with train/ and test/ inside, a folder of such shards or lists, or a table with a column of
    splits. Nothing outside it is looked at.
    """
    if not isinstance(value, str | os.PathLike | dict):
        return {}
    source = Source.parse(value, "data.train", root)
    path = source.location
    if source.split or not (path.exists() or _shards(path)):
        return {}
    with _under("data.train"):
        if path.is_dir() and (names := _named_by_role(path)):
            return {role: _part(value, role, path=os.path.join(source.path, name)) for role, name in names.items()}
        splits = _splits(source)
        if len(splits) < 2:
            return {}
        require(
            "train" in splits and all(map(role_of, splits)),
            f"{path} holds several splits ({', '.join(split or '(empty)' for split in splits[:10])}). Call them train, "
            "val, test, ood or ood_val, or choose one with the source's `split`.",
        )
        return {role: _part(value, role, path=source.path, split=role) for role in splits}


def _splits(source: Source) -> list[str]:
    """Return the splits that the names of a source's files show, or else one of its columns."""
    path = source.location
    if (files := _shards(path)) and len((by_file := _split_of_each(files, path.is_dir())).values) > 1:
        return columns.splits_in(by_file)
    try:
        table, _ = _table(source)
    except InputError:  # opening it names the fault
        return []
    column = columns.split_column(table, source)
    return columns.splits_in(table.columns[column]) if column else []


def _part(whole: object, role: str, **changes: str) -> str | dict:
    """Return one role's source. It keeps the settings of the whole, but a `limit` was meant for the training images."""
    settings = (whole if isinstance(whole, dict) else {}) | changes
    if role != "train":
        settings.pop("limit", None)
    return settings if len(settings) > 1 else settings["path"]


def _named_by_role(folder: Path) -> dict[str, str]:
    """Return the sub-folders that are named after roles or, if it has no sub-folders, the lists and tables that are."""
    folders = sub_folders(folder)
    lists = [entry.name for entry in entries(folder) if Path(entry).suffix.lower() in (".txt", *_SHEETS)]
    roles = {name: role_of(name if folders else Path(name).stem) for name in folders or lists}
    found = {role: name for name, role in roles.items() if role}
    others = [name for name, role in roles.items() if not role]
    if "train" not in found:
        return {}
    train = folder / found["train"]
    if folders and others and (len(found) == 1 or not (sub_folders(train) or _shards(train))):
        return {}  # a class that is called train
    for name, role in roles.items():
        require(
            not role or found[role] == name,
            f"{folder} has both {name} and {found.get(role or '')}; say which is data.{role}",
        )
    if others:
        note(f"{folder}: using {', '.join(found.values())}, and not {', '.join(others)}.")
    return found
