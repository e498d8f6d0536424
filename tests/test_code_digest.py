"""Which edits of a plug-in make another model, and which do not."""

import linecache
import sys

import pytest

from ltood import plugins
from ltood.code_digest import code_digests

SOURCE = '''
import torch
import helper
from helper import shift

SCALE = 2
SETTINGS = {"power": 1}
SETTINGS["power"] = 3

def inner(x):
    return x * SCALE

class Net(torch.nn.Module):
    """A network."""
    def forward(self, x):
        unused = shift(inner(x))
        return helper.squash(unused) ** SETTINGS["power"]

unused = 5
def other():
    return 1
'''
HELPER = "def shift(x):\n    return x + 1\ndef squash(x):\n    return x.tanh()\ndef spare():\n    return 0\n"


def digest_of(folder, source=SOURCE, helper=HELPER):
    (folder / "helper.py").write_text(helper)
    (folder / "edited_net.py").write_text(source)
    return code_digests(plugins.import_file(folder / "edited_net.py").Net)["Net"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("helper", "edited_net"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("** SETTINGS", "* SETTINGS", True),
        ("SCALE = 2", "SCALE = 3", True),
        ("x * SCALE", "x / SCALE", True),
        ('["power"] = 3', '["power"] = 4', True),
        ("x + 1", "x + 2", True),
        ("tanh", "sigmoid", True),
        ('"""A network."""', "# a comment", False),
        ("x * SCALE", "(x  *  SCALE)", False),
        ("return 1", "return 2", False),
        ("unused = 5", "unused = 6", False),
        ("return 0", "return 7", False),
        ("import torch", "import json\nimport torch", False),
    ],
)
def test_an_edit_counts_only_if_the_class_can_reach_it(folder, old, new, counts):
    assert old in SOURCE + HELPER
    before = digest_of(folder)
    assert (digest_of(folder, SOURCE.replace(old, new), HELPER.replace(old, new)) != before) == counts


def test_a_notebooks_cells_count_and_libraries_do_not(monkeypatch):
    import types

    import torch

    def run_cells(*cells):
        monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
        for cell in cells:
            name = f"<cell {hash(cell)}>"
            monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
            exec(compile(cell, name, "exec"), vars(notebook))
        return code_digests(notebook.Net, torch.nn.Linear)

    net = "class Net:\n    def forward(self, x):\n        return twice(x) * TAU\n"
    twice = "def twice(x):\n    return 2 * x\n"
    found = [
        run_cells(tau, other, net)
        for tau, other in [("TAU = 1", twice), ("TAU = 2", twice), ("TAU = 1", twice.replace("2", "3"))]
    ]
    assert [list(one) for one in found] == [["Net"]] * 3 and len({one["Net"] for one in found}) == 3
