"""Later steps read what a run recorded, and whatever they report is what `predict` gets."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ltood
from ltood.methods import PCERM
from tests.pipeline.digits import FROZEN, QUIET, TRAINED, accuracy_of, photos, put, recorded

pytestmark = pytest.mark.usefixtures("no_report")


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed(when):
    """In the training's seventh step, or once the model has been saved."""

    def loss(self, batch, real=PCERM.loss):
        if self.global_step == 6:
            raise Killed
        return real(self, batch)

    def die(*args):
        raise Killed

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        if when == "training":
            patch.setattr(PCERM, "loss", loss)
        patch.setattr("ltood.pipeline.finish.extract", die)
        yield


def add_photos(folder):
    for label in range(4):
        put(folder, label, slice(150, 152))


def test_new_photos_change_neither_the_split_nor_the_figures(tmp_path):
    folder = photos(tmp_path / "photos")
    run = ltood.train(TRAINED, data={"train": folder}, output=tmp_path / "a", save_features=False)
    add_photos(folder)
    shutil.copytree(photos(tmp_path / "more", start=100) / "a", folder / "aa")
    next(folder.glob("b/*")).rename(folder / "b/renamed.png")
    Image.open(old := next(folder.glob("a/*"))).save(old.with_suffix(".bmp"))
    old.unlink()
    again = ltood.evaluate(run, QUIET, output=tmp_path / "b")
    assert again.results["data"] == run.results["data"] and again.results["accuracy"] == run.results["accuracy"]
    ltood.extend(run, detectors=[{"name": "hpm", "label": "twin"}])
    assert run.results["detectors"]["twin"]["threshold"] == run.results["detectors"]["hpm"]["threshold"]


def test_a_change_to_the_held_out_images_is_said(tmp_path, capsys):
    run = ltood.train(TRAINED, data={"train": photos(tmp_path / "photos")}, output=tmp_path / "a")
    gone, moved, *others = map(Path, recorded(run, "val"))
    gone.unlink()
    moved = moved.rename(tmp_path / "photos" / ("b" if moved.parent.name == "a" else "a") / "moved.png")
    again = ltood.evaluate(run, QUIET, output=tmp_path / "b")
    assert f"2 of the {len(others) + 2} that were held out are gone" in capsys.readouterr().err
    assert again.results["accuracy"]["all"] == pytest.approx(accuracy_of(run, [moved, *others]))


def test_a_resume_keeps_its_images_when_others_are_added(tmp_path):
    options = {"data": {"train": photos(tmp_path / "photos")}, "checkpoint_seconds": 0}
    whole = ltood.train(TRAINED, **options, output=tmp_path / "whole")
    with killed("training"):
        ltood.train(TRAINED, **options, output=tmp_path / "broken")
    add_photos(tmp_path / "photos")
    assert ltood.train(TRAINED, **options, output=tmp_path / "broken").results["model_id"] == whole.results["model_id"]


@pytest.mark.parametrize(
    ("configs", "when"), [([TRAINED], "training"), ([TRAINED], "evaluation"), (FROZEN, "evaluation")]
)
def test_a_resume_after_a_corrected_label_is_refused(configs, when, tmp_path):
    options = {"data": {"train": photos(tmp_path / "photos")}, "checkpoint_seconds": 0, "output": tmp_path / "run"}
    with killed(when):
        ltood.train(*configs, **options)
    for file in list(tmp_path.glob("photos/a/*"))[:15]:
        file.rename(tmp_path / "photos/b" / file.name)
    with pytest.raises(ltood.InputError, match=r"have another label, such as .*photos/b/"):
        ltood.train(*configs, **options)


def test_on_other_images_the_stored_head_is_measured(tmp_path):
    run = ltood.train(*FROZEN, data={"train": photos(tmp_path / "photos")}, output=tmp_path / "a")
    other = photos(tmp_path / "other", (25,) * 4, start=60, change=lambda pixels: 255 - pixels)
    shutil.copy(trained := next(tmp_path.glob("photos/a/*")), other / "a")
    found = ltood.evaluate(run, QUIET, data={"train": other}, output=tmp_path / "b").results
    new = [file for file in other.glob("*/*") if file.name != trained.name]
    assert found["data"]["sizes"]["test"] == 100 and found["accuracy"]["all"] == pytest.approx(accuracy_of(run, new))
    assert found["accuracy"]["all"] < run.results["accuracy"]["all"] - 20
    assert found["data"]["class_counts"] == [40, 30, 20, 10]


def test_images_that_a_model_was_trained_on_are_never_measured(tmp_path):
    run = ltood.train(TRAINED, data={"train": photos(tmp_path / "photos")}, output=tmp_path / "a")
    other, test = photos(tmp_path / "other", start=50), photos(tmp_path / "test", (10,) * 4, start=100)
    for file in map(Path, recorded(run, "train")[:7]):
        shutil.copy(file, test / file.parent.name)
    found = ltood.evaluate(run, QUIET, data={"train": other, "test": test}, output=tmp_path / "b").results
    assert found["data"]["left_out"] == {"test": {"train": 7}} and found["data"]["sizes"]["test"] == 40
    with pytest.raises(ltood.InputError, match=r"data\.test: the model was trained on \d+ of its 100 images"):
        ltood.evaluate(run, QUIET, data={"train": other, "test": tmp_path / "photos"}, output=tmp_path / "c")
    with pytest.raises(ltood.InputError, match=r"not what the model was trained on.*Give data\.val or data\.test"):
        ltood.evaluate(run, QUIET, data={"train": other}, output=tmp_path / "d")


