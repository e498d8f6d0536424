"""Opening a source: which reader it goes to, and which splits it holds."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from ltood.data.classes.names import plain, with_names
from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Files, ImageSet
from ltood.data.skipping import without_faults
from ltood.data.sources import columns, parquet
from ltood.data.sources.archives import read_archives
from ltood.data.sources.arrays import read_npy, read_npz
from ltood.data.sources.folders import class_folders, entries, folder_table, require_classes, sub_folders
from ltood.data.sources.listed import HEAD, Finder, read_lines
from ltood.data.sources.lists import SHEETS, is_list, read_list
from ltood.data.sources.records import read_records
from ltood.data.sources.settings import NoImages, NoLabels, Source, question
from ltood.data.sources.sheets import read_sheet
from ltood.data.sources.standard import SETS, holds_torchvision_copy, read_standard
from ltood.data.sources.table import Column, Table, named, role_in, role_of
from ltood.errors import InputError, require, unknown
from ltood.runtime.progress import note

_ARCHIVES = (".tar", ".zip")
_RECORDS = (".json", ".jsonl", ".ndjson")
_TABLES = (*SHEETS, *_RECORDS, ".parquet", ".txt")
_METADATA = ("metadata.", "_classes.")  # as Hugging Face and Roboflow call the table of a folder
_MOST_TABLES = 20  # that are looked at in one folder
_NAMES_IMAGE = re.compile(rb"\.(jpe?g|png|tiff?|bmp|webp|heic)\b", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"(^|[-_. ])(part|shard|chunk|batch|data)?\d+([-_. ].*)?$")
_ADVICE_FOR_SUFFIXES = {
    (".xlsx", ".xls", ".ods", ".numbers"): "a workbook; save its sheet as CSV",
    (".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "compressed as a whole, so it cannot be read in place; unpack it",
    (".h5", ".hdf5", ".mat", ".pt", ".pkl", ".arrow"): "in no format that ltood reads; save it as .npz or Parquet",
}


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {error}" if key else str(error)) from error


def open_source(value: object, key: str, root: Path, labelled: bool) -> ImageSet:
    """Read the source that the config gives under `key`. In Python it may also be a torch Dataset."""
    if isinstance(value, ImageSet):
        return value
    if not isinstance(value, str | os.PathLike | dict):
        from ltood.data.sources.torch_datasets import read_dataset  # the other readers need no torch

        return read_dataset(value, key, labelled)
    source = Source.parse(value, key, root, labelled)
    with _under(key):
        images = _standard(source) if _is_standard(source) else columns.images_of(*_table(source))
        if source.classes and (labelled or images.keeps_id):
            images = with_names(images, source.classes)
        if not source.part_of or source.role == "train":  # the whole's `limit` is meant for the training images
            images = images.take(slice(source.limit))
        return images if _is_standard(source) else without_faults(replace(images, source=source))


def all_images(path: str | os.PathLike[str]) -> ImageSet:
    """Return every image of any source, in all its splits and without labels. `path` may spell a source's mapping."""
    value = os.fspath(path)
    if value.startswith("{") and not os.path.exists(value):
        with suppress(yaml.YAMLError):
            value = yaml.safe_load(value)
    source = Source.parse(value, "", labelled=False)
    parts = [source]
    if source.location.is_dir() and not source.split:
        inner = [source.inside(name) for name in _named_by_role(source.location).values()]
        parts = inner if any(part.location.is_file() or _shards(part.location) for part in inner) else parts
    parts = [part if part.split or _is_standard(part) else replace(part, split=columns.ALL) for part in parts]
    sets = [open_source(part.settings(), "", Path(), labelled=False) for part in parts]
    return ImageSet.joined(source.path, sets)


def _standard(source: Source) -> ImageSet:
    name, _, split = source.path.partition(":")
    usual = "train" if source.role == "train" else "test"
    try:
        return read_standard(name.lower(), split or source.split or usual, source.root)
    except InputError as error:
        if source.role in ("ood", "ood_val") and not source.part_of:
            raise InputError(question(f"{error} To do without this set:", f"--{source.key} null")) from error
        raise


def _is_standard(source: Source) -> bool:
    path = source.location
    return source.path.partition(":")[0].lower() in SETS and (not path.exists() or holds_torchvision_copy(path))


