"""A torch Dataset of (PIL image, label) pairs as a source."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from ltood.data.classes.names import label_texts
from ltood.data.images import ImageSet, Items
from ltood.errors import InputError, require


def read_dataset(dataset: Any, key: str, labelled: bool) -> ImageSet:
    require(isinstance(dataset, Dataset), f"{key} must be a path, a standard set's name or a mapping")
    store = Items(f"{key} ({type(dataset).__name__})", dataset)
    require(len(dataset), f"{store.origin} holds no images")
    if not labelled:
        return ImageSet.unlabelled(store, len(dataset))
    labels, classes = _labels(dataset, store.origin)
    if classes and not hasattr(dataset, "targets"):  # such as a Subset of the first classes alone
        classes = classes[: labels.max() + 1]
    return ImageSet.whole(store, labels, classes)


def _labels(dataset: Any, origin: str) -> tuple[np.ndarray, list[str] | None]:
    """Return the labels that it yields, and their names. Its images are read only if it has no `targets` to trust."""
    is_subset = type(dataset) is Subset
    if is_subset and (hasattr(dataset.dataset, "targets") or type(dataset.dataset) in (Subset, ConcatDataset)):
        labels, classes = _labels(dataset.dataset, origin)
        return labels[np.asarray(dataset.indices)], classes
    if type(dataset) is ConcatDataset:
        return _joined([_labels(part, origin) for part in dataset.datasets])
    whole = dataset.dataset if is_subset else dataset
    is_transformed = getattr(whole, "target_transform", None) is not None
    targets = getattr(dataset, "targets", ())
    if (
        is_transformed
        or len(targets) != len(dataset)
        or any(targets[at] != dataset[at][1] for at in (0, len(targets) - 1))
    ):
        targets = [dataset[at][1] for at in range(len(dataset))]
    if all(isinstance(target, str) and not target.isdecimal() for target in targets):
        found, names = label_texts(targets)
        return np.array(found), names
    try:
        labels = np.array([int(target) for target in targets])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{origin} must yield one whole number or name as each image's label") from error
    return labels, None if is_transformed else _names(whole)


def _names(dataset: object) -> list[str] | None:
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple | np.ndarray):
        return None
    return [", ".join(name) if isinstance(name, tuple) else str(name) for name in names]  # ImageNet's are tuples


def _joined(parts: list[tuple[np.ndarray, list[str] | None]]) -> tuple[np.ndarray, list[str] | None]:
    """Join the labels of several parts, by name if all have names, since each part numbers its own classes."""
    if not all(names for _, names in parts):
        return np.concatenate([labels for labels, _ in parts]), None
    place: dict[str, int] = {}
    renumbered = []
    for labels, names in parts:
        places = np.array([place.setdefault(name, len(place)) for name in names or []])
        renumbered.append(np.where(labels < 0, -1, places[labels]))
    return np.concatenate(renumbered), list(place)
