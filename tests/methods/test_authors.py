"""The baselines against values from their authors' own code, which `authors/write.py` has run."""

import ast
import inspect
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import ltood
from ltood import methods
from ltood.methods.baselines.patt import calibration
from ltood.methods.stages import Timetable
from tests.methods.authors.inputs import COUNTS, KEPT, LABELS, NETWORK, TRAINED, digits, seeded, with_seeded_heads

FOLDER = Path(__file__).parent / "authors"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def stored(name):
    method = TRAINED[name](**NETWORK)
    method.prepare(digits())
    method.classifier.load_state_dict(load_file(FOLDER / f"{name}.safetensors"))
    return method.classifier.eval()


def figures(model, output):
    options = {"detectors": ["hpm"], "wandb": {"mode": "disabled"}, "trainer": {"accelerator": "cpu"}}
    found = ltood.evaluate(model, data=digits(), output=output, **options).results
    return {"ACC": found["accuracy"]["all"], "auroc": found["detectors"][found["own_detector"]]["mean"]["auroc"]}


@pytest.mark.parametrize("name", TRAINED)
def test_accuracy_and_auroc_are_those_of_the_authors_test_script(name, tmp_path, no_report):
    found, expected = figures(stored(name), tmp_path), EXPECTED["figures"][name]
    assert found["ACC"] == pytest.approx(expected["ACC"], abs=0.01)
    # AdaptOD's script normalises by other test images, and ltood by the training images. Plain energy is 8 points off.
    assert found["auroc"] == pytest.approx(expected["auroc"], abs=2.5 if name == "adaptod" else 0.02)


def test_a_cocl_model_that_lacks_its_prior_takes_that_of_the_training_set(tmp_path, no_report):
    """As a downloaded one does."""
    model = stored("cocl")
    model.head.log_prior.zero_()
    assert figures(model, tmp_path) == pytest.approx(EXPECTED["figures"]["cocl"], abs=0.02)


def test_patts_calibration():
    def sums(features, labels):
        return torch.zeros(5, 513).index_add_(0, labels, F.pad(features, (0, 1), value=1))

    known, aux = sums(seeded("known", 10, 512), torch.arange(10) % 5), sums(seeded("aux", 8, 512), LABELS)
    found = calibration(seeded("weight", 5, 512), (torch.tensor(COUNTS) / sum(COUNTS)).log(), known, aux)
    assert found[:8].tolist() == pytest.approx(EXPECTED["calibration"], abs=1e-5)


@pytest.mark.parametrize("name", EXPECTED["losses"])
def test_a_loss_is_its_authors_early_and_late(name, monkeypatch):
    """The backbone gives seeded features, so everything after it is compared."""
    method, draw = with_seeded_heads(getattr(methods, name)), torch.rand
    monkeypatch.setattr(torch, "rand", lambda *size, **k: torch.tensor(1 - KEPT) if size == ((),) else draw(*size, **k))
    views = [torch.zeros(8, 3, 16, 16, dtype=torch.uint8)] * method.stages()[0].needs.views
    for is_late, expected in enumerate(EXPECTED["losses"][name]):
        features = iter(seeded("features", 8 * len(views), 16).chunk(2 if name == "GLMC" else 1))
        monkeypatch.setattr(method.classifier, "embed", lambda images, features=features: next(features))
        method.share_done.fill_(0.8 * is_late)
        method.timetable = Timetable(method.stages(), 10, skipped=is_late * (len(method.stages()) - 1))
        assert method.loss(methods.Batch(views, LABELS, None, False)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [methods.MiSLAS, methods.GLMC])
def test_an_image_is_mixed_with_the_one_whose_label_it_shares(kind, monkeypatch):
    method, seen, draw = with_seeded_heads(kind), [], torch.rand
    method.augment = replace(method.augment, crop="none", trivial=0)
    monkeypatch.setattr(torch, "rand", lambda *size, **k: torch.tensor(0.25) if size == ((),) else draw(*size, **k))
    monkeypatch.setattr(method.classifier, "embed", lambda images: seen.append(images * 255) or torch.ones(8, 16))
    shades = 20 * torch.arange(8)
    images = shades[:, None, None, None].expand(8, 3, 16, 16).byte()
    method.loss(methods.Batch([images] * method.stages()[0].needs.views, LABELS, None, False))
    torch.testing.assert_close(seen[0].mean((1, 2, 3)), 0.75 * shades + 0.25 * shades.roll(1))
    for cut in seen[1:]:  # a box of a quarter of the area, less what the border clips
        taken = (cut.round() == shades.roll(1)[:, None, None, None]).float().mean((1, 2, 3))
        assert taken.min() >= 1 / 16 and taken.max() <= 1 / 4


@pytest.mark.parametrize("name", EXPECTED["losses"])
def test_a_method_needs_only_the_public_names(name):
    tree = ast.parse(inspect.getsource(inspect.getmodule(getattr(methods, name))))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "ltood" in node.module]
    assert [node.module for node in imports] == ["ltood.methods"]
    assert {alias.name for alias in imports[0].names} <= set(methods.__all__)
