"""The frozen method, on a tiny backbone with random weights. Those keep colours apart, which is all that it needs."""

import itertools
import os
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

import ltood
import ltood.methods
from ltood.evaluation import default_detector
from ltood.methods import frozen
from ltood.models.probe import fit_probe
from tests.support import ltood_in_process, noise, python, results

pytestmark = pytest.mark.usefixtures("no_report")
FROZEN = ["--config", "frozen", "--model.backbone", "narrow", "--model.backbone_args", "{widths: [16, 32]}"]
FROZEN += ["--model.pretrained", "false", "--model.image_size", 72, "--trainer.accelerator", "cpu"]
FROZEN += ["--wandb.mode", "disabled", "--data.workers", 0]
COLOURS = dict(enumerate(itertools.product((20, 235), repeat=3)))


def photos(root, sizes, strength=0.7, first=0):
    for label, size in enumerate(sizes, first):
        (root / f"c{label}").mkdir(parents=True)
        for i in range(size):
            picture = noise([zlib.crc32(root.name.encode()), label, i], 5, 7).resize((90, 50))
            Image.blend(picture, Image.new("RGB", picture.size, COLOURS[label]), strength).save(
                root / f"c{label}/{i}.png"
            )
    return root


def test_one_folder_is_enough_and_only_new_images_are_embedded(tmp_path, embedded):
    folder = photos(tmp_path / "photos", [30, 20, 12, 8, 2])
    assert ltood_in_process("train", *FROZEN, "--data.train", folder, "--output", tmp_path / "a") == 0
    first = results(tmp_path / "a")
    assert sum(embedded) == 72 + first["data"]["sizes"]["made_up"]
    assert first["calibration"] == {"on": "cross-validation", "images": 72} and first["accuracy"]["all"] > 90
    assert first["data"]["class_counts"] == [30, 20, 12, 8, 2] and first["verdict"] is None
    assert first["les"] is None and first["cost"]["train_seconds"] > 0 and first["cost"]["excludes"]
    estimate = first["detectors"][first["default_detector"]]["estimate"]
    assert estimate["on"] == "classes left out" and estimate["auroc"] > 80
    assert len(list((tmp_path / "a/splits").glob("fold*.txt"))) == 5

    embedded.clear()
    photos(folder, [6], first=5)
    os.rename(folder / "c0/0.png", folder / "c0/renamed.png")
    args = ["--data.train", folder, "--model.tau", 0.5, "--output", tmp_path / "b"]
    assert ltood_in_process("train", *FROZEN, *args) == 0
    assert sum(embedded) == 6 and results(tmp_path / "b")["cost"]["cached_images"] == 72

    answers = list(ltood.Predictor(tmp_path / "a")(photos(tmp_path / "new", [10] * 4)))
    assert [answer.label for answer in answers] == [f"c{label}" for label in range(4) for _ in range(10)]
    assert sum(answer.accepted for answer in answers) >= 34


def test_a_changed_image_model_or_cache_file_is_never_taken_from_the_cache(tmp_path, embedded):
    args = [*FROZEN, "--data.train", photos(tmp_path / "photos", [8, 6]), "--detectors", "[msp]"]

    def count(name, *more):
        embedded.clear()
        assert ltood_in_process("train", *args, *more, "--output", tmp_path / name) == 0
        return sum(embedded)

    whole = count("a")
    noise(0, 5, 7).resize((90, 50)).save(tmp_path / "photos/c0/0.png")
    assert count("b") == 1
    assert count("c", "--seed_everything", 1) == whole  # other random weights
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-9])
    assert count("d") == whole


def test_classes_that_nothing_tells_apart_get_a_verdict(tmp_path, embedded):
    args = ["--data.train", photos(tmp_path / "photos", [30] * 5, strength=0), "--output", tmp_path / "a"]
    assert ltood_in_process("train", *FROZEN, *args) == 0
    assert results(tmp_path / "a")["verdict"].startswith("Nothing here tells known images from unknown ones")


def test_test_images_choose_nothing(tmp_path, embedded):
    photos(tmp_path / "photos/train", [20, 12, 8])
    for name, strength in (("a", 0.7), ("b", 0.1)):
        args = [
            "--data.train",
            tmp_path / "photos/train",
            "--data.test",
            photos(tmp_path / name / "test", [5] * 3, strength),
        ]
        args += ["--data.ood", f"{{x: {photos(tmp_path / name / 'ood', [9], strength, first=6)}}}"]
        assert ltood_in_process("train", *FROZEN, *args, "--output", tmp_path / name / "run") == 0
    a, b = (results(tmp_path / name / "run") for name in "ab")
    assert a["default_detector"] == b["default_detector"] and a["accuracy"] != b["accuracy"]
    for label, record in a["detectors"].items():
        assert record["estimate"] == b["detectors"][label]["estimate"]
        assert record["threshold"]["value"] == b["detectors"][label]["threshold"]["value"]