def _table(source: Source) -> tuple[Table, Source]:
    """Read a source's table. It comes with the source, less a `split` that the choice of files has settled."""
    path = source.location
    if files := _shards(path):
        splits, part = _split_of_each(files, path.is_dir()), None
        if len(splits.values) > 1 or splits.values == [role_of(source.split or "")]:
            if not source.split:
                raise columns.which_split(source, columns.splits_in(splits))
            files = [files[place] for place in columns.rows_of_split(splits, source)]
            if source.split != columns.ALL:
                part, source = source.split, replace(source, split=None)
        read = read_archives if files[0].suffix.lower() in _ARCHIVES else parquet.read_parquet
        return replace(read(files, source), part=part), source
    if not path.exists():
        hint = unknown("standard set", source.path.partition(":")[0], SETS, show_all=False)
        raise InputError(f"{path} does not exist. {'' if '/' in source.path else hint}")
    return (_read_folder(source) if path.is_dir() else _read_file(source)), source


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
    is_sheet = source.image_column or source.label_column or not is_list(lines, finder)
    return (read_sheet if is_sheet else read_list)(lines, finder)


def _read_folder(source: Source) -> Table:
    """Read a folder's classes, or the one table in it if it has none. Refuse a table that says more than they do."""
    table = folder_table(source)
    folders = class_folders(table)
    has_classes = folders is not None and len(folders) > 1 and "" not in folders
    rivals = _label_tables(source, has_classes) if source.labelled and not source.class_folders else {}
    rivals = {name: own for name, own in rivals.items() if not (has_classes and own and _repeats_folders(own, source))}
    if len(rivals) == 1 and not has_classes and (only := next(iter(rivals.values()))) and only.size >= table.size:
        return replace(only, notes=(f"read {next(iter(rivals))}",))
    if not rivals:
        require_classes(table, source)
        return table
    paths = {name: source.inside(name).path for name in rivals}
    options = [source.option(path=path) for path in paths.values()]
    by_role = {role_in(name): path for name, path in paths.items()}
    if source.role == "train" and "train" in by_role and len(by_role) == len(paths):
        roles = [role for role in ("train", "val", "test") if role in by_role]
        options.insert(0, " ".join(source.option(path=by_role[role], key=f"data.{role}") for role in roles))
    options += [source.option(class_folders=True)] * has_classes
    tables = " and ".join(f"{name} lists {own.size:,}" if own else name for name, own in rivals.items())
    found = f"{source.location} holds {table.size:,} images, and {tables} with labels. Say what to read:"
    raise InputError(question(found, *dict.fromkeys(options)))


def _table_files(folder: Path) -> list[str]:
    """Return the files in a folder that may be tables, and are no notes on one image each."""
    names = [entry.name for entry in entries(folder) if entry.is_file()]
    stems = {name.rpartition(".")[0] for name in names if has_image_suffix(name)}
    tables = [name for name in names if name.lower().endswith(_TABLES) and name.rpartition(".")[0] not in stems]
    return sorted(tables, key=lambda name: name.lower().endswith((".txt", ".json")))[:_MOST_TABLES]


def _label_tables(source: Source, has_classes: bool) -> dict[str, Table | None]:
    """Return the files in a folder that label images, each with its table, or with None if that cannot be read."""
    tables: dict[str, Table | None] = {}
    for name in _table_files(source.location):
        inner = source.inside(name)
        with open(inner.location, "rb") as file:
            if name.lower().endswith(".txt") and not _NAMES_IMAGE.search(file.read(1 << 16)):
                continue
        try:
            table, _ = _table(inner)
            is_meant = not has_classes and name.lower().startswith(_METADATA) and table.columns
            if is_meant or _may_label(table):
                tables[name] = table
                table.images(name, np.arange(min(table.size, HEAD)))
        except NoImages:
            tables.pop(name, None)
        except InputError:
            if not name.lower().endswith((".txt", ".json")):
                tables.setdefault(name, None)
    return {name: own for name, own in tables.items() if own and named(own.columns, columns.LABEL_NAMES)} or tables


def _may_label(table: Table) -> bool:
    """Return whether a column tells rows apart, and either has a label's name or gives several rows one value."""
    counts = {heading: len(column.values) for heading, column in table.columns.items()}
    return any(count > 1 and (count < table.size or named([own], columns.LABEL_NAMES)) for own, count in counts.items())


def _repeats_folders(table: Table, source: Source) -> bool:
    """Return whether a table gives each class folder a label of its own, and has no splits or groups."""
    try:
        images = columns.images_of(table, source)
    except InputError:
        return False
    start = len(os.path.join(source.location, "")) * bool(source.location.parts)
    pairs = {
        (label, images.name(index)[start:].partition("/")[0]) for index, label in enumerate(images.labels.tolist())
    }
    is_one_to_one = len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))
    return is_one_to_one and images.groups is None and len(images) == table.size


