"""The whole file in docs/architecture.md, through its commands there. Each is a process, as it is for a user."""

import os
import re
import shlex

import numpy as np
import pytest

from ltood import InputError, plugins
from tests.support import QUICK, ROOT, noise, python, results

PAGE = (ROOT / "docs/architecture.md").read_text()
PLUGIN = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]


@pytest.mark.slow
def test_the_docs_plug_in(tmp_path):
    def ltood(*args, path=ROOT):
        return python("-m", "ltood", *args, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(path)})

    (tmp_path / "code").mkdir()
    (tmp_path / "my_plugin.py").write_text(PLUGIN + "\nopen('imported', 'w').close()\n")
    for line in re.findall(r"^ltood (.*--plugin.*)", PAGE, re.M):
        status, output = ltood(*shlex.split(line), *(QUICK if line.startswith("train") else []))
        assert status == 0, output
    found = results(tmp_path / "runs/mine")
    assert found["method"] == "focal" and found["settings"]["model.gamma"] == 2
    assert len(found["detectors"]["nearest_mean"]["tuning"]["tried"]) == 3
    bank, scores = (np.load(tmp_path / "runs/mine" / name) for name in ("bank.npz", "scores.npz"))
    means = np.stack([bank["train_features"][bank["train_labels"] == label].mean(0) for label in range(7)])
    expected = np.linalg.norm(bank["test_features"][:, None] - means, 3, axis=2).min(1)
    np.testing.assert_allclose(scores["scores/cubic/test"], expected, rtol=1e-4)
    assert "cubic" in (tmp_path / "runs/mine/report.html").read_text()

    (tmp_path / "imported").unlink()
    noise(0).save(tmp_path / "new.png")
    predict = ["predict", "runs/mine", "new.png", "--detector", "cubic", "--output", "out.csv"]
    for command in (predict, ["evaluate", "--checkpoint", "runs/mine", "--output", "runs/again"]):
        status, output = ltood(*command)
        assert status == 2 and "--plugin" in output and not (tmp_path / "imported").exists(), output

    (info := tmp_path / "code/mine-1.0.dist-info").mkdir()  # as pip installs a package
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[ltood.plugins]\nmine = installed\n")
    (tmp_path / "code/installed.py").write_text(PLUGIN)
    status, output = ltood(*predict, path=f"{ROOT}:{tmp_path / 'code'}")
    assert status == 0, output


def test_a_file_runs_once_and_never_takes_another_modules_place(tmp_path):
    (tmp_path / "json.py").write_text("import json\nvalue = json.loads('[1]')\n")
    module = plugins.import_file(tmp_path / "json.py")
    assert module.value == [1] and plugins.import_file(tmp_path / "json.py") is module


def test_a_broken_file_is_named_with_its_line(tmp_path):
    (tmp_path / "broken.py").write_text("x = 1\nx.y\n")
    with pytest.raises(InputError, match=r"broken\.py, line 2: AttributeError"):
        plugins.import_file(tmp_path / "broken.py")
