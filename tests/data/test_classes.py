import json
import shlex
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.data import ImageNetInfo
from timm.utils import natural_key
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights

from ltood import InputError
from ltood.data.classes.numbering import Numbering, require_class_order, require_labels
from ltood.data.images import ImageSet, Pixels
from ltood.data.sources.lists import format_list
from ltood.data.sources.source import open_source
from tests.support import class_folders

FAMILIES = [
    ["ant", "Bee", "red fox", "écureuil", "type9", "type10"],
    [str(number) for number in range(12)],
    ["1", "2", "3", "10", "205"],
    [f"class_{number}" for number in range(12)],
]
NAMED_KINDS = ["folder", "list", "nested list", "csv", "numbered csv", "parquet", "string parquet", "dataset", "saved"]


def write(kind, root, order):
    """A source with one image of each class, numbered by `order` where it has numbers, and each image's class."""
    folder = root / "images"
    place = "{}/images/0.png" if kind == "nested list" else "{}/0.png"
    paths = [f"{n}.png" if kind in ("csv", "bare list") else place.format(name) for n, name in enumerate(order)]
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    if kind == "saved":
        (root / "a.txt").write_text(format_list(read(folder)))
    if kind in ("folder", "dataset", "saved"):
        return {"folder": folder, "saved": root / "a.txt"}.get(kind) or ImageFolder(folder, loader=str), sorted(order)
    labels = order if kind in ("csv", "string parquet") else list(range(len(order)))
    pairs = list(zip(paths, labels, strict=True))
    if "parquet" in kind:
        table = pa.table({"image": [b""] * len(order), "label": labels})
        names = json.dumps({"info": {"features": {"label": {"names": order}}}})
        file = root / "a.parquet"
        pq.write_table(table.replace_schema_metadata({"huggingface": names} if kind == "parquet" else {}), file)
    elif "csv" in kind:
        (file := folder / "a.csv").write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in pairs))
    else:
        (file := folder / "a.txt").write_text("".join(f"{path} {label}\n" for path, label in pairs))
    return file, order


def read(source):
    images = open_source(source, "data.train", Path("/absent"), labelled=True)
    require_labels(images)
    return images


def in_memory(labels, classes=None):
    return ImageSet.whole(Pixels("a set", np.zeros((len(labels), 1, 1), np.uint8)), labels, classes)


def named(classes):
    return in_memory(range(len(classes)), list(classes))


@settings(max_examples=400)
@given(st.sampled_from(FAMILIES), st.sampled_from(NAMED_KINDS), st.sampled_from(NAMED_KINDS), st.data())
def test_an_image_keeps_its_class_in_every_mix_of_sources(family, train_kind, test_kind, data):
    orders = st.permutations(family)
    model = data.draw(st.none() | orders)
    tested = data.draw(orders)[: data.draw(st.integers(1, len(family)))]
    with tempfile.TemporaryDirectory() as root:
        train, train_truth = write(train_kind, Path(root, "train"), data.draw(orders))
        test, test_truth = write(test_kind, Path(root, "test"), tested)
        train, test = read(train), read(test)
    numbering = Numbering(train, data.draw(st.sampled_from([test, None])), model and len(model), model)
    assert [numbering.classes[label] for label in numbering.apply(train).labels] == train_truth
    assert [numbering.classes[label] for label in numbering.apply(test).labels] == test_truth
    assert not numbering.order_is_assumed
    assert numbering.classes == model if model else numbering.apply(train).labels.tolist() == train.labels.tolist()


@settings(max_examples=100)
@given(
    st.sampled_from(FAMILIES),
    st.sampled_from(["list", "numbered csv", "bare list", "bare parquet"]),
    st.sampled_from(["bare list", "bare parquet"]),
    st.data(),
)
def test_bare_numbers_mean_what_they_mean_in_the_training_set(family, train_kind, test_kind, data):
    order = data.draw(st.permutations(family))
    model = None if "bare" in train_kind else data.draw(st.none() | st.permutations(family))
    with tempfile.TemporaryDirectory() as root:
        train = read(write(train_kind, Path(root, "train"), order)[0])
        test = read(write(test_kind, Path(root, "test"), order[:-1])[0])
    numbering = Numbering(train, test, model and len(model), model)
    assert numbering.apply(test).labels.tolist() == numbering.apply(train).labels.tolist()[:-1]


