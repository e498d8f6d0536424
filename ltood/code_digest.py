"""A digest of the user's own code, so that edited code counts as another model.

It covers a function or class and all that it refers to in the user's files. Comments, docstrings, layout and the other
definitions of a file are left out, so adding a detector to a plug-in does not change the backbone beside it.
"""

import ast
import functools
import importlib.util
import inspect
import linecache
import symtable
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from types import FunctionType, ModuleType
from weakref import WeakKeyDictionary

from ltood import plugins
from ltood.settings import recipe_of

_LIBRARIES = {"ltood", "torch", "torchvision", "timm", "transformers", "lightning", "numpy"}  # even from a checkout
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

Code = type | FunctionType | ModuleType
# The text that each object was loaded from. Its file may be edited while a training runs.
_sources: WeakKeyDictionary[Code, str] = WeakKeyDictionary()


def code_digests(*things: object) -> dict[str, str]:
    """Return a digest for each of these functions and classes that is the user's own, by its name."""
    digests = {}
    for thing in things:
        thing = inspect.unwrap(thing) if isinstance(thing, FunctionType) else thing
        if isinstance(thing, type | FunctionType) and _is_users(thing):
            texts: dict[tuple[Code, str], list[str]] = {}
            _collect(thing, _top_name(thing), texts)
            digests[thing.__name__] = recipe_of({"code": sorted({text for part in texts.values() for text in part})})
    return digests


def _top_name(thing: type | FunctionType) -> str:
    return thing.__qualname__.partition(".")[0]


def _module_of(thing: Code) -> ModuleType | None:
    return thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)


def _is_users(thing: Code) -> bool:
    """Return whether code belongs to the user or to an installed plug-in, and not to a library."""
    module = _module_of(thing)
    if module is None or (package := module.__name__.partition(".")[0]) in _LIBRARIES:
        return False
    if (file := getattr(module, "__file__", None)) is None:
        return package == "__main__"  # a notebook
    is_installed = "site-packages" in Path(file).parts or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return not is_installed or package in _plugin_packages()


@functools.cache
def _plugin_packages() -> set[str]:
    return {entry.module.partition(".")[0] for entry in entry_points(group=plugins.GROUP)}


def _source_of(thing: Code) -> str:
    """Return the text of the file, or of the notebook's cell, that defines something."""
    if thing not in _sources or isinstance(thing, ModuleType):
        file = getattr(_module_of(thing), "__file__", None)
        members = [thing, *vars(thing).values()]
        cells = (member.__code__.co_filename for member in members if isinstance(member, FunctionType))
        _sources[thing] = "".join(linecache.getlines(file or next(cells, "")))
    return _sources[thing]


@functools.lru_cache(64)
def _statements(source: str) -> dict[str, list[ast.stmt]]:
    """Return a file's top-level statements, without docstrings, by the names that they bind or change."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a cell with a shell command in it
        tree = ast.parse("\n".join(line for line in source.splitlines() if not line.startswith(("%", "!"))))
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    found = defaultdict(list)
    for statement in tree.body:
        for name in dict.fromkeys(_bound_names(statement)):
            found[name].append(statement)
    return dict(found)


def _bound_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield next(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _global_names(child)


def _collect(home: Code, name: str, texts: dict[tuple[Code, str], list[str]]) -> None:
    """Add the text that defines `name` in the file of `home`, and then that of every name which it uses."""
    if (home, name) in texts:
        return
    own = texts[home, name] = []
    namespace = vars(_module_of(home) or object)
    statements = _statements(_source_of(home)).get(name, [])
    value = namespace.get(name)
    if not statements and isinstance(value, int | float | str):  # from another cell
        own.append(f"{name} = {value!r}")
    elif not statements and isinstance(value, type | FunctionType) and _is_users(value):
        _collect(value, _top_name(value), texts)
    for statement in statements:
        if isinstance(statement, ast.ImportFrom):
            relative = "." * statement.level + (statement.module or "")
            module = sys.modules.get(importlib.util.resolve_name(relative, namespace.get("__package__")))
            alias = next(alias for alias in statement.names if name in (alias.asname, alias.name))
            if module and _is_users(module):
                _collect(module, alias.name, texts)
        elif not isinstance(statement, ast.Import):
            own.append(text := ast.unparse(statement))
            attributes = {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
            for used in _global_names(symtable.symtable(text, "<plug-in>", "exec")):
                _collect(home, used, texts)
                _collect_attributes(namespace.get(used), attributes, texts)


def _collect_attributes(module: object, attributes: set[str], texts: dict[tuple[Code, str], list[str]]) -> None:
    """Follow `helpers.function`, where `helpers` is a module of the user's."""
    if isinstance(module, ModuleType) and _is_users(module):
        for name in attributes & vars(module).keys():
            _collect(module, name, texts)
            _collect_attributes(vars(module)[name], attributes - {name}, texts)
