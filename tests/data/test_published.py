"""Data sets as they are published: each is read right, or refused with options that work when pasted."""

import csv
import io
import json
import os
import shlex
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import ltood
from ltood import InputError
from ltood.data.classes.describe import describe
from ltood.data.duplicates import checks
from ltood.data.loading.streaming import in_workers
from ltood.data.sources.lists import format_list
from ltood.data.sources.source import all_images, inner_splits, open_source
from ltood.data.sources.standard import ARCHIVES
from tests.support import class_folders, ltood_in_process, noise, serving

LABELS = ["ant", "bee", "ant", "moth", "bee", "ant"] * 2
SPLITS = ["train"] * 9 + ["test"] * 3


def png(seed):
    noise(seed, 8, 8).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


SEED_OF = {noise(seed, 8, 8).tobytes(): seed for seed in range(40)}


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def sheet(path, *rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    put(path, text.getvalue())


def pictures(pattern, count=12):
    for seed in range(count):
        put(pattern.format(seed), png(seed))


def rows_in(images):
    """Each image's seed and class."""
    names = [images.classes[label] if images.classes else label for label in images.labels.tolist()]
    return [(SEED_OF[images.open(index).tobytes()], name) for index, name in enumerate(names)]


def read(train, **others):
    """The rows of each role, as a run finds its sets."""
    sources = {"train": train} | inner_splits(train, Path()) | others
    return {role: rows_in(open_source(own, f"data.{role}", Path(), True)) for role, own in sources.items()}


def options_in(error):
    """Each line of options in an error, as the settings that a shell and the parser make of it."""
    lines = [shlex.split(line) for line in str(error).splitlines() if line.startswith("  --")]
    return [
        {key.removeprefix("--data."): yaml.safe_load(value) for key, value in zip(line[::2], line[1::2], strict=True)}
        for line in lines
    ]


def answers(train, message):
    """What each option of the error gives when it is pasted."""
    with pytest.raises(InputError, match=message) as caught:
        read(train)
    return [read(**({"train": train} | option)) for option in options_in(caught.value)]


ALL = list(enumerate(LABELS))
WHOLE = {"train": ALL}
SPLIT = {"train": ALL[:9], "test": ALL[9:]}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_as(kind, rows, root):
    """Write (class, group, split) rows in one format, and return the source."""
    classes = sorted({name for name, _, _ in rows})
    records = [
        {"file_name": f"{seed}.png", "label": name, "location": group, "split": split}
        for seed, (name, group, split) in enumerate(rows)
    ]
    cells = [list(record.values()) for record in records]
    if kind in ("csv", "one-hot", "jsonl", "json", "coco", "paths in parquet", "ids", "whole paths"):
        pictures(f"{root}/{{}}.png", len(rows))
    match kind:
        case "folders" | "zip" | "tar":
            for seed, (name, _, split) in enumerate(rows):
                put(f"{root}/set/{split}/{name}/{seed}.png", png(seed))
            return f"{root}/set" if kind == "folders" else shutil.make_archive(f"{root}/set", kind, root, "set")
        case "csv":
            sheet(f"{root}/metadata.csv", records[0], *cells)
        case "ids" | "whole paths":
            pattern = "{}" if kind == "ids" else "/home/me/set/{}.png"
            sheet(f"{root}/a.csv", records[0], *([pattern.format(seed), *row] for seed, row in enumerate(rows)))
        case "one-hot":
            marks = ([path, *(int(name == own) for own in classes), *rest] for path, name, *rest in cells)
            sheet(f"{root}/_classes.csv", ["filename", *classes, "location", "split"], *marks)
        case "jsonl":
            put(f"{root}/metadata.jsonl", "\n".join(map(json.dumps, records)))
        case "json":
            put(f"{root}/a.json", json.dumps(records))
        case "paths in parquet":
            pq.write_table(pa.Table.from_pylist(records), f"{root}/metadata.parquet")
        case "parquet":
            table = pa.Table.from_pylist([own | {"image": png(seed)} for seed, own in enumerate(records)])
            pq.write_table(table, f"{root}/a.parquet")
        case "coco":
            content = {
                "images": [own | {"id": seed, "label": "no"} for seed, own in enumerate(records)],
                "categories": [{"id": 7 - at, "name": name} for at, name in enumerate(classes)],
                "annotations": [
                    {"image_id": seed, "category_id": 7 - classes.index(row[0])} for seed, row in enumerate(rows)
                ][::-1]
                * 2,
            }
            put(f"{root}/a.json", json.dumps(content))
        case "cub":
            pictures(f"{root}/images/all/{{}}.png", len(rows))
            put(f"{root}/images.txt", "".join(f"{seed + 1} all/{seed}.png\n" for seed in range(len(rows))))
            put(f"{root}/classes.txt", "".join(f"{at} {name}\n" for at, name in enumerate(classes, 1)))
            numbered = list(enumerate(rows, 1))[::-1]
            put(f"{root}/image_class_labels.txt", "".join(f"{n} {classes.index(r[0]) + 1}\n" for n, r in numbered))
            put(f"{root}/train_test_split.txt", "".join(f"{n} {int(r[2] == 'train')}\n" for n, r in numbered))
        case "lists":
            pictures(f"{root}/.images/{{}}.png", len(rows))
            for role in ("train", "test"):
                lines = [f".images/{path} {classes.index(name)}\n" for path, name, _, own in cells if own == role]
                put(f"{root}/{role}.txt", "".join(lines))
            return {"path": root, "classes": classes}
        case "npz":
            arrays = {}
            for role in ("train", "test"):
                seeds = [seed for seed, row in enumerate(rows) if row[2] == role]
                arrays[f"{role}_images"] = np.stack([noise(seed, 8, 8) for seed in seeds])
                arrays[f"{role}_labels"] = np.array([[classes.index(rows[seed][0])] for seed in seeds], np.uint8)
            np.savez_compressed(f"{root}/a.npz", **arrays)
            return {"path": f"{root}/a.npz", "classes": classes}
        case "webdataset":
            for seed, (name, group, split) in enumerate(rows):
                label = json.dumps({"label": name, "location": group}).encode()
                with tarfile.open(f"{root}/x-{split}-{seed // 4:04}.tar", "a") as shard:
                    for suffix, content in ((".png", png(seed)), (".json", label)):
                        member = tarfile.TarInfo(f"{seed:03}{suffix}")
                        member.size = len(content)
                        shard.addfile(member, io.BytesIO(content))
    return root


WITH_GROUPS = ["csv", "one-hot", "jsonl", "json", "coco", "paths in parquet", "ids", "whole paths", "parquet"]
WITH_GROUPS += ["webdataset"]
FORMATS = [*WITH_GROUPS, "folders", "zip", "tar", "cub", "lists", "npz"]


@pytest.mark.parametrize("kind", FORMATS)
@settings(max_examples=8)
@given(st.permutations(["ant", "Red fox", "écureuil", "a, b", "type10"]), st.data())
def test_every_format_gives_the_same_rows(kind, names, data):
    row = st.tuples(st.sampled_from(names), st.sampled_from("pqr"), st.sampled_from(["train", "test"]))
    rows = [(name, "p", split) for name in names[:2] for split in ("train", "test")]
    rows += data.draw(st.lists(row, max_size=12))
    with tempfile.TemporaryDirectory() as root:
        source = write_as(kind, rows, root)
        parts = inner_splits(source, Path())
        assert sorted(parts) == ["test", "train"]
        for role, part in parts.items():
            images = open_source(part, f"data.{role}", Path(), True)
            found = rows_in(images)
            assert sorted(found) == [(seed, name) for seed, (name, _, split) in enumerate(rows) if split == role]
            if kind in WITH_GROUPS:
                groups = [rows[seed][1] for seed, _ in found]
                assert len(set(zip(groups, images.groups, strict=True))) == len(set(groups)) == len(set(images.groups))
        if kind in ("parquet", "webdataset", "lists", "npz", "zip", "folders"):
            everything = all_images(source["path"] if isinstance(source, dict) else source)
            assert sorted(rows_in(everything)) == [(seed, -1) for seed in range(len(rows))]


def test_a_competitions_download_is_not_trained_on_its_folders():
    pictures("set/train_images/k{}.png")
    put("set/test_images/u.png", png(20))
    put("set/README.txt", "Version 2\n")
    sheet("set/sample_submission.csv", ["id_code", "diagnosis"], ["u", 0])
    sheet("set/train.csv", ["id_code", "diagnosis"], *([f"k{seed}", name] for seed, name in ALL))
    [table] = answers("set", "train.csv labels 12")
    assert table == WHOLE
    os.remove("set/train.csv")
    assert not answers("set", r"may be no classes\. Give a table")


def test_folders_that_are_named_like_splits_or_wrap_the_classes():
    for (seed, name), split in zip(ALL, SPLITS, strict=True):
        put(f"set/seg_{split}/{name}/{seed}.png", png(seed))
    found = answers("set", "seg_test, seg_train")[0]
    assert {role: sorted(rows) for role, rows in found.items()} == SPLIT
    shutil.move("set/seg_test", "outer/seg_test")
    with pytest.raises(InputError, match=r"--data\.test '{path: outer/seg_test}'"):
        read("set/seg_train", test="outer")
    assert [sorted(own["train"]) for own in answers("set", "may be no classes")] == [ALL[:9]]


def test_a_table_among_class_folders_matters_only_if_it_says_more():
    for seed, name in ALL:
        put(f"set/{name}/{seed}.png", png(seed))
    rows = [[f"{name}/{seed}.png", name.upper()] for seed, name in ALL]
    sheet("set/a.csv", ["path", "label"], *rows)
    assert sorted(read("set")["train"]) == ALL
    sheet("set/a.csv", ["path", "label"], ["ant/0.png", "BEE"], *rows[1:])
    table, folders = answers("set", "a.csv")
    assert table["train"][0] == (0, "BEE") and sorted(folders["train"]) == ALL
    sheet("set/a.csv", ["path", "label", "set"], *([*row, split] for row, split in zip(rows, SPLITS, strict=True)))
    assert len(answers("set", "a.csv")[0]["test"]) == 3


def test_a_table_beside_train_and_test_is_not_passed_over():
    for (seed, name), split in zip(ALL, SPLITS, strict=True):
        put(f"set/{split}/{name}/{seed}.png", png(seed))
    rows = [[f"{split}/{name}/{seed}.png", name, split] for (seed, name), split in zip(ALL, SPLITS, strict=True)]
    sheet("set/a.csv", ["path", "label", "data set"], *rows)
    assert sorted(read("set")["test"]) == ALL[9:]
    sheet("set/a.csv", ["id", "label"], *([seed, "xy"[seed % 2]] for seed in range(9)))
    table, folders = answers("set", "a.csv labels 9")
    assert table == {"train": [(seed, "xy"[seed % 2]) for seed in range(9)]} and sorted(folders["test"]) == ALL[9:]


def test_keras_arrays_with_one_hot_labels():
    np.savez("a.npz", x=np.stack([noise(seed, 8, 8) for seed in range(3)]), y=np.eye(3)[[2, 0, 1]])
    assert read("a.npz") == {"train": [(0, "2"), (1, "0"), (2, "1")]}


def table_with(**columns):
    pictures("{}.png")
    sheet(
        "my table.csv", ["file", *columns], *zip((f"{seed}.png" for seed in range(12)), *columns.values(), strict=True)
    )
    return "my table.csv"


def test_a_column_that_is_mostly_splits():
    by_role, together = answers(table_with(label=LABELS, official=[*SPLITS[:11], "exclude"]), "exclude, test, train")
    assert by_role == {"train": ALL[:9], "test": ALL[9:11]} and together == WHOLE
    first, second = answers(table_with(label=LABELS, a=SPLITS, b=SPLITS[::-1]), "`split_column`")
    assert first == SPLIT and second["test"] == ALL[:3]


def test_a_choice_for_one_split_keeps_the_others():
    assert answers(table_with(kind=LABELS, no=range(12), on=[0, 2] * 6, split=SPLITS), "`label_column`")[0] == SPLIT


def test_several_columns_that_could_be_the_group():
    def groups(source):
        return open_source(source, "data.train", Path(), True).groups

    patients = [seed // 2 for seed in range(12)]
    assert groups(table_with(label=LABELS, group=[""] * 12, patient=patients, lesion=range(12))).tolist() == patients
    with pytest.raises(InputError, match="`group_column`") as caught:
        groups(table_with(label=LABELS, patient=patients, site="ab" * 6))
    by_patient, by_site, by_nothing = (groups(option["train"]) for option in options_in(caught.value))
    assert by_patient.tolist() == patients and by_site.tolist() == [0, 1] * 6 and by_nothing is None


def test_columns_of_0_and_1_are_classes_only_if_they_exclude_each_other():
    marks = {name: [float(own == name) for own in LABELS] for name in ("ant", "bee", "moth", "unseen")}
    assert read(table_with(**marks)) == WHOLE
    assert answers(table_with(**marks, grade="xy" * 6), "one_hot, grade")[0] == WHOLE
    marks["bee"][0] = 1
    assert answers(table_with(**marks), "0.png as 'ant' and 0.png as 'bee'") == [{"train": ALL[1:]}]
    assert len(answers(table_with(female=[0, 1] * 6, malignant=[1] + [0] * 11), "`label_column`")) == 2


def test_a_flag_for_validation_is_not_passed_over():
    found = answers(table_with(label=LABELS, is_valid=[split == "test" for split in SPLITS]), "False, True")
    assert [own["train"] for own in found] == [ALL[:9], ALL[9:], ALL]


def test_a_table_in_the_val_folder_alone():
    for seed, name in ALL:
        put(f"set/train/{name}/images/{seed}.png" if seed < 9 else f"set/val/images/{seed}.png", png(seed))
    put(
        "set/val/val_annotations.txt",
        "".join(f"{seed}.png\t{name}\t{seed // 2}\n" for seed, name in [*ALL[9:], ALL[9]]),
    )
    found = answers("set", "`label_column` to one of 2, 3")[0]
    assert sorted(found["train"]) == ALL[:9] and found["val"][:3] == ALL[9:]


def test_captions_are_no_classes():
    with pytest.raises(InputError, match="no column of labels"):
        read(table_with(text=[f"a photo {seed}" for seed in range(12)]))


def test_bare_ids_over_several_folders():
    for seed in range(12):
        put(f"set/part_{seed % 2}/ISIC_{seed}.png", png(seed))
    sheet("set/a.csv", ["lesion_id", "image_id", "dx"], *([seed // 2, f"ISIC_{seed}", name] for seed, name in ALL))
    for images in (None, "set", "set/part_*", ["set/part_0", "set/part_1"]):
        assert read({"path": "set/a.csv", "images": images}) == WHOLE
    for part in "01":
        shutil.copytree(f"set/part_{part}", f"set/PART_{part} again")
    assert answers("set/a.csv", "one row fits both") == [WHOLE]


def test_numeric_ids_beside_numeric_labels():
    pictures("set/train/{}.png")
    put("set/test/0.png", png(20))
    sheet("set/a.csv", ["id", "target"], *([seed, seed % 3] for seed in range(12)))
    assert answers("set/a.csv", "one row fits both") == [{"train": [(seed, str(seed % 3)) for seed in range(12)]}]


@pytest.mark.parametrize("start", ["/data/upload/{}/", "D:\\shots\\{}\\", "https://example.org/{}/"])
def test_whole_paths_from_another_machine(start):
    pictures("here/{}.png")
    rows = [[start.format(seed % 2) + f"{seed}.png", name] for seed, name in ALL]
    sheet("a.csv", *rows)
    assert read({"path": "a.csv", "images": "here"}) == WHOLE
    sheet("a.csv", *rows, [start.format(5) + "0.png", "ant"])
    with pytest.raises(InputError, match=r"both .* would be here/0\.png"):
        read({"path": "a.csv", "images": "here"})


def test_a_path_is_not_taken_for_another_folders_file():
    pictures("test/{}.png")
    sheet("a.csv", *([f"train/{seed}.png", name] for seed, name in ALL))
    with pytest.raises(InputError, match="12 of 12 listed files"):
        read("a.csv")


@pytest.mark.parametrize("place", ["set/test/{}.png", "set/test/unknown/{}.png"])
def test_a_test_folder_without_labels_is_left_out(place, capsys):
    class_folders(Path("set/train"), {"ant": 2, "bee": 1})
    pictures(place, 2)
    assert list(inner_splits("set", Path())) == ["train"] and "test images have no labels" in capsys.readouterr().err
    assert len(all_images("set")) == 5


def test_test_rows_without_labels_are_left_out():
    assert read(table_with(label=[*LABELS[:9], "", "", ""], split=SPLITS)) == {"train": ALL[:9]}


def test_what_drives_and_programs_leave_behind():
    for seed, name in ALL:
        put(f"set/{name}/{seed}.png", png(seed))
    for junk in ("ant/@eaDir/0.png/THUMB.png", "#recycle/0.png", "_unlabeled/0.png", "__MACOSX/ant/._0.png"):
        put(f"set/{junk}", png(20))
    put("set/attributes/parts.txt", "1 beak\n")
    for source in ("set", shutil.make_archive("set", "zip", "set")):
        images = open_source(source, "data.train", Path(), True)
        assert sorted(rows_in(images)) == ALL and images.classes == ["ant", "bee", "moth"]


def test_one_class_with_images_is_refused():
    class_folders(Path("set"), {"ant": 3, "bee": 0})
    put("a.txt", "set/ant/0.png 4\nset/ant/1.png 4\n")
    for source in ("set", "a.txt"):
        with pytest.raises(InputError, match="only one class"):
            ltood.LongTailData(train=source, test=source).load()


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_webdataset_packed_or_not(form):
    folder = "é" * 30 + "/" + "long" * 20
    pictures(f"set/{folder}/{{:02}}.png")
    for seed in range(12):
        put(f"set/{folder}/{seed:02}.cls", f"{seed % 3}\n")
    with tarfile.open("a.tar", "w", format=form) as archive:
        archive.add("set", ".")
    assert read("a.tar") == read("set") == {"train": [(seed, seed % 3) for seed in range(12)]}
    put("cut.tar", Path("a.tar").read_bytes()[:8192])
    with pytest.raises(InputError, match=r"cut\.tar is cut off"):
        read("cut.tar")


def test_forked_workers_share_a_zip():
    pictures("set/a/{:02}.png", 40)
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in Path("set").glob("*/*"):
            archive.write(file)
    images = all_images("a.zip")
    found = in_workers(lambda index: SEED_OF[images.open(index % 40).tobytes()], range(400), workers=2, pin=False)
    assert list(found) == list(range(40)) * 10


def checked(train, size=16):
    data = ltood.LongTailData(train=train, test="held")
    return checks.identified(data.load(), ltood.Preprocessing(size))


@pytest.mark.parametrize("size", [16, 96])
@pytest.mark.parametrize(
    ("fault", "content", "message", "left"),
    [
        ("set/bee/x.png", b"no picture", "x.png: not an image", 12),
        ("set/bee/x.png", png(0), "set/ant/0.png as 'ant' and set/bee/x.png as 'bee'", 11),
        ("set/x.png", png(20), "x.png has no label", 12),
    ],
)
def test_a_faulty_image_is_left_out_on_request_and_counted(fault, content, message, left, size, monkeypatch):
    monkeypatch.setattr(checks, "FEW_PIXELS", 0)
    for seed, name in ALL:
        put(f"set/{name}/{seed}.png", png(seed))
    class_folders(Path("held"), {"ant": 1})
    put(fault, content)
    with pytest.raises(InputError, match=message) as caught:
        checked("set", size)
    [option] = options_in(caught.value)
    splits = checked(option["train"], size)
    assert len(splits.train) == left and f"left out {13 - left} of 13 images" in describe(splits)[1]


def test_a_missing_file_and_a_file_with_two_labels_in_a_list():
    pictures("{}.png", 3)
    put("a.txt", "0.png 0\n1.png 1\n2.png 1\n9.png 0\n")
    assert answers("a.txt", "1 of 4 listed") == [{"train": [(0, 0), (1, 1), (2, 1)]}]
    put("a.txt", "0.png 0\n1.png 1\n2.png 1\n2.png 0\n")
    assert answers("a.txt", "2.png as '1' and 2.png as '0'") == [{"train": [(0, 0), (1, 1)]}]


def test_what_was_understood_is_said():
    source = table_with(dx=LABELS, patient=[seed // 3 for seed in range(12)], split=SPLITS, age=range(12))
    assert describe(ltood.LongTailData(train=source).load()) == [
        "3 classes: ant (5), bee (3), moth (1)",
        "train: 9 images in 3 groups from my table.csv:train; labels from 'dx'; groups from 'patient'; "
        "splits from 'split'; columns not used: age",
        "test: 3 images in 1 group from my table.csv:test",
    ]


@settings(max_examples=60)
@given(
    st.lists(
        st.binary(min_size=1, max_size=6) | st.sampled_from([b"1 a", b"#", b'"', b"a\\b", b"a 1\n"]),
        min_size=3,
        max_size=3,
    )
)
def test_a_runs_own_list_holds_any_file_name(parts):
    top, folder, name = (
        os.fsdecode(part.replace(b"/", b"_").replace(b"\0", b"_").lstrip(b".") or b"_") for part in parts
    )
    with tempfile.TemporaryDirectory() as root:
        put(Path(root, top, folder, name), png(0))
        put(Path(root, top, "other", "a, b.png"), png(1))
        images = open_source(Path(root, top), "data.train", Path(), True)
        put(Path(root, "the list.txt"), format_list(images))
        assert read(f"{root}/the list.txt") == {"train": rows_in(images)}


def test_torchvisions_places365_is_its_validation_images_alone():
    pictures("places365/val_256/{}.png", 3)
    pictures("places365/data_256_standard/a/abbey/{}.png", 5)
    assert len(open_source("places365", "data.ood.places", Path(), labelled=False)) == 3


def test_options_work_when_pasted_into_a_command(capsys):
    source = table_with(**{"it's": LABELS, "on": "xy" * 6, "official": [*SPLITS[:11], "exclude"]})
    class_folders(Path("strangers"), {"a": 3})
    put("strangers/bad.png", "no picture")
    tiny = ["--model.backbone", "narrow", "--model.image_size", 16, "--data.batch_size", 4, "--wandb.mode", "disabled"]
    command = [*tiny, "--data.train", source, "--data.ood.far", "strangers"]
    for _ in range(6):
        status = ltood_in_process("doctor", *command)
        said = "".join(capsys.readouterr())
        options = [line for line in said.splitlines() if line.startswith("  --")]
        if not options:
            break
        command += shlex.split(options[0])
    assert status == 0 and "moth" in said, said


def test_an_ood_set_that_cannot_be_downloaded_can_be_done_without(capsys, monkeypatch):
    class_folders(Path("set"), {"ant": 12, "bee": 12})
    class_folders(Path("strangers"), {"a": 3}, seed=99)
    tiny = ["--model.backbone", "narrow", "--model.image_size", 16, "--data.batch_size", 4, "--wandb.mode", "disabled"]
    command = [*tiny, "--data.train", "set", "--data.ood", "{a: textures, b: strangers}"]
    with serving(lambda path, body: (404, b"", None)) as url:
        monkeypatch.setitem(ARCHIVES, "textures", (f"{url}/dtd.tar.gz", "0", "dtd/images"))
        assert ltood_in_process("doctor", *command) != 0
    [option] = [line for line in "".join(capsys.readouterr()).splitlines() if line.startswith("  --")]
    assert ltood_in_process("doctor", *command, *shlex.split(option)) == 0


def by_class(pattern):
    """Write the twelve pictures at paths made of their class, split and seed, and return the paths."""
    paths = [pattern.format(label=LABELS[seed], split=SPLITS[seed], seed=f"{seed:02}") for seed in range(12)]
    for seed, path in enumerate(paths):
        put(f"d/{path}", png(seed))
    return paths


def in_order(sets):
    return {role: sorted(rows) for role, rows in sets.items()}


@pytest.mark.parametrize("pattern", ["{label}/{split}/{seed}.png", "{label}/{split}_{seed}.png"])
def test_splits_in_the_paths_of_class_folders_are_asked_about(pattern):
    by_class(pattern)
    assert [*map(in_order, answers("d", "paths name several splits"))] == [SPLIT, WHOLE]


def test_splits_in_the_paths_of_a_table_are_asked_about():
    sheet("d/all.csv", ["file", "label"], *zip(by_class("{split}/{seed}.png"), LABELS, strict=True))
    assert answers("d/all.csv", "paths name several splits") == [SPLIT, WHOLE]


@pytest.mark.parametrize(("name", "has_labels"), [("{}.csv", True), ("{}.txt", False), ("meta/{}1.txt", False)])
def test_lists_of_splits_near_class_folders_are_asked_about(name, has_labels):
    paths = by_class("{label}/{seed}.png")
    for split, rows in SPLIT.items():
        lines = [f"{paths[seed]},{label}" if has_labels else paths[seed] for seed, label in rows]
        put(f"d/{name.format(split)}", "\n".join(["file,label"] * has_labels + lines))
    assert [*map(in_order, answers("d", "Say what to read"))] == [SPLIT, WHOLE]


def test_a_flag_for_the_test_rows_is_asked_about():
    flags = [int(split == "test") for split in SPLITS]
    sheet("d/a.csv", ["file", "label", "test"], *zip(by_class("{seed}.png"), LABELS, flags, strict=True))
    assert answers("d/a.csv", r"several splits \(0, 1\) in 'test'") == [
        SPLIT,
        {"train": ALL[9:], "test": ALL[:9]},
        WHOLE,
    ]


def test_pictures_beside_a_folder_called_images_are_asked_about():
    by_class("{label}/images/{seed}.png")
    put("d/ant/masks/0.png", png(20))
    without, with_mask = map(in_order, answers("d", "may be masks, such as ant/masks/0.png"))
    assert without == WHOLE and with_mask == {"train": [*ALL, (20, "ant")]}


def test_any_folder_of_a_path_can_be_the_label_or_the_group():
    by_class("site_{split[1]}/{label}/{seed}.png")
    assert "such as site_r/moth, are no classes" in " ".join(open_source("d", "data.train", Path(), True).notes)
    images = open_source({"path": "d", "label_column": "folder", "group_column": "folder1"}, "data.train", Path(), True)
    assert sorted(rows_in(images)) == ALL and np.bincount(images.groups).tolist() == [3, 9]


def test_the_option_to_do_without_a_set_inside_train_works():
    by_class("{split}/{label}/{seed}.png")
    put("d/test/wasp/1.png", png(20))
    with pytest.raises(InputError, match="To do without this set") as caught:
        ltood.LongTailData(train="d").load()
    [option] = options_in(caught.value)
    assert ltood.LongTailData(**option).load().test is None
