"""Whether a model's predictions show that its outputs are in another order than the labels."""

import json
import re
import shlex
from collections.abc import Callable, Sequence

import numpy as np
import yaml
from numpy.typing import ArrayLike

from ltood.data.classes.names import natural_key
from ltood.errors import InputError

_KNOWN_ORDERS: dict[str, Callable[[str], str | list[int | str]]] = {
    "timm's natural order, which ignores letter case and puts 9 before 10": natural_key,
    "torchvision's order, which sorts the names as text": str,
    "alphabetical order, whatever the letter case": str.casefold,
}
_MIN_EVIDENCE = 4  # images


def require_class_order(predicted: ArrayLike, labels: ArrayLike, count: int, names: Sequence[str] | None) -> None:
    """Raise if another order of the `count` classes fits a checkpoint's predictions far better than the present one.

    `predicted` and `labels` have the shape (N,). `names` names the labels; without it they go by their numbers.

    >>> require_class_order([0] * 9 + [1] * 9, [0] * 9 + [1] * 9, 2, ["cat", "dog"])
    >>> require_class_order([1] * 9 + [0] * 9, [0] * 9 + [1] * 9, 2, ["cat", "dog"])  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ltood.errors.InputError: The checkpoint's outputs are in another order ... --classes '[dog, cat]'
    """
    predicted = np.asarray(predicted)
    labels = np.asarray(labels)
    outputs = better_order(predicted, labels, count)
    if outputs is None:
        return
    names = names or [str(label) for label in range(count)]
    description = "the order below"
    if len(np.unique(labels)) < count:
        description += ", in which the classes without an image among these are a guess"
    for known, key in _KNOWN_ORDERS.items():
        ranks = np.argsort(sorted(range(count), key=lambda label: key(names[label])))
        if _fits_as_well(ranks, outputs, predicted, labels):
            outputs = ranks
            description = known
            break
    order = ", ".join(_as_yaml(names[label]) for label in np.argsort(outputs))
    raise InputError(
        f"The checkpoint's outputs are in another order than the data's classes. It gets "
        f"{np.mean(predicted == labels):.1%} of {len(labels):,} training images right in the present order, and "
        f"{np.mean(predicted == outputs[labels]):.1%} in {description}. Check the order that it was trained with, "
        f"and name its outputs with --classes {shlex.quote(f'[{order}]')}"
    )


def better_order(predicted: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray | None:
    """Return the output that stands for each label, or None unless that is far better than each label's own.

    The order is the assignment with the highest mean recall. One hit of each class is not counted, because the
    assignment can always find that one.
    """
    from scipy.optimize import linear_sum_assignment

    seen, compact = np.unique(np.concatenate([labels, predicted]), return_inverse=True)
    confusion = np.zeros((len(seen), len(seen)))
    np.add.at(confusion, (compact[: len(labels)], compact[len(labels) :]), 1)
    sizes = confusion.sum(1)
    if np.count_nonzero(sizes > 1) < 2:
        return None
    staying = np.eye(len(seen)) * 1e-6  # breaks ties
    best = linear_sum_assignment(confusion / (sizes[:, None] + 1) + staying, maximize=True)[1]
    hits = np.maximum(confusion[np.arange(len(seen)), best] - 1, 0)
    recall = hits / np.maximum(sizes - 1, 1)
    mean_recall = recall[sizes > 1].mean()
    if not _is_trained(mean_recall, len(np.unique(labels))):
        return None

    outputs = np.arange(count)
    evidence = 0.0
    for cycle in _cycles(best):
        tested = cycle[sizes[cycle] > 1]
        if hits[cycle].sum() <= 3 * confusion[cycle, cycle].sum():
            continue
        outputs[seen[cycle]] = seen[best[cycle]]
        if recall[tested].mean() >= 0.7 * mean_recall:  # or else these may be rare classes that it guesses at
            # A class that is merely mistaken for another is no evidence: the other must have moved too.
            displacing = hits[cycle] * (sizes[best[cycle]] > 0)
            evidence += displacing.sum() - displacing.max()
    return outputs if evidence >= _MIN_EVIDENCE else None


def _is_trained(mean_recall: float, classes: int) -> bool:
    """Return whether a recall is beyond that of an untrained network, which sorts few classes well by colour."""
    chance = 1 / classes
    return (mean_recall - chance) / (1 - chance) >= min(0.2 + 2.2 * chance, 0.8)


def _cycles(permutation: np.ndarray) -> list[np.ndarray]:
    """Return the sets of places that trade among themselves."""
    cycles = []
    left = set(np.flatnonzero(permutation != np.arange(len(permutation))).tolist())
    while left:
        cycle = [min(left)]
        while (following := int(permutation[cycle[-1]])) != cycle[0]:
            cycle.append(following)
        left -= set(cycle)
        cycles.append(np.array(cycle))
    return cycles


def _fits_as_well(order: np.ndarray, best: np.ndarray, predicted: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether `order` has nearly all the gain of `best` over the present order."""
    present, own, most = (np.sum(predicted == outputs) for outputs in (labels, order[labels], best[labels]))
    return own - present >= 0.9 * (most - present)


def _as_yaml(name: str) -> str:
    is_safe = re.fullmatch(r"\w[\w -]*", name) and str(yaml.safe_load(name)) == name
    return name if is_safe else json.dumps(name, ensure_ascii=False)
