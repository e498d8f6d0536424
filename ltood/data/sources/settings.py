"""What a config says about one source of images."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from ltood.data.classes.names import as_numbers
from ltood.errors import InputError, require, unknown


@dataclass(frozen=True)
class Source:
    """A path or a standard set's name, with how to read it. A config gives the fields before `key`."""

    path: str
    images: str | None = None  # the folder that the paths of a list or a table start at
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None  # images that are equal in it stay on one side of a split
    split: str | None = None  # one of the splits that it holds, or "all"
    classes: dict[int, str] | None = None  # the name of each number; in a config, also a list
    limit: int | None = None  # only the first so many images
    group: str | None = None  # OOD sets of one group (near, far) are also averaged together
    key: str = "data.train"  # where the config gives it
    root: Path = Path()
    labelled: bool = True  # whether its labels are wanted

    @classmethod
    def parse(cls, value: object, key: str, root: Path = Path(), labelled: bool = True) -> Self:
        """Check a config's string or mapping, and return it as a source."""
        settings = {"path": value} if isinstance(value, str | os.PathLike) else value
        if not isinstance(settings, dict):
            raise InputError(f"{key} must be a path, a standard set's name or a mapping")
        if strange := [name for name in settings if name not in SETTINGS]:
            raise unknown(f"key of {key}", strange[0], SETTINGS)
        require(settings.get("path"), f"{key} needs a `path`")
        parsed = {name: _parse_entry(key, name, entry) for name, entry in settings.items() if entry is not None}
        return cls(**parsed, key=key, root=root, labelled=labelled)

    @property
    def role(self) -> str:
        return self.key.removeprefix("data.").partition(".")[0]

    @property
    def location(self) -> Path:
        return self.root / os.path.expanduser(self.path)


SETTINGS = [field.name for field in fields(Source)][:-3]


def _parse_entry(key: str, name: str, entry: object) -> Any:
    wrong = f"{key}.{name} cannot be {entry!r}"
    if name == "limit":
        require(isinstance(entry, int) and entry > 0, wrong)
        return entry
    if name == "classes":
        names = dict(enumerate(entry)) if isinstance(entry, list) else entry
        if not (isinstance(names, dict) and as_numbers([str(number) for number in names])):
            raise InputError(wrong)
        return {int(number): str(text) for number, text in names.items()}
    require(isinstance(entry, str | int | os.PathLike) and not isinstance(entry, bool), wrong)
    return str(entry)
