"""What a config says about one source of images, and the option that would say something else."""

import math
import os
import shlex
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import yaml

from ltood.data.classes.names import as_numbers
from ltood.errors import InputError, require, unknown

FAULTS = ("unreadable", "unlabelled", "conflicting")


@dataclass(frozen=True)
class Source:
    """A path or a standard set's name, with how to read it. A config gives the fields before `key`."""

    path: str
    images: list[str] | None = None  # the folders, or patterns of folders, that hold the files of a list or a table
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None  # images that are equal in it stay on one side of a split
    split_column: str | None = None
    split: str | None = None  # one of the splits that it holds, or "all"
    class_folders: bool | None = None  # its sub-folders are the classes, whatever their names and the files beside them
    classes: dict[int, str] | None = None  # the name of each number; in a config, also a list
    skip: list[str] | None = None  # which of FAULTS leave an image out, instead of stopping the run
    limit: int | None = None  # only the first so many images
    group: str | None = None  # OOD sets of one group (near, far) are also averaged together
    part_of: str | None = None  # set by `inner_splits`: the path of the data.train that holds it
    key: str = "data.train"  # where the config gives it
    root: Path = Path()
    labelled: bool = True  # whether its labels are wanted

    @classmethod
    def parse(cls, value: object, key: str, root: Path = Path(), labelled: bool = True) -> Self:
        """Check a config's string or mapping, and return it as a source."""
        settings = {"path": value} if isinstance(value, str | os.PathLike) else value
        if not isinstance(settings, dict):
            raise InputError(f"{key} must be a path, a standard set's name or a mapping")
        if strange := [name for name in settings if name not in _SETTINGS]:
            raise unknown(f"key of {key}", strange[0], _SETTINGS[:-1])
        require(settings.get("path"), f"{key} needs a `path`")
        parsed = {name: _parse_entry(key, name, entry) for name, entry in settings.items() if entry is not None}
        return cls(**parsed, key=key, root=root, labelled=labelled)

    @property
    def role(self) -> str:
        return self.key.removeprefix("data.").partition(".")[0]

    @property
    def location(self) -> Path:
        return self.root / os.path.expanduser(self.path)

    def inside(self, name: str) -> Self:
        """Return the source of a file or folder in this one."""
        return replace(self, path=os.path.join(self.path, name))

    def settings(self) -> dict[str, Any]:
        """Return the mapping that a config would give."""
        return {name: getattr(self, name) for name in _SETTINGS if getattr(self, name) is not None}

    def option(self, **changes: Any) -> str:
        """Return the command-line option that gives this source with some changes.

        The training part of `data.train`, like any part of one table, is changed through the whole, to keep the rest.

        >>> print(Source("my list.csv").option(label_column="no"))
        --data.train '{path: my list.csv, label_column: '"'"'no'"'"'}'
        """
        source = replace(self, part_of=None, **changes)
        if (
            self.part_of
            and (self.role == "train" or self.path == self.part_of)
            and not changes.keys() & {"path", "split"}
        ):
            source = replace(source, path=self.part_of, split=None, key="data.train")
        elif self.part_of and self.role != "train":
            source = replace(source, limit=None)
        settings = {
            name: own[0] if isinstance(own, list) and len(own) == 1 else own for name, own in source.settings().items()
        }
        text = yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)
        return f"--{source.key} " * bool(source.key) + shlex.quote(text.strip())

    def skipping(self, fault: str) -> str:
        """Return the option that also leaves out the images with one of FAULTS."""
        return self.option(skip=[*(self.skip or []), fault])

    def skips(self, fault: str) -> bool:
        return fault in (self.skip or [])


_SETTINGS = [field.name for field in fields(Source)][:-3]


class NoLabels(InputError):
    """A source holds images, but nothing that labels them."""


class NoImages(InputError):
    """A file names no image that is there."""


def question(found: str, *options: str) -> str:
    """Return a message that says what was found, with each option that settles it on a line of its own."""
    return "\n  ".join([found, *options])


def _parse_entry(key: str, name: str, entry: object) -> Any:
    wrong = f"{key}.{name} cannot be {entry!r}"
    if name in ("limit", "class_folders"):
        require(isinstance(entry, bool) if name == "class_folders" else isinstance(entry, int) and entry > 0, wrong)
        return entry
    if name == "classes":
        names = dict(enumerate(entry)) if isinstance(entry, list) else entry
        if not (isinstance(names, dict) and as_numbers([str(number) for number in names])):
            raise InputError(wrong)
        return {int(number): str(text) for number, text in names.items()}
    takes_several = name in ("images", "skip")
    words = entry if takes_several and isinstance(entry, list) else [entry]
    require(all(isinstance(word, str | int | os.PathLike) and not isinstance(word, bool) for word in words), wrong)
    require(name != "skip" or set(words) <= set(FAULTS), f"{wrong}; it takes any of {', '.join(FAULTS)}")
    return [str(word) for word in words] if takes_several else str(entry)
