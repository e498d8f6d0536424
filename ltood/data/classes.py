"""One numbering of the classes for all sets and the model. Where there are names, they decide."""

import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from ltood.data.images import Files, ImageSet
from ltood.errors import InputError, require, unknown

MAX_CLASSES = 100_000


def require_labels(images: ImageSet) -> None:
    if (images.labels < 0).any():
        raise InputError(f"{images}: {images.name(int(images.labels.argmin()))} has no label")
    require(images.labels.max() < MAX_CLASSES, f"{images}: a label is past the limit of {MAX_CLASSES:,}")
    if images.classes:
        _require_within(images, len(images.classes))


def _require_within(images: ImageSet, count: int) -> None:
    worst = int(images.labels.argmax())
    require(
        images.labels[worst] < count,
        f"{images}: {images.name(worst)} has the label {images.labels[worst]}, "
        f"but there are {count} classes (0 to {count - 1})",
    )


def names_from_folders(images: ImageSet) -> list[str] | None:
    """A list names no classes, but where each label has a folder to itself, the folders do."""
    if not isinstance(images.store, Files):
        return None
    folders = defaultdict(set)
    for row, label in zip(images.rows, images.labels.tolist(), strict=True):
        folders[label].add(PurePath(images.store.relative(row)).parent.name)
    if len(folders) <= max(folders) or any(len(found) > 1 for found in folders.values()):
        return None
    names = [folders[label].pop() for label in range(len(folders))]
    return names if len(set(names)) == len(names) else None


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def match_names(images: ImageSet, names: list[str], classes: list[str]) -> np.ndarray:
    """For each of `names`, its place in `classes`; -1 for a class that is not there and has no image."""
    if names == classes:
        return np.arange(len(names))
    exact, loose = defaultdict(list), defaultdict(list)
    for label, name in enumerate(classes):
        exact[name].append(label)
        loose[_plain(name)].append(label)
    table, used = np.full(len(names), -1), set(images.labels.tolist())
    for label, name in enumerate(names):
        found = exact.get(name) or loose.get(_plain(name), [])
        if len(found) == 1:
            table[label] = found[0]
        elif label in used:
            require(not found, f"{images}: the class '{name}' matches several of the model's classes")
            cause = unknown("class", name, classes, show_all=False)
            raise InputError(f"{images}: {cause} Images of classes that the model lacks belong in data.ood.")
    return table


class Numbering:
    """Built from the training set and, for a trained model, its number of outputs and class names."""

    def __init__(self, train: ImageSet, test: ImageSet, count: int | None, classes: list[str] | None) -> None:
        names = train.classes or names_from_folders(train)
        self.names_are_certain = bool(train.classes)  # a list's folders need not be meant as names
        self.classes: list[str] | None
        if classes and names and (_overlap(names, classes) or (train.classes and not _are_wnids(classes))):
            self.count, self.classes, self.table = len(classes), classes, match_names(train, names, classes)
            return
        own = len(train.classes) if train.classes else int(train.labels.max()) + 1
        # With bare numbers, the last classes may have no training image; the test set then shows them.
        fitting = {own} if train.classes else {own, max(own, int(test.labels.max()) + 1)}
        require(count in (None, *fitting), f"The checkpoint has {count} classes, but data.train ({train}) has {own}")
        self.count = count or own
        self.table = np.arange(self.count)
        self.classes = names if names and len(names) == self.count else classes

    def apply(self, images: ImageSet) -> ImageSet:
        """Named labels are matched by name; bare numbers mean what they mean in the training set."""
        names, table = images.classes, self.table
        if names and self.classes and (self.names_are_certain or _overlap(names, self.classes)):
            table = match_names(images, names, self.classes)
        elif names and all(name.isdecimal() and int(name) < len(table) for name in names):
            table = table[[int(name) for name in names]]
        elif names:
            require(
                len(names) == len(table),
                f"{images} has {len(names)} classes and data.train has {len(table)}, with no names to match",
            )
        _require_within(images, len(table))
        labels = np.where(images.labels < 0, -1, table[images.labels])
        return replace(images, labels=labels, classes=self.classes)


def _are_wnids(classes: list[str]) -> bool:
    """timm's names for ImageNet's outputs. Data sets name the same outputs in many other ways."""
    return len(classes) == 1000 and all(name[0] == "n" and name[1:].isdecimal() for name in classes)


def _overlap(first: list[str], second: list[str]) -> bool:
    return bool({*map(_plain, first)} & {*map(_plain, second)})
