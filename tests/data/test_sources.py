import io
import json
import shutil
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ltood
from ltood.data import resident
from ltood.data.lists import format_list
from ltood.data.sources import open_source
from tests.support import class_folders, noise

SMALL = ltood.Preprocessing(16)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def read(source, root, labelled=True):
    return open_source(source, "data.train", root, labelled)


def test_classes_are_matched_by_name(tmp_path):
    class_folders(tmp_path / "train", {"ant": 1, "bee eater": 3, "écureuil": 2, ".cache": 1})
    class_folders(tmp_path / "test", {"Bee eater": 1, unicodedata.normalize("NFD", "écureuil"): 2})
    (tmp_path / "train/ant/0.png").rename(tmp_path / "train/ant/0.PNG")
    for junk in ("._0.png", "Thumbs.db", "notes.txt"):
        (tmp_path / "train/ant" / junk).write_text("junk")
    data = ltood.LongTailData(tmp_path, "train", test="test")
    data.load()
    assert data.classes == ["ant", "bee eater", "écureuil"] and data.counts.tolist() == [1, 3, 2]
    assert data.test.labels.tolist() == [1, 2, 2]

    in_models_order = ltood.LongTailData(tmp_path, "train", test="test")
    in_models_order.load(4, ["écureuil", "wasp", "bee eater", "ant"])
    assert in_models_order.counts.tolist() == [2, 0, 3, 1] and in_models_order.test.labels.tolist() == [2, 0, 0]

    class_folders(tmp_path / "test", {"ants": 1})
    with pytest.raises(ltood.InputError, match=r"Unknown class 'ants'\. Did you mean 'ant'"):
        ltood.LongTailData(tmp_path, "train", test="test").load()


def test_a_list_and_a_folder_agree_through_the_lists_folder_names(tmp_path):
    class_folders(tmp_path / "train", {"a": 1, "b": 1})
    class_folders(tmp_path / "test", {"a": 1, "b": 2})
    (tmp_path / "train.txt").write_text("train/a/0.png 1\ntrain/b/0.png 0\n")
    data = ltood.LongTailData(tmp_path, "train.txt", test="test")
    data.load()
    assert data.test.labels.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "text",
    [
        "my cat/0.png 1\nb 2/0.png 0\n",
        "\ufeffmy cat/0.png 1\r\n\r\nb 2/0.png 0",
        "  my cat/0.png\t1 \n\n \nb 2\\0.png   0\n\n",
        '# a comment\n"my cat/0.png" 1\rb 2/0.png 0\r',
        "my cat/0.png {'label': 7, 'sc_label': 1}\r\nb 2/0.png\t{'label': 3, 'sc_label': 0}\r\n",
    ],
)
def test_lists_as_people_save_them(text, tmp_path):
    class_folders(tmp_path, {"my cat": 1, "b 2": 1})
    (tmp_path / "list.txt").write_bytes(text.encode())
    images = read("list.txt", tmp_path)
    assert images.labels.tolist() == [1, 0] and images.name(1) == str(tmp_path / "b 2/0.png")
    assert images.keeps_id == ("sc_label" in text)
    (tmp_path / "again.txt").write_text(format_list(images))
    assert read("again.txt", tmp_path).fingerprint() == images.fingerprint()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a/0.png 0\na/9.png 1\n", "1 of 2 listed files .* 'a/9.png'"),
        (b"\n\n", "lists no images"),
        (b"a/0.png {'label': 0}\n", "line 1: .*sc_label"),
        (b"a/0.png {'sc_label': len('a')}\n", "line 1: .*sc_label"),
        ("a/0.png 0\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_lists(content, message, tmp_path):
    class_folders(tmp_path, {"a": 1})
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(ltood.InputError, match=f"list.txt.*{message}"):
        read("list.txt", tmp_path)


def test_only_sc_ood_labels_make_an_ood_image_count_as_id(tmp_path):
    class_folders(tmp_path / "images", {"a": 1, "b": 1})
    (tmp_path / "sc.txt").write_text("a/0.png {'label': 5, 'sc_label': -1}\nb/0.png {'label': 5, 'sc_label': 1}\n")
    (tmp_path / "plain.txt").write_text("a/0.png 0\nb/0.png 1\n")
    ood = {name: {"path": f"{name}.txt", "images": "images"} for name in ("sc", "plain")} | {"folder": "images"}
    data = ltood.LongTailData(tmp_path, "images", test="images", ood=ood)
    data.load()
    assert [images.labels.tolist() for images in data.ood.values()] == [[-1, 1], [-1, -1], [-1, -1]]


def test_parquet_in_the_hugging_face_layout(tmp_path):
    noise(1).save(tmp_path / "beside.png")
    cells = [{"bytes": encoded(noise(0)), "path": None}, {"bytes": None, "path": "beside.png"}]
    features = {"fine_label": {"names": ["x", "y"]}, "coarse_label": {"names": ["all"]}}
    table = pa.table({"img": cells, "coarse_label": [0, 0], "fine_label": [1, 0]})
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(table.replace_schema_metadata(metadata), tmp_path / f"{name}.parquet")
    images = read("train-*.parquet", tmp_path)
    assert images.labels.tolist() == [1, 0, 1, 0] and images.classes == ["x", "y"]
    assert np.array_equal(images.open(2), noise(0)) and np.array_equal(images.open(3), noise(1))
    assert read({"path": "test*.parquet", "label_column": "coarse_label", "limit": 1}, tmp_path).labels.tolist() == [0]
    with pytest.raises(ltood.InputError, match="several splits"):
        read(".", tmp_path)


def test_an_npy_stays_memory_mapped_and_is_never_unpickled(tmp_path):
    np.save(tmp_path / "aux.npy", np.zeros((9, 16, 16, 3), np.uint8))
    images = read("aux.npy", tmp_path, labelled=False).take(slice(5))
    assert isinstance(images.store.array, np.memmap)
    assert np.shares_memory(resident.pixels(images, SMALL).numpy(), images.store.array)
    for array, message in ((np.array([{}]), "not a whole .npy"), (np.zeros((9, 3, 16, 16), np.uint8), "shape")):
        np.save(tmp_path / "bad.npy", array)
        with pytest.raises(ltood.InputError, match=message):
            read("bad.npy", tmp_path, labelled=False)


def test_a_fingerprint_follows_the_images_not_their_place(tmp_path):
    class_folders(tmp_path / "a", {"x": 2, "y": 1})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert read("a", tmp_path).fingerprint() == read("b", tmp_path).fingerprint()
    noise(99).save(tmp_path / "b/y/0.png")
    assert read("a", tmp_path).fingerprint() != read("b", tmp_path).fingerprint()
