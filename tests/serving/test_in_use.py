"""What keeps a classifier right in use: suspects, an error budget, drift, resuming, and two runs compared."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import ltood
from ltood.data.decoding.decode import decode
from ltood.errors import InputError
from ltood.features.label_noise import judge_labels
from ltood.metrics.budget import threshold_for_error
from ltood.reporting.tables import changes
from ltood.run.folder import RunFolder
from ltood.serving import drift, resizing
from ltood.serving.read_image import read_image
from tests.methods.test_frozen import FROZEN, photos
from tests.support import ROOT, ltood_in_process, noise, results

FLIPPED = {"c0/0.png": "c1", "c0/1.png": "c2", "c1/2.png": "c0"}


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@pytest.fixture(scope="module")
def dirty(tmp_path_factory):
    """A folder with three wrong labels and three junk images, its test set, and the run `old` on them."""
    root = tmp_path_factory.mktemp("in_use")
    train, test = photos(root / "train", [60, 40, 20, 3]), photos(root / "test", [10] * 4)
    for file, label in FLIPPED.items():
        (train / file).rename(train / label / f"was_{file.replace('/', '_')}")
    Image.new("RGB", (90, 50)).save(train / "c1/=black.png")
    Image.new("RGB", (90, 50)).save(train / "c2/black.png")
    noise(0, 50, 90).save(train / "c0/static.png")
    assert ltood_in_process("train", *FROZEN, "--data.train", train, "--data.test", test, "--output", root / "old") == 0
    return root


def test_wrong_labels_and_junk_come_first_and_a_rare_class_is_not_suspect(dirty):
    rows = rows_of(dirty / "old/suspects.csv")
    assert list(rows[0]) == ["file", "label", "suggested", "reason"]
    assert {row["reason"] for row in rows[:3]} == {"a blank image", "nothing but noise"}
    assert {(row["label"], row["suggested"]) for row in rows[3:6]} == {(v, k[:2]) for k, v in FLIPPED.items()}
    assert all("was_" in row["file"] for row in rows[3:6]) and "c3" not in {row["label"] for row in rows}
    assert results(dirty / "old")["accuracy"]["all"] == 100 and results(dirty / "old")["data"]["sizes"]["train"] == 123
    first_screen = (dirty / "old/report.html").read_text().partition("<main>")[2].partition("<details>")[0]
    assert "Look at the first 6 images in suspects.csv" in first_screen and first_screen.count("<img") == len(rows)
    assert not [word for word in ("AUROC", "OOD", "-shot", "guarded") if word in first_screen.partition("<img")[0]]


def test_listed_images_are_left_out_and_the_report_compares_the_two_runs(dirty, tmp_path, capsys):
    lines = (dirty / "old/suspects.csv").read_text().splitlines()[:7]
    (listed := tmp_path / "bad.csv").write_text("\ufeffChecked\r\n\r\n" + "\r\n".join(lines).replace(",", ";"))
    train = shutil.copytree(dirty / "train", tmp_path / "train")
    listed.write_text(listed.read_text().replace(str(dirty), "."))
    photos(train, [12], first=4)
    args = [*FROZEN, "--data.train", train, "--data.test", dirty / "test", "--data.exclude", listed]
    assert ltood_in_process("train", *args, "--output", tmp_path / "new") == 0
    assert results(tmp_path / "new")["data"]["class_counts"] == [58, 39, 20, 3, 12]

    capsys.readouterr()
    assert ltood_in_process("report", dirty / "old", tmp_path / "new", "--output", tmp_path / "both.html") == 0
    said = capsys.readouterr().out
    assert "On 40 images that both were tested on" in said and "has c4," in said and "59 → 58" in said
    assert "59 → 58" in (tmp_path / "both.html").read_text()

    for line, cause in (("c0/nowhere.png", "is no image of"), ("5.png", "fits several images")):
        listed.write_text(f"c0/7.png\n{line}\n")
        assert ltood_in_process("train", *args, "--output", tmp_path / "refused") == 2
        assert f"line 2: '{line}' {cause}" in capsys.readouterr().err


def test_a_renamed_class_is_no_gain(dirty, tmp_path):
    for name in ("train", "test"):
        (shutil.copytree(dirty / name, tmp_path / name) / "c2").rename(tmp_path / name / "renamed")
    args = [*FROZEN, "--data.train", tmp_path, "--model.tau", 0.9, "--detectors", "[msp]", "--output", tmp_path / "new"]
    assert ltood_in_process("train", *args) == 0
    said = " ".join(changes.between(RunFolder(dirty / "old"), RunFolder(tmp_path / "new")).sentences)
    assert "has c2, so" in said and "has renamed, so" in said and "On 30 images" in said and "0 became right" in said


@pytest.mark.parametrize("flips", [0, 20])
def test_only_wrong_labels_are_distrusted(flips):
    rng = np.random.default_rng(flips)
    labels = np.repeat(np.arange(6), [200, 100, 50, 30, 16, 4])
    vectors = torch.tensor(0.7 * rng.normal(size=(6, 64))[labels] + rng.normal(size=(400, 64))).float()
    wrong = rng.choice(390, flips, replace=False)
    labels[wrong] = (labels[wrong] + rng.integers(1, 6, flips)) % 6
    distrusted = set(np.flatnonzero(~judge_labels(vectors, torch.tensor(labels)).trusted))
    assert len(distrusted ^ set(wrong)) <= flips / 10


def test_a_rare_class_that_resembles_a_common_one_keeps_its_labels():
    vectors = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    vectors[60:62, 0] += 8  # the other two of its four images look like the common class
    assert judge_labels(vectors, torch.tensor([0] * 60 + [1] * 4)).trusted[60:].all()


@pytest.mark.parametrize("budget", [2, 5])
def test_an_error_budget_is_kept_with_its_confidence_for_either_mix_of_classes(budget):
    """A score is uniform, and an image is wrong with the chance `slope * score ** 2`, so the true errors are known."""
    rng, slopes, sizes = np.random.default_rng(0), np.array([0.05, 0.15, 0.5]), np.array([900, 400, 200])
    labels, errors = np.repeat(np.arange(3), sizes), []
    for _ in range(150):
        scores = rng.random(len(labels))
        try:
            value = threshold_for_error(scores, labels, rng.random(len(labels)) < slopes[labels] * scores**2, budget, 1)
        except InputError:
            value = 0
        errors.append(100 * slopes.mean() * value**2 / 3)  # equally common classes are the worse mix here
    assert np.mean(np.array(errors) > budget) <= 0.1 and np.median(errors) > budget / 8


def test_a_budget_that_the_images_cannot_promise_is_refused_with_one_that_they_can(run, tmp_path, capsys):
    args = [run, "digits:test", "--output", tmp_path / "p.csv", "--summary", tmp_path / "s.json"]
    assert ltood_in_process("predict", *args, "--max_error", 0.5) == 2
    least = capsys.readouterr().err.partition("they can promise is ")[2].partition("%")[0]
    assert ltood_in_process("predict", *args, "--max_error", least) == 0
    assert f"With 90% confidence at most {least}%" in capsys.readouterr().out
    point = json.loads((tmp_path / "s.json").read_text())["threshold"]
    assert point["error"] <= point["max_error"] and point["value"] <= ltood.Predictor(run).operating_point["value"]


def test_halves_of_one_set_raise_few_false_alarms_and_a_shift_is_noticed():
    rng, names = np.random.default_rng(0), list("abcdefghijkl")

    def changed(shift=0.0, favoured=None):
        shares = 0.7 ** np.arange(12)
        reference = drift.Answers("", rng.normal(size=200), rng.choice(12, 200, p=shares / shares.sum()))
        shares[favoured or 0] += bool(favoured)
        batch = drift.Answers("", rng.normal(shift, size=200), rng.choice(12, 200, p=shares / shares.sum()))
        return drift.compare(batch, reference, 1.645, names)

    assert np.mean([changed()["changed"] for _ in range(200)]) <= 0.05
    assert "look less familiar" in changed(shift=0.6)["sentence"] and "look more" in changed(shift=-0.6)["sentence"]
    assert "most of all f" in changed(favoured=5)["sentence"]


def test_predict_compares_with_an_earlier_table_of_the_same_model(dirty, run, tmp_path):
    old, first = dirty / "old", tmp_path / "first.csv"
    assert not ltood.predict(old, dirty / "train", output=first).drift["changed"]
    assert {row["model"] for row in rows_of(first)} == {f"old {results(old)['model_id'][:8]} guarded_odds"}
    first.write_text("\ufeffMonday\n" + first.read_text().replace(",", ";").replace(".", ",").replace("score", "Score"))
    faded = photos(tmp_path / "faded", [20, 13, 7], strength=0.1)
    ltood.predict(old, faded, output=tmp_path / "second.csv", reference=first, summary=tmp_path / "summary.json")
    found = json.loads((tmp_path / "summary.json").read_text())["drift"]
    assert found["changed"] and found["scores_moved"] and found["reference_images"] == 126
    with pytest.raises(InputError, match="do not compare"):
        ltood.predict(run, faded, output=tmp_path / "third.csv", reference=first)


def test_a_stopped_predict_goes_on_and_answers_an_edited_image_anew(dirty, tmp_path, monkeypatch):
    images, answer, counts = shutil.copytree(dirty / "test", tmp_path / "images"), ltood.Predictor.answer, []

    def counting(self, crops):
        if counts == [12, 12]:
            counts.append(0)
            raise KeyboardInterrupt
        counts.append(len(crops))
        return answer(self, crops)

    monkeypatch.setattr(ltood.Predictor, "answer", counting)
    with pytest.raises(KeyboardInterrupt):
        ltood.predict(dirty / "old", images, output=tmp_path / "p.csv")
    [journal] = tmp_path.glob(".p.csv.*")
    journal.write_bytes(journal.read_bytes()[:-5])
    noise(1).save(images / "c0/0.png")
    ltood.predict(dirty / "old", images, output=tmp_path / "p.csv")
    assert sum(counts[3:]) == 40 - 24 + 2 and not journal.exists()
    ltood.predict(dirty / "old", images, output=tmp_path / "whole.csv")
    for resumed, whole in zip(rows_of(tmp_path / "p.csv"), rows_of(tmp_path / "whole.csv"), strict=True):
        assert float(resumed.pop("score")) == pytest.approx(float(whole.pop("score")), abs=1e-3)
        assert [resumed[key] for key in ("file", "class", "decision")] == [
            whole[key] for key in ("file", "class", "decision")
        ]


@pytest.mark.parametrize("seed", range(24))
def test_the_exported_resizing_is_pillows_to_the_last_bit(seed):
    rng = np.random.default_rng(seed)
    size, image = int(rng.integers(8, 70)), noise(seed, *rng.integers(60, 900, 2) // rng.choice([1, 9]))
    options = {"interpolation": resizing.FILTERS[seed % 2], "squash": seed % 3 == 0, "round_down": seed % 5 == 0}
    preprocessing = ltood.Preprocessing(size, size + int(rng.integers(12)), **options)
    expected = torch.tensor(preprocessing.crop(image)).permute(2, 0, 1)[None]
    assert torch.equal(
        resizing.cropped(torch.tensor(np.asarray(image)).permute(2, 0, 1)[None], preprocessing), expected
    )
    assert torch.equal(resizing.cropped(expected, preprocessing), expected)


@pytest.mark.parametrize("bits", [None, 10, 12, 16])
def test_the_guides_code_reads_files_as_predict_does(bits, tmp_path):
    guide = (ROOT / "docs/in-use.md").read_text()
    assert (ROOT / "ltood/serving/read_image.py").read_text().partition("\n\n\n")[2] in guide
    deep = Image.fromarray(np.random.default_rng(0).integers(4096, size=(9, 7), dtype=np.uint16))
    faint = noise(0).convert("RGBA")
    faint.putalpha(noise(1).convert("L"))
    images = {
        "a.png": deep,
        "b.tif": deep,
        "c.png": faint,
        "d.png": faint.convert("LA"),
        "e.gif": noise(2).convert("P"),
    }
    for name, image in (images | {"f.jpg": noise(3).convert("CMYK"), "g.webp": faint, "h.tif": noise(4)}).items():
        image.save(tmp_path / name)
        expected = np.asarray(decode(tmp_path / name, name, bits=bits))
        assert np.array_equal(read_image(str(tmp_path / name), bits)[0].transpose(1, 2, 0), expected), name
