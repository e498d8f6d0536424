"""A plug-in that is edited while the process lives, as in a notebook."""

import inspect
import os
import sys

import pytest

from ltood import plugins
from ltood.models import backbones

PLUGIN = """
from torch import nn
from ltood import register_backbone
from edited_parts import widths

@register_backbone
def edited_net():
    return nn.Linear(1, widths.WIDTH)
"""


def edit(file, old, new):
    """Change a file so that neither its size nor its time shows it."""
    before = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("package", [True, False])
def test_edits_of_a_plugin_and_of_its_neighbours_take_effect(tmp_path, monkeypatch, package):
    monkeypatch.setattr(backbones, "_registered", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    file, widths = tmp_path / "edited_plugin.py", tmp_path / "edited_parts" / "widths.py"
    file.write_text(PLUGIN)
    widths.parent.mkdir()
    widths.write_text("WIDTH = 2\n")
    if package:
        (widths.parent / "__init__.py").touch()

    def shape():
        plugins.import_file(file)
        return backbones.registered_factory("Edited_Net")().weight.shape

    try:
        assert shape() == (2, 1) and plugins.import_file(file) is plugins.import_file(file)
        assert "Linear(1," in inspect.getsource(backbones.registered_factory("edited_net"))
        edit(file, "Linear(1,", "Linear(5,")
        assert shape() == (2, 5) and "Linear(5," in inspect.getsource(backbones.registered_factory("edited_net"))
        edit(widths, "2", "3")
        assert shape() == (3, 5)
        assert backbones.registered_factory("resnet18") is None
    finally:
        for name in [name for name in sys.modules if name.startswith("edited_")]:
            del sys.modules[name]
