"""Other people's detectors, methods and backbones.

Code is imported in two ways only: the user names its file, or installs a package with an entry point in the group
`ltood.plugins`. A checkpoint, a saved detector or a run's folder never causes an import.
"""

import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from ltood.errors import InputError, require

GROUP = "ltood.plugins"


def import_file(path: str | os.PathLike[str]) -> ModuleType:
    """Run a Python file once, as the module of its own name. It may import the files that lie beside it."""
    file = Path(path).expanduser().resolve()
    require(file.is_file(), f"{path} does not exist")
    require(file.suffix == ".py", f"{path} is not a Python file: its name must end in .py")
    name = _module_name(file)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # the user's code may raise anything
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{path}{where}: {type(error).__name__}: {error}") from error
    return module


def _module_name(file: Path) -> str:
    """The file's stem, with underscores added for as long as another module has that name."""
    name = file.stem.replace(".", "_")
    while True:
        if name in sys.modules:
            origin = getattr(sys.modules[name], "__file__", None)
        elif spec := importlib.util.find_spec(name):
            origin = spec.origin
        else:
            return name
        if origin and Path(origin).resolve() == file:
            return name
        name += "_"


def load(files: Iterable[str | os.PathLike[str]]) -> None:
    """The installed plug-ins, and those of `--plugin`."""
    load_installed()
    for file in files:
        import_file(file)


@functools.cache
def load_installed() -> None:
    """Import the plug-ins of installed packages, once."""
    for entry in entry_points(group=GROUP):
        try:
            entry.load()
        except Exception as error:  # the package's code may raise anything
            raise InputError(
                f"The installed plug-in '{entry.name}' ({entry.value}) cannot be loaded: {error}"
            ) from error
