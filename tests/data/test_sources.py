import io
import json
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import ltood
from ltood.data.loading import resident
from ltood.data.sources.folders import walk
from ltood.data.sources.lists import format_list
from ltood.data.sources.source import inner_splits, open_source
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

    in_models_order = ltood.LongTailData(tmp_path, "train", test="test").load(
        4, ["écureuil", "wasp", "bee eater", "ant"]
    )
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
    for array, message in ((np.array([{}]), "not a whole .npy"), (np.zeros((9, 5, 16, 16), np.uint8), "shape")):
        np.save(tmp_path / "bad.npy", array)
        with pytest.raises(ltood.InputError, match=message):
            read("bad.npy", tmp_path, labelled=False)


def test_a_fingerprint_follows_the_images_not_their_place(tmp_path):
    class_folders(tmp_path / "a", {"x": 2, "y": 1})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert read("a", tmp_path).fingerprint() == read("b", tmp_path).fingerprint()
    noise(99).save(tmp_path / "b/y/0.png")
    assert read("a", tmp_path).fingerprint() != read("b", tmp_path).fingerprint()


def names(images, root):
    return [os.path.relpath(images.name(i), root) for i in range(len(images))]


def paths_of(parts):
    return {role: part["path"] for role, part in parts.items()}


def write_parquet(file, labels=(0, 1), **others):
    file.parent.mkdir(parents=True, exist_ok=True)
    cells = [{"bytes": encoded(noise(row)), "path": None} for row in range(len(labels))]
    pq.write_table(pa.table({"image": cells, "label": list(labels), **others}), file)


def test_whatever_may_be_an_image_is_listed(tmp_path, monkeypatch):
    pictures = {"bare": "PNG", "wrong.txt": "JPEG", "x.png.1": "BMP", "y.tga": "TGA", "z.JP2": "JPEG2000"}
    for name, kind in pictures.items():
        noise(0).save(tmp_path / name, kind)
    (tmp_path / "camera.CR3").write_bytes(b"raw")
    (tmp_path / "cut").write_bytes(encoded(noise(0))[:10])
    for name, content in {"notes.txt": b"BMW and P1", "Thumbs.db": bytes(99), "empty": b"", "a.json": b"{}"}.items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe")
    expected = sorted([*pictures, "camera.CR3", "cut"])
    assert names(read(".", tmp_path, labelled=False), tmp_path) == expected
    monkeypatch.chdir(tmp_path)
    assert names(read(".", Path(), labelled=False), tmp_path) == expected


def test_a_link_that_leads_nowhere_is_named(tmp_path):
    class_folders(tmp_path, {"a": 1})
    (tmp_path / "b").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ltood.InputError, match=r"b: a link to .*unmounted, which is not there"):
        read(".", tmp_path)
    failures = []
    assert list(walk(tmp_path, failures.append)) == [tmp_path / "a/0.png"] and failures[0][0] == str(tmp_path / "b")


def test_a_listed_name_may_start_like_a_comment(tmp_path):
    for name in ("0.png", "#1.png"):
        noise(0).save(tmp_path / name)
    (tmp_path / "list.txt").write_text("path label\n# made from 0.png\n#remark\n#0.png 1\n0.png 0\n#1.png 1\n")
    assert names(read("list.txt", tmp_path), tmp_path) == ["0.png", "#1.png"]
    (tmp_path / "#1.png").unlink()
    with pytest.raises(ltood.InputError, match=r"such as '#1\.png'"):
        read("list.txt", tmp_path)


def test_a_runs_own_lists_are_read_from_anywhere_with_their_classes(tmp_path):
    images = read(class_folders(tmp_path / "photos", {" odd": 1, "écureuil": 2, "none": 0}), tmp_path)
    (tmp_path / "run/splits").mkdir(parents=True)
    for role in ("train", "test"):
        (tmp_path / f"run/splits/{role}.txt").write_text(format_list(images))
    sources = inner_splits("run/splits", tmp_path)
    assert paths_of(sources) == {"test": "run/splits/test.txt", "train": "run/splits/train.txt"}
    again = read(sources["train"], tmp_path)
    assert names(again, tmp_path) == names(images, tmp_path)
    assert again.classes == [" odd", "écureuil"] and again.labels.tolist() == [0, 1, 1]
    (tmp_path / "photos").rename(tmp_path / "moved")
    assert len(read(sources["train"] | {"images": "moved"}, tmp_path)) == 3


@pytest.mark.parametrize(
    "stems",
    [("0000", "0001"), ("data_0", "data_1"), ("part-00000-ab", "part-00001-cd"), ("x-train-0", "x-train-1")],
)
def test_shards_are_one_set(stems, tmp_path):
    write_parquet(tmp_path / f"{stems[0]}.parquet", ["dog", "cat"], location=[[1, 2], [3, 4]])
    write_parquet(tmp_path / f"{stems[1]}.parquet", ["emu", "dog"])
    images = read(".", tmp_path)
    assert [images.classes[label] for label in images.labels] == ["dog", "cat", "emu", "dog"]