def test_a_wide_image_keeps_its_edges():
    preprocessing = ltood.methods.Frozen("narrow", 72, pretrained=False).preprocessing_at(72)
    wide = Image.new("RGB", (400, 40))
    wide.paste("white", (0, 0, 20, 40))
    assert preprocessing.crop(wide)[:, 0].min() == 255


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
def test_two_processes_give_one_processs_model(tmp_path, monkeypatch):
    args = [*FROZEN, "--data.train", photos(tmp_path / "photos", [20, 11, 6])]
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path / "two_cache"))
    status, output = python("train.py", *args, "--trainer.devices", 2, "--output", tmp_path / "two")
    assert status == 0, output
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path / "one_cache"))
    assert ltood_in_process("train", *args, "--output", tmp_path / "one") == 0
    one, two = (ltood.load_classifier(tmp_path / name).head.linear.weight for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=0, atol=0.02 * float(one.detach().abs().max()))
    assert results(tmp_path / "two")["cost"]["devices"] == 2


def test_the_head_is_scikit_learns_logistic_regression_less_the_prior():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [60, 25, 15])
    features = rng.normal(size=(3, 6))[labels] + rng.normal(size=(100, 6))
    weight, bias = fit_probe(torch.tensor(features).float(), torch.tensor(labels), 3, tau=1, decay=0.01)
    theirs = LogisticRegression(C=1 / (2 * 0.01 * 100), tol=1e-8).fit(features, labels)
    np.testing.assert_allclose(weight, theirs.coef_, atol=0.01)
    expected = theirs.intercept_ - np.log([0.6, 0.25, 0.15])
    np.testing.assert_allclose(bias - bias.mean(), expected - expected.mean(), atol=0.02)


def test_the_preferred_detector_gives_way_only_to_a_clear_lead():
    def chosen(**others):
        evidence = {"msp": ([80, 85, 90, 75, 80], 99)} | others
        evidence = {k: default_detector.evidence_on_folds(np.array(v, float), far) for k, (v, far) in evidence.items()}
        return default_detector.choose(list(evidence), evidence, is_frozen=True)[0]

    assert chosen(steady=([85, 90, 94, 81, 85], 99)) == "steady"
    assert chosen(lucky=([99, 75, 99, 70, 92], 99)) == "msp"
    assert chosen(far_ahead=([99, 99, 85, 99, 99], 99)) == "far_ahead"
    assert chosen(blind_to_far=([85, 90, 94, 81, 85], 60)) == "msp"


def test_the_spread_on_ood_val_is_that_of_the_estimate_over_new_samples():
    rng = np.random.default_rng(0)
    estimates = [
        default_detector.evidence_on_ood_val(
            rng.normal(size=80), [rng.normal(1, size=30), rng.normal(2, size=50)], None
        ).estimate()
        for _ in range(400)
    ]
    assert np.mean([e["spread"] for e in estimates]) == pytest.approx(np.std([e["auroc"] for e in estimates]), rel=0.1)


def test_with_no_test_set_new_known_images_are_no_outliers(tmp_path, embedded):
    """Fewer training images make every distance longer, so both sides must be scored by the folds' models."""
    train = photos(tmp_path / "photos", [10] * 5, 0.3)
    args = [*FROZEN, "--data.train", train, "--detectors", "[hpm]"]
    same = photos(tmp_path / "same", [40] * 5, 0.3)
    assert ltood_in_process("train", *args, "--data.ood", f"{{same: {same}}}", "--output", tmp_path / "a") == 0
    assert ltood_in_process("train", *args, "--output", tmp_path / "b") == 0
    assert ltood_in_process("extend", tmp_path / "b", "--data.ood.same", same) == 0
    a, b = (results(tmp_path / name)["detectors"]["hpm"]["mean"] for name in "ab")
    assert a["auroc"] == pytest.approx(50, abs=9) and b == pytest.approx(a)


def test_groups_that_leave_little_to_hold_out_are_refused_before_the_work(tmp_path, embedded, capsys):
    files = sorted(photos(tmp_path / "photos", [9, 8, 4]).glob("*/*"))
    rows = [
        f"{file},{file.parent.name},{file.stem if file.parent.name == 'c2' else file.parent.name}" for file in files
    ]
    (tmp_path / "a.csv").write_text("path,label,group\n" + "\n".join(rows))
    assert ltood_in_process("train", *FROZEN, "--data.train", tmp_path / "a.csv", "--output", tmp_path / "a") == 2
    assert "17 of its 21 images" in capsys.readouterr().err and not embedded


@pytest.mark.slow
@pytest.mark.parametrize(("tolerated", "size"), [(1, 112), (-1, 224)])
def test_tiny_images_get_the_size_that_the_trial_chose(tmp_path, monkeypatch, tolerated, size):
    monkeypatch.setattr(frozen, "TRIAL_IMAGES", 10)
    monkeypatch.setattr(frozen, "TOLERATED_LOSS", tolerated)
    args = ["--config", "frozen", "--data.train", photos(tmp_path / "photos", [12, 10]), "--detectors", "[msp]"]
    args += ["--trainer.accelerator", "cpu", "--wandb.mode", "disabled", "--output", tmp_path / "a"]
    assert ltood_in_process("train", *args) == 0
    assert torch.load(tmp_path / "a/model.ckpt", weights_only=True)["ltood"]["preprocessing"]["size"] == size
    assert ltood_in_process("predict", tmp_path / "a", tmp_path / "photos/c1", "--output", tmp_path / "a.csv") == 0
    assert (tmp_path / "a.csv").read_text().count(",c1,") == 10
