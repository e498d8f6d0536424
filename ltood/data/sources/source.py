"""Opening a source, and finding the splits that it holds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import yaml

from ltood.data.classes.names import plain, with_names
from ltood.data.images import ImageSet
from ltood.data.skipping import without_faults
from ltood.data.sources import columns
from ltood.data.sources.folders import class_folders, entries, sub_folders, walk
from ltood.data.sources.reading import (
    TABLES,
    label_tables,
    repeats_folders,
    shards,
    split_of_each,
    table_files,
    table_of,
)
from ltood.data.sources.settings import NoLabels, Source, question
from ltood.data.sources.standard import SETS, holds_torchvision_copy, read_standard
from ltood.data.sources.table import Table, role_of
from ltood.errors import InputError
from ltood.runtime.progress import note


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
        images = _standard(source) if _is_standard(source) else columns.images_of(*table_of(source))
        if source.classes and (labelled or images.keeps_id):
            images = with_names(images, source.classes)
        if not source.part_of or source.role == "train":  # the whole's `limit` is meant for the training images
            images = images.take(slice(source.limit))
        return images if _is_standard(source) else without_faults(replace(images, source=source))


def is_data_set(path: str | os.PathLike[str]) -> bool:
    """Return whether a path stands for images in another way than as one picture or a folder of pictures."""
    text = os.fspath(path)
    if os.path.isdir(text):
        with suppress(InputError, OSError):  # what cannot be listed is reported with the pictures
            return bool(shards(Path(text))) or (next(walk(Path(text)), None) is None and bool(entries(Path(text))))
        return False
    is_named = not os.path.exists(text) and (text.startswith("{") or _is_standard(Source(text)))
    return is_named or text.lower().endswith((*TABLES, ".npy", ".npz", ".tar", ".zip"))


def all_images(value: str | os.PathLike[str] | dict) -> ImageSet:
    """Return every image of any source, without labels, and by default in all its splits. Text may spell a mapping."""
    if isinstance(value, str) and value.startswith("{") and not os.path.exists(value):
        with suppress(yaml.YAMLError):
            value = yaml.safe_load(value)
    source = Source.parse(value, "", labelled=False)
    parts = [source]
    if source.location.is_dir() and not source.split:
        inner = [source.inside(name) for name in _named_by_role(source.location).values()]
        parts = inner if any(part.location.is_file() or shards(part.location) for part in inner) else parts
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


def inner_splits(value: object, root: Path) -> dict[str, dict]:
    """Return the source of each role (train, val, test, ood, ood_val) that `data.train` holds, or {} for one set.

    It may be a folder with train/ and test/ inside, a folder of such shards or lists, or a table with a column of
    splits. Nothing outside it is looked at. A `val` or `test` that has no labels is left out.
    """
    if not isinstance(value, str | os.PathLike | dict):
        return {}
    source = Source.parse(value, "data.train", root)
    path = source.location
    if source.split or _is_standard(source) or not (path.exists() or shards(path)):
        return {}
    with _under("data.train"):
        names = _named_by_role(path, say=True) if path.is_dir() else {}
        parts = {role: source.inside(name) for role, name in names.items()}
        if parts and _is_relabelled(source, parts["train"]):
            parts = {}
        splits, table = ([], None) if parts else _splits(source)
        if len(splits) > 1:
            if "train" not in splits or not all(map(role_of, splits)):
                raise columns.which_split(source, splits, columns.split_column(table, source) if table else None)
            parts = {role: replace(source, split=role) for role in splits}
        for role in ("val", "test"):
            if role in parts and not _has_labels(replace(parts[role], key=f"data.{role}"), table, parts["train"]):
                note(f"{path}: its {role} images have no labels, so they are left out, unless data.{role} lists them.")
                del parts[role]
    return {role: replace(part, part_of=source.path).settings() for role, part in parts.items()}


def _is_relabelled(source: Source, train: Source) -> bool:
    """Return whether a table beside the folder `train` labels its images otherwise than its sub-folders do."""
    names = table_files(source.location) if train.location.is_dir() and not source.class_folders else []
    tables = label_tables(source, names, has_classes=True)
    return not all(own and repeats_folders(own, replace(train, split=columns.ALL)) for own in tables.values())


def _splits(source: Source) -> tuple[list[str], Table | None]:
    """Return the splits that the names of a source's files show, or else those in a column, with its table."""
    path = source.location
    if (files := shards(path)) and len((by_file := split_of_each(files, path.is_dir())).values) > 1:
        return columns.splits_in(by_file), None
    if path.is_dir() and not (files or table_files(path) or source.split_column):
        return [], None
    table, _ = table_of(source)
    column = columns.split_column(table, source)
    return columns.splits_in(table.columns[column]) if column else [], table


def _has_labels(part: Source, table: Table | None, train: Source) -> bool:
    """Return whether any image of a split has a label. One folder that is no class of `train` is only a wrapping."""
    try:
        table, part = (table, part) if table else table_of(part)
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
    names = folders or ([] if shards(folder) else table_files(folder))
    roles = {name: role_of(name if folders else Path(name).stem) for name in names}
    found = {role: name for name, role in roles.items() if role}
    others = [name for name, role in roles.items() if not role]
    if "train" not in found or (folders and others and len(found) == 1):
        return {}
    inside = entries(folder / found["train"]) if folders else []
    labelling = (*(suffix for suffix in TABLES if suffix != ".txt"), ".tar", ".cls")
    if inside and not any(own.is_dir() or own.name.lower().endswith(labelling) for own in inside):
        return {}  # only pictures: a class that is called train, or a set that a table beside it labels
    for name, role in roles.items():
        if role and found[role] != name:
            raise InputError(f"{folder} has both {name} and {found[role]}; say which is data.{role}")
    if others and say:
        note(f"{folder}: using {', '.join(found.values())}, and not {', '.join(others)}.")
    return found
