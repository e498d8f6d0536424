"""The package's structure, as docs/architecture.md describes it."""

import ast
import re

import ltood
from tests.support import ROOT

# A module may import from its own package and from those on earlier lines.
LAYERS = [
    {"errors", "files", "plugins", "settings", "code_digest", "provenance", "results"},
    {"runtime"},
    {"data"},
    {"models"},
    {"checkpoints", "detectors"},
    {"features"},
    {"metrics"},
    {"methods", "evaluation"},
    {"run"},
    {"reporting"},
    {"serving"},
    {"pipeline"},
    {"callbacks"},
    {"api"},
    {"cli"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
FILES = [file for file in sorted((ROOT / "ltood").rglob("*.py")) if file.parent.name != "ltood" or file.stem[0] != "_"]


def upward_imports(package, source):
    """At any depth of the file, those inside functions included."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    others = {name.split(".")[1] for name in names if name.startswith("ltood.")} - {package, "__version__"}
    is_top = LEVEL[package] == 0
    return {other for other in others if LEVEL.get(other, len(LAYERS)) >= LEVEL[package] + is_top}


def test_imports_point_down():
    found = {
        str(file): upward_imports(file.relative_to(ROOT).parts[1].removesuffix(".py"), file.read_text())
        for file in FILES
    }
    assert {file: names for file, names in found.items() if names} == {}


def test_the_check_notices_an_import_that_points_up_or_sideways():
    assert upward_imports("data", "def f():\n    from ltood.models.heads import HEADS") == {"models"}
    assert upward_imports("detectors", "from ltood import checkpoints, errors") == {"checkpoints"}


def test_no_folder_has_many_more_than_a_dozen_files():
    folders = {file.parent for file in FILES}
    counts = {str(folder): sum(file.stem[0] != "_" for file in folder.glob("*.py")) for folder in folders}
    assert {folder: count for folder, count in counts.items() if count > 13} == {}


def test_editors_see_every_public_name():
    source = (ROOT / "ltood/__init__.pyi").read_text()
    declared = {
        alias.name for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    assert declared == set(ltood.__all__) and all(getattr(ltood, name).__doc__ for name in ltood.__all__)
    assert re.fullmatch(r"\d+\.\d+\.\d+", ltood.__version__) and (ROOT / "ltood/py.typed").exists()
