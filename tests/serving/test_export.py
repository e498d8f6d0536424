import json
import shutil

import numpy as np
import onnx
import pytest
import torch

import ltood
from ltood.api import export as api
from ltood.data.sources.standard import read_standard
from ltood.serving import export
from tests.support import ltood_in_process, noise, python

ALONE = """
import sys
sys.modules["torch"] = sys.modules["ltood"] = None  # importing either now fails
import json, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
images = numpy.load(sys.argv[2])
names = ["label", "score", "accepted"]
whole, first = (session.run(names, {"images": batch}) for batch in (images, images[:1]))
about = json.loads(session.get_modelmeta().custom_metadata_map["ltood"])
print(json.dumps({"whole": [v.tolist() for v in whole], "first": [v.tolist() for v in first], "about": about}))
"""


@pytest.fixture(scope="module")
def case(run):
    test = read_standard("digits", "test", run)
    pictures = [test.open(i) for i in range(35)] + [noise(0), noise(1)]
    predictor = ltood.Predictor(run, "fusion", keep=80)
    images = np.stack([predictor.model.preprocessing.crop(picture) for picture in pictures]).transpose(0, 3, 1, 2)
    return np.ascontiguousarray(images), list(predictor(pictures))


def assert_agrees(outputs, classes, expected):
    labels, scores, accepted = outputs
    assert [classes[label] for label in labels] == [answer.label for answer in expected]
    np.testing.assert_allclose(scores, [answer.score for answer in expected], rtol=1e-3, atol=1e-3)
    assert list(accepted) == [answer.accepted for answer in expected]


def test_an_onnx_file_runs_without_ltood_or_torch(run, case, tmp_path):
    images, expected = case
    assert ltood_in_process("export", run, "--detector", "fusion", "--keep", 80, "--output", tmp_path / "m.onnx") == 0
    np.save(tmp_path / "images.npy", images)
    status, output = python("-c", ALONE, tmp_path / "m.onnx", tmp_path / "images.npy", cwd=tmp_path)
    assert status == 0, output
    found = json.loads(output.splitlines()[-1])
    assert_agrees(found["whole"], found["about"]["classes"], expected)
    assert_agrees(found["first"], found["about"]["classes"], expected[:1])
    assert found["about"]["preprocessing"]["size"] == 16 and len(set(found["whole"][2])) == 2
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()
    assert export.is_exported(tmp_path / "m.onnx")


def test_a_torch_export_file(run, case, tmp_path):
    images, expected = case
    assert api.export(run, detector="fusion", keep=80, output=str(tmp_path / "m.pt2")) == tmp_path / "m.pt2"
    extra = {"ltood": ""}
    module = torch.export.load(tmp_path / "m.pt2", extra_files=extra).module()
    outputs = [values.tolist() for values in module(torch.from_numpy(images))]
    assert_agrees(outputs, json.loads(extra["ltood"])["classes"], expected)
    api.export(run, detector="energy", output=tmp_path / "m.pt2")  # an earlier export is replaced
    torch.export.load(tmp_path / "m.pt2", extra_files=extra)
    assert json.loads(extra["ltood"])["detector"] == "energy"


def test_a_file_that_is_no_export_of_ours_stays(run, tmp_path, capsys):
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "theirs", [], [])), tmp_path / "theirs.onnx")
    shutil.copy(run / "model.ckpt", tmp_path / "weights.pt2")
    (tmp_path / "notes.onnx").write_text("file,label\n")
    for file in list(tmp_path.iterdir()):
        before = file.read_bytes()
        assert ltood_in_process("export", run, "--output", file) == 2
        assert "so it stays" in capsys.readouterr().err and file.read_bytes() == before


def test_a_file_that_answers_otherwise_is_not_written(run, tmp_path, monkeypatch, capsys):
    forward = export._Exported.forward
    monkeypatch.setattr(export._Exported, "forward", lambda self, images: forward(self, images // 2))
    assert ltood_in_process("export", run, "--output", tmp_path / "m.pt2") == 2
    assert "does not answer as" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_detector_that_cannot_be_exported_says_so(run, tmp_path, monkeypatch):
    predictor = ltood.Predictor(run, "energy")
    monkeypatch.setattr(type(predictor.detector), "forward", lambda self, logits: torch.tensor(logits.numpy().max(1)))
    with pytest.raises(ltood.InputError, match="with energy cannot be exported"):
        export.write_model(predictor, tmp_path / "m.onnx")
    predictor.detector = ltood.create_detector("odin")
    with pytest.raises(ltood.InputError, match="runs the network itself"):
        export.write_model(predictor, tmp_path / "m.onnx")
