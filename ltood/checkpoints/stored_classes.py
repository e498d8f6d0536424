"""The class names that training scripts save beside the weights."""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# Those that state each output's number come first.
_ENTRIES = ("class_to_idx", "idx_to_class", "classes", "class_names")
_DEPTH = 3


def stored_classes(content: Any, count: int) -> list[str] | None:
    """The names of `count` outputs, in order, if a file's `content` has that many.

    Example:
        >>> stored_classes({"hyper_parameters": {"class_to_idx": {"cat": 1, "dog": 0}}}, count=2)
        ['dog', 'cat']
    """
    entries = list(_entries(content, _DEPTH))
    found = (_in_order(value) for wanted in _ENTRIES for key, value in entries if key == wanted)
    return next((names for names in found if len(names) == count), None)


def _entries(content: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(content, argparse.Namespace):
        content = vars(content)
    if isinstance(content, Mapping) and depth:
        yield from ((str(key).lower(), value) for key, value in content.items())
        for value in content.values():
            yield from _entries(value, depth - 1)


def _in_order(value: Any) -> list[str]:
    """From a list of names, or a dict from names to numbers or the reverse. Anything else gives no names."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        is_by_name = all(isinstance(number, int | np.integer) for number in value.values())
        pairs = zip(value.values(), value, strict=True) if is_by_name else value.items()
        numbered = {str(number): name for number, name in pairs}
        value = [numbered.get(str(index)) for index in range(len(value))]
    is_names = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
    return [str(name) for name in value] if is_names else []