@given(st.sampled_from(NAMED_KINDS), st.sampled_from(NAMED_KINDS))
def test_a_class_that_training_lacks_is_refused(train_kind, test_kind):
    with tempfile.TemporaryDirectory() as root:
        train = read(write(train_kind, Path(root, "train"), ["ant", "bee", "cat"])[0])
        test = read(write(test_kind, Path(root, "test"), ["ant", "bee", "wolf"])[0])
    with pytest.raises(InputError, match="Unknown class 'wolf'"):
        Numbering(train, test, None, None).apply(test)


ELEVEN = sorted(map(str, range(11)))


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        (named(ELEVEN), in_memory([2, 10]), [3, 2]),
        (in_memory(range(11)), named(ELEVEN), [0, 1, 10, *range(2, 10)]),
        (named("123"), in_memory([3, 1]), [2, 0]),
        (named("123"), in_memory([0, 1, 2]), [0, 1, 2]),
        (named("abc"), in_memory([2, 0]), [2, 0]),
        (named("cab"), in_memory([0, 1]), [0, 1]),
        (in_memory([0, 1, 2]), named("abc"), [0, 1, 2]),
        (named("12A"), named("1"), [0]),
        (named(["01", "02"]), named("2"), [1]),
        (named(["red_fox", "Ant"]), named(["ant", "Red fox"]), [1, 0]),
        (named("123"), in_memory([1, 2]), "may be the classes' names"),
        (named("123"), in_memory([7]), "Unknown class '7'"),
        (named("abc"), in_memory([0, 1]), "2 of the 3 classes"),
        (named("abc"), in_memory([1, 2, 3]), "has the label 3, but there are 3 classes"),
        (named(["type10", "type9"]), in_memory([0, 1]), "more than one order"),
        (in_memory([0, 1]), named(["type10", "type9"]), "sorted in two ways"),
        (in_memory([0, 1, 2]), named("ab"), "no names to match"),
        (named("ab"), named("xy"), "Unknown class 'x'"),
        (named(["Cat", "cat"]), named(["CAT"]), "matches several"),
    ],
)
def test_numbers_beside_names_are_right_or_refused(train, test, expected):
    numbering = Numbering(train, test, None, None)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            numbering.apply(test)
    else:
        assert numbering.apply(test).labels.tolist() == expected


@pytest.mark.parametrize("classes", [["c", "a"], {"0": "c", 1: "a", 7: "b"}])
def test_a_source_may_name_its_numbers(classes, tmp_path):
    test = read({"path": write("bare list", tmp_path, ["x", "y"])[0], "classes": classes})
    assert Numbering(named("abc"), test, None, None).apply(test).labels.tolist() == [2, 0]


def test_folders_name_a_lists_labels_despite_a_few_corrections_but_not_coarse_ones(tmp_path):
    class_folders(tmp_path, {"cat": 10, "dog": 10, "emu": 10}, shape=(1, 1))
    lines = [f"{name}/{i}.png {label}\n" for label, name in enumerate(("emu", "cat")) for i in range(10)]
    (tmp_path / "a.txt").write_text("".join(lines[1:]) + "emu/0.png 1\n")
    test = read(tmp_path / "a.txt")
    assert (
        Numbering(read({"path": tmp_path, "class_folders": True}), test, None, None).apply(test).labels.tolist()
        == [2] * 9 + [0] * 11
    )
    (tmp_path / "a.txt").write_text("".join(lines) + "dog/0.png 1\n")
    assert Numbering(read(tmp_path / "a.txt"), None, None, None).classes is None


def test_torch_wrappers_keep_the_names(tmp_path):
    first = ImageFolder(class_folders(tmp_path / "1", {"a": 1, "c": 2}))
    second = ImageFolder(class_folders(tmp_path / "2", {"b": 1, "c": 1}))
    images = read(Subset(ConcatDataset([first, second]), [4, 3, 0]))
    assert [images.classes[label] for label in images.labels] == ["c", "b", "a"]
    first.samples = first.samples[1:]  # which leaves its `targets` as they were
    assert read(first).labels.tolist() == [1, 1]


@pytest.mark.parametrize("model", [None, ["LABEL_0", "LABEL_1", "LABEL_2"], ["0", "1", "2"]])
def test_a_model_without_names_takes_the_datas_and_is_checked(model):
    train = named(["ant", "bee", "cat"])
    numbering = Numbering(train, None, 3, model)
    assert numbering.classes == train.classes and numbering.apply(named(["cat"])).labels.tolist() == [2]
    labels = np.arange(30) % 3
    numbering.require_model_order(labels, labels)
    with pytest.raises(InputError, match=r"--classes '\[cat, ant, bee\]'"):
        numbering.require_model_order((labels + 1) % 3, labels)
    with pytest.raises(InputError, match="checkpoint has 3 classes"):
        Numbering(named("ab"), None, 3, model)


