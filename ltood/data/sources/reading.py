"""From a path to its table: which reader a file goes to, and what a folder holds."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Files, ImageSet
from ltood.data.sources import columns, parquet
from ltood.data.sources.archives import read_archives
from ltood.data.sources.arrays import read_npy, read_npz
from ltood.data.sources.folders import (
    as_classes,
    class_folders,
    entries,
    folder_table,
    options_for,
    require_classes,
    sub_folders,
)
from ltood.data.sources.listed import HEAD, Finder, read_lines
from ltood.data.sources.lists import SHEETS, is_list, read_list
from ltood.data.sources.settings import NoImages, Source, question
from ltood.data.sources.sheets import read_records, read_sheet
from ltood.data.sources.standard import SETS
from ltood.data.sources.table import Column, Table, named, role_in, role_of
from ltood.errors import InputError, require, unknown

_ARCHIVES = (".tar", ".zip")
_RECORDS = (".json", ".jsonl", ".ndjson")
TABLES = (*SHEETS, *_RECORDS, ".parquet", ".txt")
_METADATA = ("metadata.", "_classes.")  # as Hugging Face and Roboflow call the table of a folder
_MOST_OPTIONS = 6
_MOST_TABLES = 20  # that are looked at in one folder
_NAMES_IMAGE = re.compile(rb"\.(jpe?g|png|tiff?|bmp|webp|heic)\b", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"(^|[-_. ])(part|shard|chunk|batch|data)?\d+([-_. ].*)?$")
_ADVICE_FOR_SUFFIXES = {
    (".xlsx", ".xls", ".ods", ".numbers"): "a workbook; save its sheet as CSV",
    (".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "compressed as a whole, so it cannot be read in place; unpack it",
    (".h5", ".hdf5", ".mat", ".pt", ".pkl", ".arrow"): "in no format that ltood reads; save it as .npz or Parquet",
}


def table_of(source: Source) -> tuple[Table, Source]:
    """Read a source's table. It comes with the source, less a `split` that the choice of files has settled."""
    path = source.location
    if files := shards(path):
        splits, part = split_of_each(files, path.is_dir()), None
        if len(splits.values) > 1 or splits.values == [role_of(source.split or "")]:
            if not source.split:
                raise columns.which_split(source, columns.splits_in(splits))
            files = [files[place] for place in columns.rows_of_split(splits, source)]
            if source.split != columns.ALL:
                part, source = source.split, replace(source, split=None)
        read = read_archives if files[0].suffix.lower() in _ARCHIVES else parquet.read_parquet
        return columns.with_path_columns(replace(read(files, source), part=part), source), source
    if not path.exists():
        hint = unknown("standard set", source.path.partition(":")[0], SETS, show_all=False)
        raise InputError(f"{path} does not exist. {'' if '/' in source.path else hint}")
    return columns.with_path_columns(_read_folder(source) if path.is_dir() else _read_file(source), source), source


def _read_file(source: Source) -> Table:
    file = source.location
    suffix = file.suffix.lower()
    for suffixes, advice in _ADVICE_FOR_SUFFIXES.items():
        require(suffix not in suffixes, f"{file} is {advice}")
    if suffix in (".npy", ".npz"):
        return (read_npy if suffix == ".npy" else read_npz)(file)
    if has_image_suffix(file.name):
        return Table.of(ImageSet.unlabelled(Files(str(file), file.parent, [file.name]), 1))
    finder = Finder(source)
    if suffix in _RECORDS:
        return read_records(finder)
    lines = read_lines(file)
    names_column = source.label_column and not source.label_column.startswith("folder")
    is_sheet = source.image_column or names_column or not is_list(lines, finder)
    return (read_sheet if is_sheet else read_list)(lines, finder)


def _read_folder(source: Source) -> Table:
    """Read a folder's classes, or the one table in it if it has none. Refuse a table that says more than they do."""
    table = folder_table(source)
    folders = class_folders(table)
    has_classes = folders is not None and len(folders) > 1 and "" not in folders
    is_asked = (source.labelled or source.split not in (None, columns.ALL)) and not source.class_folders
    names = _tables_nearby(source.location, folders) if is_asked else []
    rivals = label_tables(source, names, has_classes)
    divides = source.role == "train" and any(role_in(Path(name).name) in ("val", "test") for name in rivals)
    if has_classes and not divides and all(own and repeats_folders(own, source) for own in rivals.values()):
        rivals = {}
    may_have_lists = source.role == "train" and not divides
    lists = _bare_lists(source, [name for name in names if name not in rivals]) if may_have_lists else []
    if not (rivals or lists):
        require_classes(table, source)
        return table
    only = next(iter(rivals.values())) if len(rivals) == 1 and not (has_classes or lists) else None
    if only and only.size >= table.size:
        return replace(only, notes=(f"read {next(iter(rivals))}",))
    options = options_for(source, lists) + options_for(source, [_table_in(source, name) for name in rivals])
    tables = [f"{name} labels {own.size:,}" if own else f"{name} may label them" for name, own in rivals.items()]
    tables += [f"lists such as {part.location.name} divide them" for part in lists[:1]]
    found = f"{source.location} holds {table.size:,} images, and {' and '.join(tables)}. Say what to read:"
    raise InputError(question(found, *options[:_MOST_OPTIONS], *as_classes(source, folders)))


