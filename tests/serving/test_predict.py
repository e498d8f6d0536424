import csv
import itertools
import os
import re
import shlex
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from PIL import Image

import ltood
from ltood.api.predict import predict
from ltood.data.sources.standard import read_standard
from ltood.run.folder import RunFolder
from tests.support import ROOT, TINY, ltood_in_process, noise, results


def rows(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def test_predictions_repeat_the_runs_scores_and_unreadable_files_lose_no_row(run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = read_standard("digits", "test", tmp_path)
    (tmp_path / "new").mkdir()
    for i in range(len(test)):
        test.open(i).save(f"new/{i:03}.png")
    (tmp_path / "new/100a.JPG").write_text("not an image")
    noise(0).save("=cmd.png")
    assert ltood_in_process("predict", run, "new", "=cmd.png", "gone.png", "--output", "out.csv") == 1
    out, err = capsys.readouterr()
    assert "100a.JPG: not an image" in err and "gone.png: No such file" in err and "few-shot" in out
    found = rows(tmp_path / "out.csv")
    assert [row["decision"] for row in (found.pop(), found.pop(101))] == ["unreadable"] * 2
    assert (last := found.pop())["file"] == "'=cmd.png" and last["decision"] == "reject"

    record = results(run)
    scores = RunFolder(run).scores[default := record["default_detector"]]
    np.testing.assert_allclose([float(row["score"]) for row in found], scores.test, atol=1e-3)
    right = np.array([int(row["class"]) for row in found]) == test.labels
    assert 100 * right.mean() == pytest.approx(record["accuracy"]["all"])
    rejected = 100 * np.mean([row["decision"] == "reject" for row in found])
    assert rejected == pytest.approx(record["detectors"][default]["threshold"]["id_rejected"]["all"])


def test_predict_takes_the_sources_that_train_takes(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = read_standard("digits", "test", tmp_path)
    pictures = [test.open(i) for i in range(6)]
    (tmp_path / "shards").mkdir()
    with zipfile.ZipFile("all.zip", "w") as zipped, tarfile.open("shards/0.tar", "w") as shard:
        for i, picture in enumerate(pictures):
            picture.save(f"{i}.png")
            zipped.write(f"{i}.png")
            shard.add(f"{i}.png")
    np.save("all.npy", np.stack(pictures))
    (tmp_path / "all.csv").write_text(
        "file,split\n" + "".join(f"{i}.png,{['train', 'test'][i > 2]}\n" for i in range(6))
    )
    predictor = ltood.Predictor(run)
    expected = [answer.score for answer in predictor(pictures)]
    for source in (
        "all.zip",
        "shards",
        "all.npy",
        "all.csv",
        "{path: all.csv, image_column: file}",
        {"path": "all.csv"},
    ):
        assert [answer.score for answer in predictor(source)] == pytest.approx(expected, abs=1e-4), source
    assert len(list(predictor("digits:test"))) == len(test)

    predict(run, "all.csv", output="out.csv")
    with pytest.raises(ltood.InputError, match="is an input of this command"):
        predict(run, "out.csv", output="out.csv")


def test_the_threshold_keeps_the_chosen_share_of_val(run):
    val = read_standard("digits", "val", run)
    answers = ltood.Predictor(run, "hpm", keep=80)(val.open(i) for i in range(len(val)))
    accepted = np.array([answer.accepted for answer in answers])
    is_rare = val.labels >= 5  # the two smallest classes, which have 60 images between them
    assert min(accepted.mean(), accepted[is_rare].mean()) == pytest.approx(0.8, abs=0.02)


def test_it_streams(run):
    endless = (noise(i) for i in itertools.count())
    assert len(list(itertools.islice(ltood.Predictor(run)(endless), 300))) == 300


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_output_replaces_anything_but_its_own_kind(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run")
    noise(0).save("a.png")
    (tmp_path / "labels.csv").write_text("file,class\na.png,cat\n")
    (tmp_path / "annotated.csv").write_text("file,class,score,decision,error,confidence,p_value,mine\n")
    (tmp_path / "link.csv").symlink_to("labels.csv")
    (tmp_path / "plugin.py").write_text("import ltood\n")
    before = contents(tmp_path)
    taken = ["a.png", "labels.csv", "annotated.csv", "link.csv", "plugin.py", "run", "run/results.json"]
    pages = [["new.csv", "--page", "run/report.html"], ["new.html", "--page", tmp_path / "new.html"]]
    for output in [*([name] for name in taken), *pages]:
        assert ltood_in_process("predict", "run", "a.png", "--output", *output) == 2
        assert re.search("so it stays|must be two files", capsys.readouterr().err)
    assert contents(tmp_path) == before


def test_earlier_outputs_and_empty_files_are_replaced(run, tmp_path):
    noise(0).save(image := tmp_path / "a.png")
    outputs = {"output": tmp_path / "out.csv", "page": tmp_path / "page.html"}
    for file in outputs.values():
        file.touch()
    assert predict(run, image, **outputs)[:3] == (0, 1, 0)
    assert predict(run, [image, image, tmp_path / "gone.png"], **outputs)[:3] == (0, 2, 1)
    assert len(rows(outputs["output"])) == 3 and "2 of 2 images" in outputs["page"].read_text()


def test_predictions_that_the_run_took_as_its_labels_stay(run, tmp_path):
    noise(0).save(tmp_path / "a.png")
    predict(run, tmp_path / "a.png", output=tmp_path / "corrected.csv")
    folder = RunFolder(shutil.copytree(run, tmp_path / "run"))
    config = folder.read_config()
    config["data"] |= {"root": str(tmp_path), "train": {"path": "corrected.csv"}}
    folder.write_config(config)
    with pytest.raises(ltood.InputError, match=r"corrected\.csv is the run's data\.train"):
        predict(folder.path, tmp_path / "a.png", output=tmp_path / "corrected.csv")


def test_a_keep_that_the_held_out_images_cannot_support_is_refused(run, tmp_path, capsys):
    """210 held-out images promise 210 / 211, or 99.526%."""
    assert ltood.Predictor(run, keep=99.52).operating_point["keep"] == 99.52
    with pytest.raises(ltood.InputError, match=r"at most 99\.52"):
        ltood.Predictor(run, keep=99.53)
    for command, *args in (
        ["predict", "a.png", "--output", tmp_path / "p.csv"],
        ["export", "--output", tmp_path / "m.pt2"],
    ):
        assert ltood_in_process(command, run, *args, "--keep", 99.9) == 2
        assert "takes 999 held-out images" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_run_folder_is_used_as_it_is_and_its_own_keep_is_never_refused(run):
    folder = RunFolder(run)
    folder.results["detectors"]["energy"]["threshold"]["keep"] = 99.9  # in memory only
    for keep in (None, 99.9):
        assert ltood.Predictor(folder, "energy", keep).operating_point["keep"] == 99.9


@pytest.fixture
def weights():
    """Fetch the guide's weights with the hub's own client, so that no fault of ltood's can cause a skip."""
    for model in ("timm/vit_small_patch14_dinov2.lvd142m", "timm/resnet18.a1_in1k"):
        try:
            hf_hub_download(model, "model.safetensors")
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            pytest.skip(f"Hugging Face's own client cannot get {model} ({type(error).__name__})")


@pytest.mark.slow
def test_the_guide_to_ones_own_images(weights, tmp_path, monkeypatch, capsys):
    """Its commands as written, but short and small."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    colours, seeds = {"red fox": (220, 60, 20), "écureuil": (30, 200, 60), "otter": (30, 40, 220)}, itertools.count()

    def fill(folder, colour, count):
        os.makedirs(folder)
        for i in range(count):
            picture = noise(next(seeds), 6, 8).resize((110 - i, 70 + i))
            picture = Image.blend(picture, Image.new("RGB", picture.size, colour), 0.7)
            mode, suffix = [("RGB", "JPG"), ("RGBA", "png"), ("CMYK", "jpeg"), ("P", "gif")][i % 4]
            picture.convert(mode).save(f"{folder}/{i}.{suffix}")
        open(f"{folder}/.DS_Store", "w").close()

    for (name, colour), count in zip(colours.items(), (36, 20, 10), strict=True):
        fill(f"photos/train/{name}", colour, count)
        fill(f"photos/val/{name}", colour, 8)
        if name != "otter":
            fill(f"photos/test/{name}", colour, 4)
    fill("photos/ood", (128, 128, 128), 4)
    shutil.copytree("photos/test/écureuil", "new_photos")
    shutil.copy("new_photos/0.JPG", "photo.jpg")
    guide = (ROOT / "docs/your-images.md").read_text()
    commands = [shlex.split(line)[1:] for line in re.findall(r"^ *ltood .*", guide, re.M)]
    assert [command[0] for command in commands] == ["doctor", "train", "train", "predict", "export", "train"]
    for command in commands:
        small = []
        if "frozen" in command:
            small = ["--model.image_size", 42]
        elif "adapt" in command:
            small = ["--model.image_size", 42, "--model.least_epoch", 60]
        elif "finetune" in command:
            small = ["--model.image_size", 72, "--trainer.max_epochs", 10, "--data.batch_size", 16]
        assert ltood_in_process(*command, *small) == 0
    assert {row["class"] for row in rows(tmp_path / "predictions.csv")} == {"écureuil"}
    for name in ("photos", "adapted", "finetuned"):
        found = results(tmp_path / "runs" / name)
        assert found["les"] is None and found["accuracy"]["all"] > 80  # the pretraining's cost is not known
    shutil.rmtree("photos")
    predicting, serving = re.findall(r"```python\n(.*?)```", guide + (ROOT / "docs/in-use.md").read_text(), re.S)
    capsys.readouterr()
    exec(predicting, {})
    assert capsys.readouterr().out.count("écureuil") == 4
    exec(serving, names := {})
    assert names["score"][0] == pytest.approx(float(rows(tmp_path / "predictions.csv")[0]["score"]), abs=1e-3)


def test_p_values_are_the_share_of_known_images_that_score_as_high(run):
    val, test = (read_standard("digits", role, run) for role in ("val", "test"))
    predictor = ltood.Predictor(run, "energy", keep=90)
    known = np.array([answer.score for answer in predictor(map(val.open, range(len(val))))])
    for answer in predictor(map(test.open, range(100))):
        overall, of_rare = (1 + (known >= answer.score).sum()) / 211, (known[val.labels >= 5] >= answer.score).mean()
        assert answer.p_value == pytest.approx(max(overall, of_rare))
        assert answer.accepted == (answer.p_value > 0.1)
    msp = next(ltood.Predictor(run, "msp")(test.open(0)))
    assert msp.confidence == pytest.approx(-msp.score)


def test_arrays_and_bytes_get_the_answers_of_their_files(run, tmp_path):
    noise(0).save(tmp_path / "a.png")
    array, predictor = np.array(noise(0)), ltood.Predictor(run)
    given = [(tmp_path / "a.png").read_bytes(), array, torch.tensor(array).permute(2, 0, 1), np.stack([array, array])]
    expected = next(predictor(tmp_path / "a.png")).score
    assert [answer.score for answer in predictor(given)] == pytest.approx([expected] * 5, rel=1e-4)
    assert [answer.score for answer in predictor(array)] == [expected]
    with open(tmp_path / "a.png", "rb") as upload:
        assert [answer.score for answer in predictor(upload)] == [expected]
    assert all(answer.error for answer in predictor([b"junk", array[..., :2] * 1e3, 7]))


@pytest.mark.parametrize("swapped", ["model.ckpt", "detectors/hpm.safetensors"])
def test_a_model_and_a_detector_that_do_not_belong_together_are_refused(run, tmp_path, swapped, no_report):
    other = ["--detectors", "[hpm]", "--seed_everything", 1, "--output", tmp_path / "other"]
    assert ltood_in_process("train", *TINY, *other) == 0
    shutil.copytree(run, tmp_path / "run")
    shutil.copy(tmp_path / "other" / swapped, tmp_path / "run" / swapped)
    with pytest.raises(ltood.InputError, match=f"{swapped} is not the"):
        ltood.Predictor(tmp_path / "run", "hpm")


def test_the_page_of_rejected_images_groups_a_new_class_and_keeps_names_as_text(run, tmp_path):
    (new := tmp_path / "new").mkdir()
    for i in range(6):
        Image.blend(Image.new("RGB", (24, 20), "white"), noise(i), 0.03).save(new / f"<b>white{i}.png")
    args = [run, new, "--detector", "hpm", "--output", tmp_path / "out.csv", "--page", tmp_path / "page.html"]
    assert ltood_in_process("predict", *args) == 0
    page = (tmp_path / "page.html").read_text()
    assert "6 of 6 images were rejected" in page and "Group 1: 6 images" in page
    assert page.count("<img ") == 12 and "<b>" not in page
    assert list(rows(tmp_path / "out.csv")[0]) == [
        "file",
        "class",
        "score",
        "decision",
        "error",
        "confidence",
        "p_value",
        "model",
    ]
