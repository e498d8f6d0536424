import pytest

import ltood
from ltood.data.sources.source import inner_splits, open_source

FILES = ["img/a.png", "img/b, c.png", "img/d.png"]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "img").mkdir()
    for name in FILES:
        (tmp_path / name).touch()
    return tmp_path


def read(text, root, key="data.train", labelled=True, **source):
    (root / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_source({"path": "t.csv", **source}, key, root, labelled)


def class_names(images):
    return [images.classes[label] for label in images.labels]


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nimg/a.png,dog\n"img/b, c.png",cat\nimg/d.png,dog\n',
        'img/a.png,dog\n"img/b, c.png",cat\nimg/d.png,dog',
        "\ufeffDatei;Tierart\r\nimg/a.png;dog\r\nimg/b, c.png;cat\r\n;\r\nimg/d.png;dog\r\n",
        "sep=;\nMy photos, 2020;;\n\nClass ;File Name;\n dog ;img\\a.png;\ncat;img\\b, c.png;\nDog;img\\d.png;\n",
        "Photos\nimg/a.png\tdog\nimg/b, c.png\tcat\nimg/d.png\tdog\n",
        ',file,pet\n0,img/a.png,dog\n1,"img/b, c.png",cat\n2,img/d.png,dog\n',
        '"path"|"label"|"note"\n"img/a.png"|"dog"|"two\nlines"\n"img/b, c.png"|"cat"\n"img/d.png"|"dog"|""\n',
        "id;label;class_name;width\nimg/a;0;dog;5\nimg/b, c;1;cat;6\nimg/d;0;dog;7\n",
        "path;label\nC:\\Me\\img\\a.png;dog\npath;label\nC:\\Me\\img\\b, c.png;cat\nC:\\Me\\img\\d.png;dog\n",
        "name;path;label\na.png;img/a.png;dog\nb.png;img/b, c.png;cat\nd.png;img/d.png;dog\n",
    ],
)
def test_tables_as_people_save_them(text, root):
    images = read(text, root)
    assert [images.name(i) for i in range(3)] == [str(root / name) for name in FILES]
    assert class_names(images) == ["dog", "cat", "dog"] and images.classes == ["cat", "dog"] and images.groups is None
    assert read(text, root, "data.ood.a", labelled=False).labels.tolist() == [-1] * 3


def test_numbers_are_names_in_their_own_order(root):
    images = read("path;label\nimg/a.png;\uff11\uff10\nimg/b, c.png;9,0\nimg/d.png;2.05E+02\n", root)
    assert images.classes == ["9", "10", "205"] and images.labels.tolist() == [1, 0, 2]


def test_a_tsv_with_headings_has_no_class_for_a_number_that_it_skips(root):
    assert read("path\tlabel\nimg/a.png\t1\nimg/d.png\t2\n", root).classes == ["1", "2"]


@pytest.mark.parametrize("cell", ["", "#DIV/0!", "#N/A", "NaN", "-1", "n/a"])
def test_a_missing_label_is_no_class(cell, root):
    images = read(f"path,label\nimg/a.png,{cell}\nimg/d.png,None\n", root)
    assert images.labels.tolist() == [-1, 0] and images.classes == ["None"]


def test_accents_as_another_system_spells_them(root):
    (root / "\u00e9.png").touch()
    assert read("e\u0301.png,a\n", root).name(0) == str(root / "\u00e9.png")


def test_a_list_stays_one_under_a_tables_name(root):
    images = read("img/a.png\t2\nimg/d.png 0\n", root)
    assert images.labels.tolist() == [2, 0] and images.classes is None and inner_splits("t.csv", root) == {}


@pytest.mark.parametrize("text", ["img/a.png\nimg/b, c.png\n", "Strangers\nimg/a.png\nimg/b, c.png\n"])
def test_paths_alone_are_an_ood_set(text, root):
    assert len(read(text, root, "data.ood.a", labelled=False)) == 2


def test_columns_by_choice(root):
    text = "x;mask;kind;colour;ward\na.png;d.png;dog;red;7\nd.png;a.png;cat;red;7\n"
    images = read(text, root, images="img", image_column="mask", label_column="Kind", group_column="ward")
    assert (
        images.name(0).endswith("d.png") and class_names(images) == ["dog", "cat"] and images.groups.tolist() == [0, 0]
    )
    assert class_names(read("img/a.png,x,dog\nimg/d.png,y,cat\n", root, label_column=3)) == ["dog", "cat"]


@pytest.mark.parametrize("heading", ["group", "Patient ID", "camera", "Day"])
def test_groups(heading, root):
    text = f"path;{heading};label\nimg/a.png;p1;dog\nimg/b, c.png;p2;cat\nimg/d.png;P1;cat\n"
    assert read(text, root).groups.tolist() == [0, 1, 0]
    assert read(text.replace("p1", "").replace("P1", ""), root).groups.tolist() == [0, 1, 2]
    assert read(text, root, group_column="none").groups is None


@pytest.mark.parametrize("heading", ["split", "Set", "Verwendung"])
def test_a_column_of_splits(heading, root):
    text = f"path;label;{heading}\nimg/a.png;dog;Training\nimg/b, c.png;;OOD\nimg/d.png;cat;test\n"
    assert class_names(read(text, root)) == ["dog"] and class_names(read(text, root, "data.test")) == ["cat"]
    sources = inner_splits("t.csv", root)
    found = {role: open_source(source, "data.aux", root, role != "ood") for role, source in sources.items()}
    assert {role: images.name(0) for role, images in found.items()} == {
        role: str(root / name) for role, name in zip(("train", "ood", "test"), FILES, strict=True)
    }
    assert len(read(text, root, "data.aux", labelled=False, split="all")) == 3
    with pytest.raises(ltood.InputError, match=r"several splits \(ood, test, train\)"):
        read(text, root, "data.val")


def test_a_split_of_unknown_meaning_is_never_dropped(root):
    with pytest.raises(ltood.InputError, match="holdout"):
        read("path,label,split\nimg/a.png,dog,train\nimg/d.png,cat,holdout\n", root)
    with pytest.raises(ltood.InputError, match="holdout"):
        inner_splits("t.csv", root)
    assert len(open_source({"path": "t.csv", "split": "holdout"}, "data.test", root, labelled=True)) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nimg/a.png,dog\nimg/x.png,cat\n", r"1 of 2 listed files .* 'img/x\.png'"),
        ("path,label\n,dog\nimg/a.png,cat\n", "a row with no path"),
        ("img/x,dog\nimg/a.png,dog\n", "names no image"),
        ("path,label\nimg/a.png,dog, small\n", "line 2 has 3 cells under 2 headings"),
        ('path,label,note\nimg/a.png,dog,"open\nimg/d.png,cat,\n', "line 2: a quotation mark"),
        ("path,label\nimg/a.png,dog\nimg/a.png,cat\n", "two different labels"),
        ("path,kind,colour\nimg/a.png,dog,red\nimg/d.png,cat,red\n", "`label_column` to one of kind, colour"),
        ("path,patient\nimg/a.png,7\n", "no column of labels"),
        ("path,label,label\nimg/a.png,dog,cat\n", "two columns called 'label'"),
        ("path,label\n", "lists no images"),
        ("", "lists no images"),
        ("path,label\nimg/a.png,écureuil\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_bad_tables(text, message, root):
    with pytest.raises(ltood.InputError, match=f"t.csv.*{message}"):
        read(text, root)