@pytest.mark.parametrize(
    ("source", "stems"),
    [
        (".", ("x-train", "x-test")),
        (".", ("x_0_train", "x_1_validation")),
        (".", ("cifar10", "cifar100")),
        (".", ("cifar-test", "svhn-test")),
        (".", ("x-extra", "x-unlabelled")),
        ("*.parquet", ("x-train", "x-test")),
        ("*/*.parquet", ("train/0000", "test/0000")),
    ],
)
def test_parquet_splits_are_merged_only_on_request(source, stems, tmp_path):
    for stem in stems:
        write_parquet(tmp_path / f"{stem}.parquet")
    with pytest.raises(ltood.InputError, match="several splits"):
        read(source, tmp_path)
    assert len(read({"path": source, "split": "all"}, tmp_path)) == 4


def test_parquet_with_splits_in_its_names_or_in_a_column(tmp_path):
    write_parquet(tmp_path / "hub/train-0.parquet", [0, 1])
    write_parquet(tmp_path / "hub/train.parquet", [1])
    write_parquet(tmp_path / "hub/validation-0.parquet", [1])
    write_parquet(
        tmp_path / "all.parquet", [0, 1, 1, 1], split=["train", "val", "train", "train"], patient=list("pqqp")
    )
    for source in ("hub", "all.parquet"):
        found = {role: read(part, tmp_path) for role, part in inner_splits(source, tmp_path).items()}
        assert {role: images.labels.tolist() for role, images in found.items()} == {"train": [0, 1, 1], "val": [1]}
    assert found["train"].groups.tolist() == [0, 1, 0] and np.array_equal(found["train"].open(1), noise(2))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_an_image_folder_with_metadata(suffix, tmp_path):
    write = {"parquet": pq.write_table, "csv": pyarrow.csv.write_csv}[suffix]
    class_folders(tmp_path, {"a": 2, "b": 1})
    write(pa.table({"file_name": ["a/0.png"]}), tmp_path / f"metadata.{suffix}")
    write(pa.table({"file_name": ["0.png", "1.png"], "label": ["y", "x"]}), tmp_path / f"a/metadata.{suffix}")
    assert read(".", tmp_path).labels.tolist() == [0, 0, 1]
    shutil.rmtree(tmp_path / "b")
    assert read(".", tmp_path).classes == ["a"]
    assert read("a", tmp_path).labels.tolist() == [1, 0] and read("a", tmp_path).classes == ["x", "y"]
    noise(0).save(tmp_path / "a/2.png")
    with pytest.raises(ltood.InputError, match=r"holds 3 images, and metadata\.\w+ labels 2"):
        read("a", tmp_path)


@pytest.mark.parametrize(
    ("shape", "count"), [((20, 24, 3), 1), ((20, 24, 1), 1), ((5, 20, 24), 5), ((5, 3, 20, 24), 5), ((5, 20, 24, 1), 5)]
)
def test_the_shapes_of_an_npy(shape, count, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(shape, np.uint8))
    images = read("a.npy", tmp_path, labelled=False)
    assert len(images) == count and images.open(0).size == (24, 20)


def test_other_files_are_refused_for_what_they_are(tmp_path):
    np.save(tmp_path / "float.npy", np.zeros((2, 8, 8, 3)))
    np.save(tmp_path / "three.npy", np.zeros((3, 8, 8), np.uint8))
    np.savez(tmp_path / "a.npz", np.zeros(2), np.zeros(2))
    (tmp_path / "a.xlsx").touch()
    causes = {"float.npy": "float64", "three.npy": "or three grey", "a.npz": "holds arr_0, arr_1", "a.xlsx": "as CSV"}
    for name, cause in causes.items():
        with pytest.raises(ltood.InputError, match=f"{name}.*{cause}"):
            read(name, tmp_path, labelled=False)


def test_a_folder_of_splits(tmp_path):
    for part in ("Train", "VALID", "test", "ood", "OOD_val", "notes"):
        class_folders(tmp_path / "set" / part, {"a": 1, "b": 1})
    expected = {"train": "Train", "val": "VALID", "test": "test", "ood": "ood", "ood_val": "OOD_val"}
    assert paths_of(inner_splits("set", tmp_path)) == {role: f"set/{name}" for role, name in expected.items()}
    limited = inner_splits({"path": "set", "limit": 1}, tmp_path)
    assert [len(open_source(limited[role], f"data.{role}", tmp_path, True)) for role in ("train", "test")] == [1, 2]
    class_folders(tmp_path / "vehicles", {"car": 1, "train": 1, "test": 1})
    for source in ("set/Train", "vehicles", "cifar10", "absent.csv"):
        assert inner_splits(source, tmp_path) == {}
    (tmp_path / "set/validation").mkdir()
    with pytest.raises(ltood.InputError, match="both VALID and validation"):
        inner_splits("set", tmp_path)