def test_a_tiny_set_is_told_what_it_can_be_promised(tmp_path):
    options = {"data": {"train": photos(tmp_path / "photos", (5, 4))}}
    found = ltood.train(*FROZEN, **options, output=tmp_path / "a").results
    assert found["calibration"]["images"] == 9 and found["detectors"]["hpm"]["threshold"]["keep"] == 90
    assert any("keeps 90%" in warning for warning in found["warnings"])
    with pytest.raises(ltood.InputError, match="takes 19 held-out images, and there are 9"):
        ltood.train(*FROZEN, **options, keep=95, output=tmp_path / "b")


def test_what_cannot_fit_in_memory_is_refused_before_any_image_is_embedded(tmp_path, monkeypatch, embedded):
    monkeypatch.setattr("ltood.pipeline.checks.memory_limit", lambda: 10_000)
    with pytest.raises(ltood.InputError, match="GB of memory"):
        ltood.train(*FROZEN, data={"train": photos(tmp_path / "photos")}, output=tmp_path / "a")
    assert not embedded


def edit(folder, rng):
    file = rng.choice(sorted(folder.glob("*/*")))
    kind = rng.choice(["add", "add", "rename", "remove", "relabel", "invert"])
    if kind == "add":
        start = int(rng.integers(60, 150))
        put(folder, int(rng.integers(4)), slice(start, start + 3))
    elif kind == "remove":
        file.unlink()
    elif kind == "invert":
        Image.fromarray(255 - np.asarray(Image.open(file))).save(file)
    else:
        file.rename(folder / (file.parent.name if kind == "rename" else rng.choice(list("abcd"))) / f"x{file.name}")


def pixels_of(files):
    return {Image.open(file).tobytes() for file in files}


@pytest.mark.parametrize("seed", range(10))
def test_any_sequence_ends_in_a_refusal_or_in_figures_that_predict_reproduces(seed, tmp_path):
    """The test keeps its own account of the images that each model was trained on, from the files at that time."""
    rng = np.random.default_rng(seed)
    folder, configs = photos(tmp_path / "photos"), [FROZEN, [TRAINED]][seed % 2]
    has_test = seed % 4 < 2 and configs is FROZEN
    data = {"train": folder, "test": photos(tmp_path / "test", (12,) * 4, start=160) if has_test else None}
    options = {"data": data, "checkpoint_seconds": 0, "save_features": bool(rng.integers(2))}
    trained = None

    def train():
        nonlocal trained
        with pytest.MonkeyPatch.context() as patch:
            real = ltood.methods.engine.learner.Learner.meet

            def meet(self, splits, *args):
                nonlocal trained
                trained = trained or pixels_of(map(splits.train.name, range(len(splits.train))))
                real(self, splits, *args)

            patch.setattr(ltood.methods.engine.learner.Learner, "meet", meet)
            return ltood.train(*configs, **options, output=tmp_path / "run")

    def check(run):
        found = run.results
        if found["data"]["tested_on"] == "cross-validation":
            unseen = [file for file in recorded(run, "train") if not pixels_of([file]) <= trained]
            if unseen:  # the head is not these images' own, so it must be the one that is measured
                assert found["data"]["sizes"]["test"] <= len(unseen)
            else:
                assert pixels_of(recorded(run, "train")) == trained
            return
        files = recorded(run, "test" if has_test else "val")
        assert not pixels_of(files) & trained
        assert found["accuracy"]["all"] == pytest.approx(accuracy_of(run, files))
        answers = [answer.score for answer in ltood.Predictor(run)(files)]
        np.testing.assert_allclose(
            answers, np.load(run.path / "scores.npz")[f"scores/{found['default_detector']}/test"], 1e-3, 1e-3
        )

    if rng.random() < 0.6:
        with killed(rng.choice(["training", "evaluation"])):
            train()
        edit(folder, rng)
    try:
        check(run := train())
    except ltood.InputError as error:
        assert "changed since this run began" in str(error)
        return
    for step in range(3):
        edit(folder, rng)
        try:
            if rng.random() < 0.5:
                check(ltood.evaluate(run, QUIET, output=tmp_path / f"again{step}"))
            else:
                [run] = ltood.extend(run, detectors=[{"name": "hpm", "label": f"twin{step}"}])
                twin, first = (run.results["detectors"][label] for label in (f"twin{step}", "hpm"))
                assert twin["threshold"]["value"] == pytest.approx(first["threshold"]["value"], rel=1e-4)
        except ltood.InputError as error:
            assert any(words in str(error) for words in ("gone, edited or", "was trained on", "too few different"))
