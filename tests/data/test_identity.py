"""Which image is this, whatever holds it? And what becomes of an image in two roles?"""

import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

import ltood
from ltood.data.duplicates import checks
from ltood.data.duplicates.identity import content_id
from ltood.data.images import ImageSet, Pixels
from ltood.data.module import Request
from tests.support import TINY, class_folders, ltood_in_process, noise, results

SMALL, LARGE = ltood.Preprocessing(8), ltood.Preprocessing(72)
KINDS = ("png", "bmp", "tiff", "webp", "rotated", "list", "csv", "parquet", "npy", "dataset")


class Pictures(torch.utils.data.Dataset):
    def __init__(self, arrays):
        self.arrays = arrays

    def __len__(self):
        return len(self.arrays)

    def __getitem__(self, index):
        return Image.fromarray(self.arrays[index]).convert("RGBA"), 0


def stored(arrays, kind, folder):
    """These images as a source of this kind."""
    folder.mkdir()
    if kind == "dataset":
        return Pictures(arrays)
    if kind == "npy":
        np.save(folder / "a.npy", np.stack(arrays))
        return str(folder / "a.npy")
    files = [folder / f"{i:02}.{kind if kind in ('bmp', 'tiff', 'webp') else 'png'}" for i in range(len(arrays))]
    for file, array in zip(files, arrays, strict=True):
        if kind == "rotated":
            (exif := Image.Exif())[0x0112] = 6
            Image.fromarray(array).transpose(Image.Transpose.ROTATE_90).save(file, exif=exif)
        else:
            Image.fromarray(array).save(file, lossless=True)
    if kind == "parquet":
        pq.write_table(pa.table({"image": [{"bytes": file.read_bytes()} for file in files]}), folder / "a.parquet")
        return str(folder / "a.parquet")
    if kind in ("list", "csv"):
        names = "\n".join(file.name for file in files)
        (table := folder / f"a.{'txt' if kind == 'list' else 'csv'}").write_text(
            names if kind == "list" else f"path\n{names}"
        )
        return str(table)
    return str(folder)


def labelled(arrays):
    return ImageSet.whole(Pixels("arrays", np.stack(arrays)), np.arange(len(arrays)) % 2)


@settings(max_examples=40)
@given(st.sampled_from(KINDS), st.sampled_from([SMALL, LARGE]), st.booleans(), st.sets(st.integers(0, 5), max_size=3))
def test_exactly_the_copies_leave_a_set_of_any_kind(kind, preprocessing, is_grey, copies):
    shape = (18, 9, 11) if is_grey else (18, 9, 11, 3)
    train, test, others = np.split(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), 3)
    others = [train[i] if i in copies else others[i] for i in range(6)]
    others.append(train[0].copy())
    others[-1][4, 5] ^= 1  # one bit of one pixel makes another image
    with tempfile.TemporaryDirectory() as scratch:
        data = ltood.LongTailData(
            train=labelled(train), test=labelled(test), ood={"x": stored(others, kind, Path(scratch, "x"))}
        )
        splits = data.splits_for(Request(preprocessing=preprocessing))
    assert splits.ood["x"].rows.tolist() == [i for i in range(7) if i not in copies]
    assert splits.left_out == ({"ood_x": {"train": len(copies)}} if copies else {})


@given(st.permutations(range(8)), st.permutations(range(3)))
def test_a_sets_id_follows_its_images_and_classes_not_their_order_or_numbers(order, numbers):
    digests, labels = np.arange(1, 9), np.array([0, 0, 0, 1, 1, 2, 2, 2])
    assert content_id(digests[order], np.array(numbers)[labels[order]]) == content_id(digests, labels)
    assert content_id(digests, np.roll(labels, 1)) != content_id(digests, labels)


def test_each_role_yields_to_those_before_it():
    pool = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    train, test, val, ood, ood_val, aux = (list(part) for part in np.split(pool, 6))
    sets = {
        "train": train,
        "test": [*test, train[0]],
        "val": [*val, train[1], test[0]],
        "aux": [*aux, ood[0], ood[1], test[1]],
    }
    data = ltood.LongTailData(
        **{role: labelled(arrays) for role, arrays in sets.items()},
        ood={"x": labelled([*ood, train[2], val[0]])},
        ood_val={"y": labelled([*ood_val, ood[2]])},
    )
    splits = data.splits_for(Request(preprocessing=SMALL, aux=slice(None)))
    assert {len(images) for images in splits.by_key().values()} == {10}
    assert splits.left_out == {
        "test": {"train": 1},
        "val": {"train": 1, "test": 1},
        "ood_x": {"train": 1, "val": 1},
        "ood_val_y": {"ood_x": 1},
        "aux": {"test": 1, "ood_x": 2},
    }


def test_sc_oods_own_id_images_stay_unless_they_were_trained_on():
    pool = list(np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8))
    mixed = ImageSet(
        Pixels("sc", np.stack([pool[0], pool[4], *pool[8:]])), np.arange(6), np.array([0, 0, *[-1] * 4]), keeps_id=True
    )
    data = ltood.LongTailData(train=labelled(pool[:4]), test=labelled(pool[4:8]), ood={"sc": mixed})
    assert data.splits_for(Request(preprocessing=SMALL)).ood["sc"].rows.tolist() == [1, 2, 3, 4, 5]


def folders(root, **options):
    for seed, part in enumerate(("train", "val", "test", "ood")):
        class_folders(root / part, {"a": 12, "b": 8}, 100 * seed, **options)
    sources = ["--data.train", "train", "--data.val", "val", "--data.test", "test", "--data.ood", "{x: ood}"]
    return [
        *TINY,
        "--data.root",
        root,
        *sources,
        "--data.ood_val",
        "null",
        "--data.imbalance",
        "null",
        "--data.batch_size",
        4,
    ]


