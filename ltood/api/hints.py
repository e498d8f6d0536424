"""Types that the workflows' signatures share. This module imports nothing heavy, so that --help answers at once."""

import os
from collections.abc import Sequence

StrPath = str | os.PathLike[str]

# Marks a list whose values follow one flag on the command line, as in `--seeds 0 1 2`. Other lists repeat their flag.
SEVERAL = "several"


def as_paths(given: StrPath | Sequence[StrPath]) -> list[str]:
    """Return one path, or several, as a list of paths with `~` expanded."""
    return [os.path.expanduser(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]
