"""Other people's detectors, methods and backbones.

Code is imported in two ways only: the user names its file, or installs a package with an entry point in the group
`ltood.plugins`. A checkpoint, a saved detector or a run's folder never causes an import.
"""

import functools
import importlib.util
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from ltood.errors import InputError, require

GROUP = "ltood.plugins"

# By folder, the modules that `import_file` brought in from there, each with the source that it was run from.
_sources: dict[Path, dict[ModuleType, bytes]] = {}


def import_file(path: str | os.PathLike[str]) -> ModuleType:
    """Run a Python file as the module of its own name, and return it. It may import the files that lie beside it.

    A file with relative imports is run as a part of its package, and may also import what lies beside that.
    The file runs once, and again only after it, or one of those modules that it imported, has been edited.
    """
    file = Path(path).expanduser().resolve()
    require(file.is_file(), f"{path} does not exist")
    require(file.suffix == ".py", f"{path} is not a Python file: its name must end in .py")
    dots = max(map(len, re.findall(rb"(?m)^\s*from\s+(\.+)[\w.]*\s*import\b", file.read_bytes())), default=0)
    home = file.parents[min(dots, len(file.parents) - 1)]  # the folder that has the outermost package
    while (home / "__init__.py").is_file() and home != home.parent:
        home = home.parent
    top, *inner = file.relative_to(home).with_suffix("").parts if dots else [file.stem]
    entry = home / top / "__init__.py" if inner else file
    sources = _sources.setdefault(home, {})
    if any(_source(module) != source for module, source in sources.items()):
        _forget(sources)
    name = _module_name(top, entry)
    folders = [home, file.parent] if inner else [file.parent, home]
    sys.path += [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    importlib.invalidate_caches()
    others = set(sys.modules) - {name}
    try:
        if name not in sys.modules:
            _run(name, entry)
        return importlib.import_module(".".join([name, *inner]).removesuffix(".__init__"))
    except Exception as error:  # the user's code may raise anything
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{path}{where}: {type(error).__name__}: {error}") from error
    finally:
        for key in set(sys.modules) - others:
            if key.partition(".")[0] == name or any(_lies_in(folder, key) for folder in folders):
                sources.setdefault(sys.modules[key], _source(sys.modules[key]))


def _run(name: str, file: Path) -> None:
    """Run a file from its source. Python's bytecode cache misses an edit that keeps the size and the second."""
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    linecache.cache.pop(str(file), None)
    try:
        exec(compile(_source(module), file, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise


def _lies_in(folder: Path, name: str) -> bool:
    """Return whether the imported module of this name was found in `folder`. ltood's own never count."""
    top = name.partition(".")[0]
    file = Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    return top != __package__ and (file == folder / f"{top}.py" or file.is_relative_to(folder / top))


def _source(module: ModuleType) -> bytes:
    """Return what the module's file holds now, or nothing if there is none."""
    file = Path(getattr(module, "__file__", None) or "")
    return file.read_bytes() if file.is_file() else b""


def _forget(sources: dict[ModuleType, bytes]) -> None:
    """Make Python read these modules afresh. All go together, since any of them may hold another's old classes."""
    for module in sources:
        sys.modules.pop(module.__name__, None)
        parent, _, child = module.__name__.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
        if file := getattr(module, "__file__", None):
            linecache.cache.pop(file, None)
            with suppress(OSError):
                os.remove(importlib.util.cache_from_source(file))
    sources.clear()


def _module_name(stem: str, file: Path) -> str:
    """Return `stem`, with underscores added for as long as a module other than `file` has that name."""
    name = stem.replace(".", "_")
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
    """Import the installed plug-ins, and then these files."""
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
