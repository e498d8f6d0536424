"""The roles that sets of images play, and the rule for an image that stands in two of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from ltood.data.duplicates.identity import UNKNOWN
from ltood.errors import InputError

# For each role, the roles whose images it may not hold. The copy is left out of the former.
YIELDS_TO = {
    "train": (),
    "test": ("train",),
    "val": ("train", "test"),
    "shifted": ("train",),
    "ood": ("train", "test", "val"),
    "ood_val": ("train", "test", "val", "ood"),
    "aux": ("train", "test", "val", "ood"),
}
MOST_COPIES = 0.5  # a set with a larger share of copies is not what it is said to be

LeftOut = dict[str, dict[str, int]]  # by set, how many copies of which other set's images it lost


class Identified(Protocol):
    @property
    def labels(self) -> np.ndarray: ...
    @property
    def digests(self) -> Any: ...
    def take(self, which: np.ndarray) -> Self: ...
    def name(self, index: int) -> str: ...


T = TypeVar("T", bound=Identified)
U = TypeVar("U", bound=Identified)


@dataclass(frozen=True, kw_only=True)
class Sets(Generic[T]):
    """Something for each set of a run. A set's key is its role, or `shifted_NAME`, `ood_NAME` or `ood_val_NAME`."""

    train: T
    test: T | None = None
    val: T | None = None
    shifted: dict[str, T] = field(default_factory=dict)  # labelled images of the known classes, taken otherwise
    ood: dict[str, T] = field(default_factory=dict)
    ood_val: dict[str, T] = field(default_factory=dict)
    aux: T | None = None
    left_out: LeftOut = field(default_factory=dict)

    def items(self) -> Iterator[tuple[str, str, T]]:
        """Yield the role, the key and the value of each set that is present."""
        for role in YIELDS_TO:
            value = getattr(self, role)
            if isinstance(value, dict):
                yield from ((role, f"{role}_{name}", member) for name, member in value.items())
            elif value is not None:
                yield role, role, value

    def by_key(self) -> dict[str, T]:
        return {key: value for _, key, value in self.items()}

    def arranged(self, by_key: dict[str, U]) -> dict[str, Any]:
        """Return values for these same sets, as the keyword arguments of a `Sets`."""
        arguments: dict[str, Any] = {"shifted": {}, "ood": {}, "ood_val": {}}
        for role, key, _ in self.items():
            if role == key:
                arguments[role] = by_key[key]
            else:
                arguments[role][key.removeprefix(f"{role}_")] = by_key[key]
        return arguments

    def changed(self, change: Callable[[T], T]) -> Self:
        return replace(self, **self.arranged({key: change(value) for key, value in self.by_key().items()}))


S = TypeVar("S", bound=Sets[Any])


def option_of(role: str, key: str) -> str:
    """Return where a config names this set.

    >>> option_of("ood", "ood_svhn"), option_of("val", "val")
    ('data.ood.svhn', 'data.val')
    """
    return f"data.{role}" if role == key else f"data.{role}.{key.removeprefix(f'{role}_')}"


def find_copies(sets: Sets[T], spent: dict[str, np.ndarray] | None = None) -> dict[str, dict[str, np.ndarray]]:
    """Return, for each set that holds copies, a mask of them by the set that they are copies from.

    `spent` has, by set, the digests of outliers that a model or detector has already been fitted to. They can no
    longer leave their own set, so they leave the OOD test sets.
    """
    found: dict[str, dict[str, np.ndarray]] = {}
    for role, key, own in sets.items():
        rivals = {name: other.digests for kind, name, other in sets.items() if kind in YIELDS_TO[role]}
        if role == "ood":
            rivals |= spent or {}
        unclaimed = own.digests != UNKNOWN
        for rival, digests in rivals.items():
            mask = unclaimed & np.isin(own.digests, digests)
            if role in ("ood", "ood_val") and rival != "train":  # SC-OOD says which of its images count as ID
                mask &= own.labels < 0
            if mask.any():
                found.setdefault(key, {})[rival] = mask
                unclaimed &= ~mask
    return found


def example_of(sets: Sets[T], key: str, rival: str, mask: np.ndarray) -> str:
    """Return the names of one copy and of its original."""
    by_key, index = sets.by_key(), int(mask.argmax())
    copy = by_key[key].name(index)
    if rival not in by_key:
        return copy
    original = int((by_key[rival].digests == by_key[key].digests[index]).argmax())
    return f"{by_key[rival].name(original)} = {copy}"


def without_copies(sets: S, spent: dict[str, np.ndarray] | None = None) -> S:
    """Return the same sets with no image in two roles. A set that is mostly copies is refused."""
    copies = find_copies(sets, spent)
    options = {key: option_of(role, key) for role, key, _ in sets.items()}
    kept, left_out = sets.by_key(), dict(sets.left_out)
    for role, key, own in sets.items():
        if key not in copies:
            continue
        is_copy = np.any(list(copies[key].values()), axis=0)
        counted = own.labels < 0 if role in ("ood", "ood_val") else np.ones(len(is_copy), dtype=bool)
        if is_copy[counted].mean() > MOST_COPIES:
            rival, mask = max(copies[key].items(), key=lambda item: item[1].sum())
            raise InputError(
                f"{options[key]}: {is_copy.sum():,} of its {len(is_copy):,} images are copies of images in "
                f"{options.get(rival, rival)}, such as {example_of(sets, key, rival, mask)}. An image can play only "
                "one role, so give a set of other images, or leave this one out."
            )
        kept[key] = own.take(~is_copy)
        earlier = left_out.get(key, {})
        left_out[key] = earlier | {k: earlier.get(k, 0) + int(mask.sum()) for k, mask in copies[key].items()}
    return replace(sets, **sets.arranged(kept), left_out=left_out)