def _tables_nearby(folder: Path, with_pictures: list[str] | None) -> list[str]:
    """Return the files that may be tables in a folder, and in those of its sub-folders that hold no pictures."""
    names = table_files(folder)
    if with_pictures:
        others = [inner for inner in sub_folders(folder) if inner not in with_pictures]
        names += [f"{inner}/{name}" for inner in others for name in table_files(folder / inner)]
    return names


def _table_in(source: Source, name: str) -> Source:
    """Return the source of a table in a folder. One in a sub-folder lists the images of the whole."""
    return replace(source.inside(name), images=source.images or [source.path]) if "/" in name else source.inside(name)


def _bare_lists(source: Source, names: list[str]) -> list[Source]:
    """Return the lists that divide a folder's images into `train` and other splits, and leave labels to the folders."""
    lists = []
    for name in names:
        with suppress(InputError):
            if role_in(Path(name).name):
                table, _ = table_of(part := replace(_table_in(source, name), label_column="folder"))
                table.images(name, np.arange(min(table.size, HEAD)))
                lists.append(part)
    roles = {role_in(part.location.name) for part in lists}
    return lists if "train" in roles and len(roles) > 1 else []


def table_files(folder: Path) -> list[str]:
    """Return the files in a folder that may be tables, and are no notes on one image each."""
    names = [entry.name for entry in entries(folder) if entry.is_file()]
    stems = {name.rpartition(".")[0] for name in names if has_image_suffix(name)}
    tables = [name for name in names if name.lower().endswith(TABLES) and name.rpartition(".")[0] not in stems]
    return sorted(tables, key=lambda name: name.lower().endswith((".txt", ".json")))[:_MOST_TABLES]


def label_tables(source: Source, names: list[str], has_classes: bool) -> dict[str, Table | None]:
    """Return those of a folder's files that label images, each with its table, or with None if that cannot be read."""
    tables: dict[str, Table | None] = {}
    for name in names:
        inner = replace(_table_in(source, name), labelled=True)
        with open(inner.location, "rb") as file:
            if name.lower().endswith(".txt") and not _NAMES_IMAGE.search(file.read(1 << 16)):
                continue
        try:
            table, _ = table_of(inner)
            is_meant = not has_classes and name.lower().startswith(_METADATA) and table.columns
            if is_meant or _may_label(table):
                tables[name] = table
                table.images(name, np.arange(min(table.size, HEAD)))
        except NoImages:
            tables.pop(name, None)
        except InputError:
            if not (name.lower().endswith((".txt", ".json")) or "/" in name):
                tables.setdefault(name, None)
    return {name: own for name, own in tables.items() if own and named(own.columns, columns.LABEL_NAMES)} or tables


def _may_label(table: Table) -> bool:
    """Return whether a column tells rows apart, and either has a label's name or gives several rows one value."""
    counts = {heading: len(column.values) for heading, column in table.columns.items()}
    return any(count > 1 and (count < table.size or named([own], columns.LABEL_NAMES)) for own, count in counts.items())


def repeats_folders(table: Table, source: Source) -> bool:
    """Return whether a table gives each class folder of a source a label of its own, and has no splits or groups."""
    try:
        images = columns.images_of(table, source)
    except InputError:
        return False
    start = os.path.join(source.location, "") * bool(source.location.parts)
    names = zip(images.labels.tolist(), map(images.name, range(len(images))), strict=True)
    pairs = {(label, name.removeprefix(start).partition("/")[0]) for label, name in names if name.startswith(start)}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))
    return is_one_to_one and images.groups is None and len(images) == table.size


def shards(path: Path) -> list[Path]:
    """Return the Parquet files or archives that a name, a pattern or a folder stands for.

    A folder's are its Parquet files with images in them, or its tar files if it has no other pictures or folders.
    """
    if path.is_dir():
        found = entries(path)
        files = [Path(path, entry.name) for entry in found if entry.name.lower().endswith(".parquet")]
        files = [file for file in files if file.stem.lower() != "metadata" and parquet.image_columns(file)]
        if not files and [entry.name for entry in found if entry.is_dir()] == ["data"]:  # a Hugging Face repository
            return shards(path / "data")
        if files or any(entry.is_dir() or has_image_suffix(entry.name) for entry in found):
            return files
        return [Path(path, entry.name) for entry in found if entry.name.lower().endswith(".tar")]
    if path.suffix.lower() not in (".parquet", *_ARCHIVES):
        return []
    return [path] if path.is_file() else sorted(map(Path, glob.glob(str(path))))


def split_of_each(files: list[Path], in_folder: bool) -> Column:
    """Return each shard's split, by its name. In a folder, files are also apart if more than their number differs.

    >>> split_of_each([Path("x-train-0.parquet"), Path("x-test-0.parquet"), Path("0001.parquet")], True).cells()
    ['train', 'test', '']
    """
    common = os.path.commonpath([file.parent for file in files])
    roles = [role_in(os.path.relpath(file, common)) for file in files]
    names = [_SHARD_NUMBER.sub("", file.stem.lower()) if in_folder else "" for file in files]
    data_sets = {(role, name.partition("-")[0]) for role, name in zip(roles, names, strict=True)}
    if len(data_sets) > len(set(roles)):  # such as cifar-test and svhn-test
        return Column.of(names)
    return Column.of(role or name for role, name in zip(roles, names, strict=True))