def test_stale_names_are_checked_like_missing_ones():
    numbering = Numbering(named(["ant", "bee", "cat"]), None, 3, ["bee", "cat", "ant"])
    labels = np.arange(30) % 3
    numbering.require_model_order(labels, labels)
    with pytest.raises(InputError, match=r"--classes '\[ant, bee, cat\]'"):
        numbering.require_model_order((labels + 1) % 3, labels)


def test_a_model_with_other_names_is_refused():
    with pytest.raises(InputError, match="Unknown class 'a'"):
        Numbering(named("ab"), None, 2, ["x", "y"])


def test_bare_numbers_may_lack_the_models_last_classes():
    numbering = Numbering(in_memory([0, 1]), in_memory([2]), 3, ["x", "y", "z"])
    assert numbering.apply(in_memory([2])).labels.tolist() == [2] and numbering.apply(named("y")).labels.tolist() == [1]


@pytest.fixture(scope="module")
def imagenet():
    info = ImageNetInfo()
    return {
        "ids": info.label_names(),
        "transformers": info.label_descriptions(),
        "torchvision": ResNet18_Weights.DEFAULT.meta["categories"],
    }


@pytest.mark.parametrize("spelling", ["ids", "transformers", "torchvision"])
def test_imagenets_classes_by_any_of_their_names(spelling, imagenet):
    def outputs(train):
        return Numbering(train, None, 1000, imagenet[spelling]).apply(train).labels.tolist()

    for names in imagenet.values():
        assert outputs(named(names)) == list(range(1000))
    assert outputs(named(["n03126707", "n01440764", "n02012849"])) == [517, 0, 134]
    assert outputs(named(["golf_ball", "Tench", "chainsaw"])) == [574, 0, 491]
    with pytest.raises(InputError, match="Unknown class 'okapi'"):
        outputs(named(["tench", "okapi"]))


def predictions(rng, labels, count, accuracy):
    return np.where(rng.random(len(labels)) < accuracy, labels, rng.integers(count, size=len(labels)))


def long_tailed(rng, count, size):
    prior = 0.02 ** np.linspace(0, 1, count)
    return rng.choice(count, size, p=prior / prior.sum())


@pytest.mark.parametrize(("count", "accuracy"), [(2, 0.9), (10, 0.6), (100, 0.5), (1000, 0.7)])
def test_a_wrong_order_is_found_and_the_advice_mends_it(count, accuracy):
    rng = np.random.default_rng(0)
    labels = long_tailed(rng, count, 2000)
    predicted = count - 1 - predictions(rng, labels, count, accuracy)
    with pytest.raises(InputError) as caught:
        require_class_order(predicted, labels, count, None)
    advised = yaml.safe_load(shlex.split(str(caught.value).partition("--classes")[2])[0])
    train = in_memory([*labels, count - 1])
    assert np.mean(Numbering(train, None, count, advised).apply(train).labels[:-1] == predicted) > accuracy - 0.05


def test_timms_order_is_named_even_if_few_classes_move():
    names = sorted([f"a{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"] + ["type8", "type9", "type10"])
    outputs = np.array([sorted(names, key=natural_key).index(name) for name in names])
    labels = np.arange(600) % len(names)
    predicted = outputs[predictions(np.random.default_rng(0), labels, len(names), 0.8)]
    with pytest.raises(InputError, match=r"timm's natural order.*az, type8, type9, type10\]"):
        require_class_order(predicted, labels, len(names), names)


@pytest.mark.parametrize("count", [2, 3, 10, 100])
@pytest.mark.parametrize("size", [4, 12, 60, 1000])
def test_no_false_alarm(count, size):
    rng = np.random.default_rng(count * size)
    for _ in range(10):
        labels = long_tailed(rng, count, size)
        right = predictions(rng, labels, count, 0.9)
        is_tail = labels >= count / 2
        for predicted in (
            predictions(rng, labels, count, 0),
            predictions(rng, labels, count, 0.2),
            np.full(size, count - 1),
            np.where(is_tail, labels // 2, right),
            np.where(is_tail, rng.integers(count // 2, count, size=size), right),
        ):
            require_class_order(predicted, labels, count, None)


def test_a_sets_own_numbering_shows_in_the_predictions():
    numbering = Numbering(named("abc"), None, None, None)
    test = in_memory(np.arange(30) % 3)
    assert not numbering.is_matched_by_name(test) and numbering.is_matched_by_name(named("b"))
    numbering.require_set_order(test.labels, test)
    with pytest.raises(InputError, match="images of 'a' look like 'c'"):
        numbering.require_set_order(2 - test.labels, test)