def _shards(path: Path) -> list[Path]:
    """Return the Parquet files or archives that a name, a pattern or a folder stands for.

    A folder's are its Parquet files with images in them, or its tar files if it has no other pictures or folders.
    """
    if path.is_dir():
        found = entries(path)
        files = [Path(path, entry.name) for entry in found if entry.name.lower().endswith(".parquet")]
        files = [file for file in files if file.stem.lower() != "metadata" and parquet.image_columns(file)]
        if files or any(entry.is_dir() or has_image_suffix(entry.name) for entry in found):
            return files
        return [Path(path, entry.name) for entry in found if entry.name.lower().endswith(".tar")]
    if path.suffix.lower() not in (".parquet", *_ARCHIVES):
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


def inner_splits(value: object, root: Path) -> dict[str, dict]:
    """Return the source of each role (train, val, test, ood, ood_val) that `data.train` holds, or {} for one set.

    It may be a folder with train/ and test/ inside, a folder of such shards or lists, or a table with a column of
    splits. Nothing outside it is looked at. A `val` or `test` that has no labels is left out.
    """
    if not isinstance(value, str | os.PathLike | dict):
        return {}
    source = Source.parse(value, "data.train", root)
    path = source.location
    if source.split or _is_standard(source) or not (path.exists() or _shards(path)):
        return {}
    with _under("data.train"):
        names = _named_by_role(path, say=True) if path.is_dir() else {}
        parts = {role: source.inside(name) for role, name in names.items()}
        splits, table = ([], None) if parts else _splits(source)
        if len(splits) > 1:
            if "train" not in splits or not all(map(role_of, splits)):
                raise columns.which_split(source, splits)
            parts = {role: replace(source, split=role) for role in splits}
        for role in ("val", "test"):
            if role in parts and not _has_labels(replace(parts[role], key=f"data.{role}"), table, parts["train"]):
                note(f"{path}: its {role} images have no labels, so they are left out; `ltood predict` takes them.")
                del parts[role]
    return {role: replace(part, part_of=source.path).settings() for role, part in parts.items()}


def _splits(source: Source) -> tuple[list[str], Table | None]:
    """Return the splits that the names of a source's files show, or else those in a column, with its table."""
    path = source.location
    if (files := _shards(path)) and len((by_file := _split_of_each(files, path.is_dir())).values) > 1:
        return columns.splits_in(by_file), None
    if path.is_dir() and not (files or _table_files(path)):
        return [], None
    table, _ = _table(source)
    column = columns.split_column(table, source)
    return columns.splits_in(table.columns[column]) if column else [], table


def _has_labels(part: Source, table: Table | None, train: Source) -> bool:
    """Return whether any image of a split has a label. One folder that is no class of `train` is only a wrapping."""
    try:
        table, part = (table, part) if table else _table(part)
        table, label = columns.with_label_column(table, part)
        labels, classes = columns.labels_in(table.columns[label], columns.rows_of(table, part))
    except InputError as error:  # opening it names any other fault
        return not isinstance(error, NoLabels)
    if part.location.is_dir() and train.location.is_dir() and classes and len(class_folders(table) or []) == 1:
        return plain(classes[0]) in map(plain, sub_folders(train.location))
    return bool((labels >= 0).any())


def _named_by_role(folder: Path, say: bool = False) -> dict[str, str]:
    """Return the sub-folders that are named after roles or, if it has no sub-folders, the tables that are."""
    folders = sub_folders(folder)
    roles = {name: role_of(name if folders else Path(name).stem) for name in folders or _table_files(folder)}
    found = {role: name for name, role in roles.items() if role}
    others = [name for name, role in roles.items() if not role]
    if "train" not in found or (folders and others and len(found) == 1):
        return {}
    inside = entries(folder / found["train"]) if folders else []
    if inside and not any(own.is_dir() or own.name.lower().endswith((*_TABLES[:-1], ".tar", ".cls")) for own in inside):
        return {}  # only pictures: a class that is called train, or a set that a table beside it labels
    for name, role in roles.items():
        if role and found[role] != name:
            raise InputError(f"{folder} has both {name} and {found[role]}; say which is data.{role}")
    if others and say:
        note(f"{folder}: using {', '.join(found.values())}, and not {', '.join(others)}.")
    return found