@pytest.mark.parametrize("size", [16, 72])
def test_copies_move_no_figure_and_a_large_set_is_decoded_once(tmp_path, monkeypatch, no_report, size):
    args = [*folders(tmp_path, suffix=".jpg"), "--model.image_size", size, "--detectors", "[hpm]", "--data.workers", 0]
    assert ltood_in_process("train", *args, "--output", tmp_path / "clean") == 0
    for part, original in (("test/a", "train/a"), ("val/b", "test/b"), ("ood", "train/b")):
        for i in range(3):
            Image.open(tmp_path / original / f"{i}.jpg").save(tmp_path / part / f"copy{i}.png")
    decoded, load = [], ImageFile.ImageFile.load

    def counting(image):
        decoded.extend([image.filename] if image.tile else [])
        return load(image)

    monkeypatch.setattr(checks, "FEW_PIXELS", 0)
    monkeypatch.setattr(ImageFile.ImageFile, "load", counting)
    monkeypatch.setattr("ltood.evaluation.summary.worst_mistakes", lambda *args: None)
    again = ["--checkpoint", tmp_path / "clean", "--wandb.mode", "disabled", "--output", tmp_path / "leaky"]
    assert ltood_in_process("evaluate", *again) == 0
    assert len(set(decoded)) == 89 and len(decoded) <= 89 + 40  # the proof reads the 40 evaluated images again
    clean, leaky = results(tmp_path / "clean"), results(tmp_path / "leaky")
    assert leaky["data"]["left_out"] == {"test": {"train": 3}, "val": {"test": 3}, "ood_x": {"train": 3}}
    assert any("of ood_x was copies" in warning for warning in leaky["warnings"])
    assert not any("copies" in warning for warning in clean["warnings"])
    assert leaky["data"]["id"] == clean["data"]["id"] and leaky["accuracy"] == clean["accuracy"]
    assert leaky["detectors"]["hpm"]["mean"] == pytest.approx(clean["detectors"]["hpm"]["mean"])


def test_a_large_aux_set_loses_resaved_ood_images_before_the_training(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "FEW_PIXELS", 0)
    for seed, part in enumerate(("train", "test", "ood", "aux")):
        class_folders(tmp_path / part, {"a": 2, "b": 2}, 100 * seed, suffix=".jpg")
    Image.open(tmp_path / "ood/a/0.jpg").save(tmp_path / "aux/again.png")
    data = ltood.LongTailData(tmp_path, "train", test="test", ood={"x": "ood"}, aux="aux")
    splits = data.splits_for(Request(preprocessing=LARGE, aux=slice(None)))
    assert splits.left_out == {"aux": {"ood_x": 1}} and not splits.train.digests.any()


def test_outliers_that_a_model_was_trained_on_are_no_test_of_it(tmp_path, capsys, no_report):
    assert ltood_in_process("train", *TINY, "--model", "OE", "--detectors", "[msp]", "--output", tmp_path / "a") == 0
    args = ["--checkpoint", tmp_path / "a", "--data.ood", "{x: 'photos:aux'}", "--output", tmp_path / "b"]
    assert ltood_in_process("evaluate", *args) == 2
    assert "data.ood.x: 300 of its 300 images are copies of images in aux" in capsys.readouterr().err


def test_one_scale_for_16_bit_files_comes_from_the_training_images_and_stays_with_the_model(tmp_path, no_report):
    outputs = {}
    for name, deepen in (("eight", lambda a: a), ("twelve", lambda a: a.astype(np.uint16) * 16)):
        for seed, part in enumerate(("train/a", "train/b", "test/a", "test/b", "ood")):
            (folder := tmp_path / name / part).mkdir(parents=True)
            for i in range(8):  # most are dark, and would each get another scale on their own
                Image.fromarray(deepen(np.asarray(noise(10 * seed + i))[..., 0] >> i % 4)).save(folder / f"{i}.png")
        args = ["--data.train", tmp_path / name, "--data.val", "null", "--data.test", "null", "--data.ood", "null"]
        args += ["--data.ood_val", "null", "--data.imbalance", "null", "--data.batch_size", 4, "--detectors", "[hpm]"]
        assert ltood_in_process("train", *TINY, *args, "--output", tmp_path / f"run_{name}") == 0
        predictor = ltood.Predictor(tmp_path / f"run_{name}")
        outputs[name] = [answer.score for answer in predictor(tmp_path / name / "ood")]
    assert predictor.model.preprocessing.bits == 12 and outputs["twelve"] == outputs["eight"]


def test_data_that_is_used_for_a_second_model_is_numbered_for_that_one(tmp_path):
    class_folders(tmp_path / "train", {"ant": 1, "bee": 2})
    class_folders(tmp_path / "test", {"ant": 1, "bee": 1}, 50)
    data = ltood.LongTailData(tmp_path, "train", test="test")
    first = data.load(2, ["ant", "bee"])
    assert data.load(2, ["bee", "ant"]).train.labels.tolist() == [1, 0, 0]
    assert first.train.labels.tolist() == data.train.labels.tolist() == [0, 1, 1]


def test_bytes_that_are_no_image_are_found_before_the_work():
    noise(0).save(buffer := io.BytesIO(), "PNG")
    with tempfile.TemporaryDirectory() as scratch:
        class_folders(Path(scratch, "train"), {"a": 1, "b": 1})
        class_folders(Path(scratch, "test"), {"a": 1}, 9)
        Path(scratch, "test/a/cut.png").write_bytes(buffer.getvalue()[:-200])
        with pytest.raises(ltood.InputError, match=r"cut\.png: .*cut off"):
            ltood.LongTailData(scratch, "train", test="test").splits_for(Request(preprocessing=LARGE))
