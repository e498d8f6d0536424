"""`adapt`, and `frozen` in int8, on a tiny DINOv2 with random weights."""

import csv
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import ltood
from ltood.methods import Adapt
from ltood.models.classifier import Architecture, Classifier
from ltood.serving.read_image import read_image
from tests.methods.test_frozen import photos
from tests.support import assert_same_weights, ltood_in_process, results

pytestmark = pytest.mark.usefixtures("no_report")
NAME, SHAPE = "vit_small_patch14_dinov2", {"depth": 8, "embed_dim": 32, "num_heads": 2, "init_values": 0.5}
TINY = ["--model.backbone", NAME, "--model.backbone_args", json.dumps(SHAPE), "--model.pretrained", "false"]
TINY += ["--model.image_size", 28, "--trainer.accelerator", "cpu", "--wandb.mode", "disabled"]
ADAPT = ["--config", "adapt", *TINY, "--model.least_epoch", 60, "--detectors", "[hpm]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return photos(tmp_path_factory.mktemp("adapt") / "photos", [30, 15, 5], strength=0.25)


def preferring(monkeypatch, adapters):
    monkeypatch.setattr(
        Adapt, "_merit", lambda self, model, train: float(bool(model.architecture.adapters) != adapters)
    )


def test_the_adapters_never_see_the_images_that_set_the_threshold_and_the_head_sees_all(folder, tmp_path, monkeypatch):
    preferring(monkeypatch, adapters=True)
    seen, loss = set(), Adapt.loss
    monkeypatch.setattr(
        Adapt, "loss", lambda self, b: seen.update(x.numpy().tobytes() for x in b.views[0]) or loss(self, b)
    )
    assert ltood_in_process("train", *ADAPT, "--data.train", folder, "--output", tmp_path / "a") == 0
    found, model = results(tmp_path / "a"), ltood.load_classifier(tmp_path / "a")
    rows = pq.read_table(tmp_path / "a/images.parquet").to_pylist()
    crops = {row["image"]: model.preprocessing.crop(Image.open(row["image"])) for row in rows}
    unseen = {name for name, crop in crops.items() if crop.transpose(2, 0, 1).tobytes() not in seen}
    assert unseen == {row["image"] for row in rows if row["fold"] == 0} and len(unseen) == 10
    assert found["calibration"] == {"on": "cross-validation", "images": 10}
    assert found["data"]["class_counts"] == [30, 15, 5] and found["detectors"]["hpm"]["estimate"] is None
    assert model.backbone.blocks[0].mlp.adapter[2].weight.any() and not model.backbone.blocks[0].norm1.bias.any()

    assert ltood_in_process("evaluate", "--checkpoint", tmp_path / "a", *TINY[-4:], "--output", tmp_path / "b") == 0
    assert results(tmp_path / "b")["detectors"]["hpm"]["threshold"] == found["detectors"]["hpm"]["threshold"]


def test_adapters_that_do_not_help_give_way_to_frozens_model(folder, tmp_path, monkeypatch):
    preferring(monkeypatch, adapters=False)
    assert ltood_in_process("train", *ADAPT, "--data.train", folder, "--output", tmp_path / "a") == 0
    assert (
        ltood_in_process("train", "--config", "frozen", *TINY, "--data.train", folder, "--output", tmp_path / "b") == 0
    )
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    assert results(tmp_path / "a")["calibration"]["images"] == 50
    assert "holds the model of frozen" in " ".join(results(tmp_path / "a")["warnings"])


def test_it_resumes_with_the_fold_that_it_began_with(folder, tmp_path, monkeypatch):
    args = [*ADAPT, "--data.train", folder, "--checkpoint_seconds", 0]
    preferring(monkeypatch, adapters=True)
    assert ltood_in_process("train", *args, "--output", tmp_path / "whole") == 0
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Adapt, "on_train_epoch_start", lambda self: 1 / (1 - self.current_epoch))
        ltood_in_process("train", *args, "--output", tmp_path / "cut")
    assert ltood_in_process("train", *args, "--output", tmp_path / "cut") == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_with_a_val_the_adapters_see_every_training_image_and_none_is_ever_held_out(
    folder, tmp_path, monkeypatch, capsys
):
    merit = Adapt._merit
    monkeypatch.setattr(
        Adapt, "_merit", lambda self, model, train: merit(self, model, train) - model.architecture.adapters
    )
    val = photos(tmp_path / "val", [8] * 3, strength=0.25)
    assert ltood_in_process("train", *ADAPT, "--data.train", folder, "--data.val", val, "--output", tmp_path / "a") == 0
    assert results(tmp_path / "a")["calibration"] == {"on": "val", "images": 24}
    again = ["--checkpoint", tmp_path / "a", "--data.train", folder, *TINY[-4:], "--output", tmp_path / "b"]
    assert ltood_in_process("evaluate", *again) == 2 and "has seen the training images" in capsys.readouterr().err


def test_a_backbone_without_such_blocks_is_refused(folder, tmp_path, capsys):
    args = ["--model.backbone", "test_resnet", "--model.backbone_args", "null", "--data.train", folder]
    assert ltood_in_process("train", *ADAPT, *args, "--output", tmp_path) == 2
    assert "Adapters need" in capsys.readouterr().err


def test_the_int8_graph_is_timms_model_but_for_rounding_and_mixes_no_images():
    torch.manual_seed(0)
    architecture = Architecture(NAME, 3, backbone_args=SHAPE | {"reg_tokens": 2}, arithmetic="int8")
    model = Classifier.build(architecture, ltood.Preprocessing(42)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    images = torch.randint(256, (5, 3, 42, 42), dtype=torch.uint8)
    images[4] //= 20
    found, exact = model(images), model.in_float32()(images)
    for name in ("features", "midlevel"):
        errors = (getattr(found, name) - getattr(exact, name)).norm(dim=1) / getattr(exact, name).norm(dim=1)
        assert errors.min() > 0 and errors.max() < 0.05
    assert torch.equal(model(images[4:]).features, found.features[4:])


def test_an_int8_run_keeps_its_arithmetic_in_predict_and_in_an_export_without_float64(folder, tmp_path, capsys):
    run, new = tmp_path / "run", shutil.copytree(folder / "c1", tmp_path / "new")
    args = ["--config", "frozen", *TINY, "--model.arithmetic", "int8", "--data.train", folder]
    assert ltood_in_process("train", *args, "--output", run) == 0
    assert results(run)["settings"]["model.arithmetic"] == "int8" and ltood.load_classifier(run).int8
    ltood.predict(run, new, output=tmp_path / "p.csv")
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    ltood.export(run, output=tmp_path / "m.onnx", outputs="all")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    answers = [session.run(None, {"images": read_image(row["file"], None)}) for row in rows]
    for place, column in ((1, "score"), (3, "confidence"), (4, "p_value")):
        np.testing.assert_allclose([one[place][0] for one in answers], [float(row[column]) for row in rows], atol=1e-3)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "m.onnx")).graph
    kinds = {value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    assert onnx.TensorProto.DOUBLE not in kinds | {constant.data_type for constant in graph.initializer}

    ltood.export(run, output=tmp_path / "m.pt2")
    assert "computes this int8 model in float32" in capsys.readouterr().out


def test_a_run_that_falls_back_to_frozen_takes_the_arithmetic_that_was_asked_for(folder, tmp_path):
    args = ["--model.arithmetic", "int8", "--data.train", folder, "--output", tmp_path / "a"]
    assert ltood_in_process("train", *ADAPT, *args) == 0  # a run finishes only if its stored model gives its figures
    assert ltood.load_classifier(tmp_path / "a").int8
