import gzip
import hashlib
import io
import pickle
import struct
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat
from torchvision.datasets import CIFAR10, DTD, MNIST, SVHN

import ltood
from ltood.data.sources.source import open_source
from ltood.data.sources.standard import ARCHIVES, read_standard
from ltood.data.splitting.longtail import leftover, long_tail, long_tail_counts, shot_groups
from tests.support import noise, serving

CIFAR10_LT = [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]


def test_the_standard_counts():
    assert long_tail_counts(5000, 10, 100) == CIFAR10_LT
    assert [sum(long_tail_counts(500, 100, ratio)) for ratio in (100, 50, 10)] == [10847, 12608, 19573]
    assert [sum(long_tail_counts(5000, 10, ratio)) for ratio in (50, 10)] == [13996, 20431]


@pytest.mark.parametrize(
    "profile",
    [
        *((*cifar, ratio) for cifar in ((5000, 10), (500, 100)) for ratio in (10, 50, 100)),
        (1280, 100, 256),
        (490, 100, 98),
    ],
)
def test_the_standard_sets_of_up_to_100_classes_are_cut_into_thirds(profile):
    counts = np.array(long_tail_counts(*profile))
    groups = shot_groups(counts)
    assert (groups["many"] == (counts > counts[int(0.34 * len(counts))])).all()
    assert (groups["few"] == (counts < counts[int(0.67 * len(counts))])).all()


@pytest.mark.parametrize(
    "counts",
    [
        long_tail_counts(1280, 1000, 256),
        np.repeat([1280, 101, 100, 20, 19, 5], [1, 384, 79, 400, 6, 130]),  # ImageNet-LT's 385, 479 and 136
        long_tail_counts(4980, 365, 996),
        long_tail_counts(1000, 8142, 500),
    ],
)
def test_the_standard_sets_of_more_classes_are_cut_at_100_and_20_images(counts):
    groups = shot_groups(counts := np.array(counts))
    assert (groups["many"] == (counts > 100)).all() and (groups["few"] == (counts < 20)).all()


@pytest.mark.parametrize("others", [[40, 30, 20], [200, 100], long_tail_counts(500, 89, 10), [9] * 150 + [10]])
@pytest.mark.parametrize("scale", [1, 10])
def test_a_new_class_of_four_leaves_eleven_of_five_few_shot(others, scale):
    counts = scale * np.array([*others, *[5] * 11, 4])
    assert shot_groups(counts[:-1])["few"][-11:].all() and shot_groups(counts)["few"][-12:].all()


@given(st.lists(st.tuples(st.integers(1, 600), st.integers(1, 60)), min_size=1, max_size=8), st.integers(1, 600))
def test_a_class_stays_few_shot_until_smaller_ones_fill_that_end(steps, added):
    counts = np.repeat(*zip(*steps, strict=True))
    after = np.append(counts, added)
    left = counts[shot_groups(counts)["few"] & ~shot_groups(after)["few"][:-1] & (2 * counts <= counts.max())]
    assert len(set(left)) <= 1
    for size in set(left):
        ranked = min(len(after), 100)
        assert len(left) < ranked / 20 or np.sum(after < size) >= ranked - 1 - int(0.67 * ranked)
        assert size >= min(20, counts.max() / 20)


@pytest.mark.parametrize("imbalance", [3, 10, 30])
def test_no_cut_jumps_as_small_classes_are_added(imbalance):
    counts = np.array(long_tail_counts(5000, 140, imbalance))
    for classes in range(2, 140):
        before, after = shot_groups(counts[:classes]), shot_groups(counts[: classes + 1])
        assert all(np.sum(before[end] != after[end][:-1]) <= 1 for end in ("many", "few"))


@given(st.integers(1, 60), st.integers(0, 100))
def test_leftover_gives_no_image_of_a_group_that_is_trained_on(group_count, seed):
    labels = np.repeat([0, 1, 2], 30)
    groups = np.random.default_rng(seed).integers(group_count, size=90)
    kept = long_tail(labels, 10)
    assert leftover(labels, kept, groups).tolist() == [i for i in range(90) if groups[i] not in groups[kept]]
    assert leftover(labels, kept).tolist() == np.flatnonzero(~kept).tolist()


@pytest.mark.parametrize(
    ("counts", "sizes"),
    [
        ([5000] * 5 + [50] * 5, [5, 0, 5]),
        ([1000, 10], [1, 0, 1]),
        ([1000, 100, 10], [1, 1, 1]),
        ([1000] + [10] * 9, [1, 0, 9]),
        ([1000] * 9 + [10], [9, 0, 1]),
        ([1000] * 100 + [50] * 100, [100, 0, 100]),
        ([50] * 10, [0, 10, 0]),
        ([*range(200, 133, -1), 40, 40, 40, *range(39, 9, -1)], [34, 36, 30]),
        (long_tail_counts(1280, 1000, 256), [458, 292, 250]),
    ],
)
def test_groups_of_other_shapes(counts, sizes):
    assert [mask.sum() for mask in shot_groups(np.array(counts)).values()] == sizes


@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 90)), max_size=4), st.integers(1, 500))
def test_imbalanced_data_has_both_ends_in_order(steps, smallest):
    counts = np.array([smallest, 2 * smallest, *(size for size, repeats in steps for _ in range(repeats))])
    many, medium, few = (counts[mask] for mask in shot_groups(counts).values())
    assert len(many) + len(medium) + len(few) == len(counts) and few.max() > 0
    assert many.min() > few.max() and all(many.min() > size > few.max() for size in medium)


@given(st.permutations(range(10)))
def test_groups_follow_counts_not_labels(order):
    counts = np.array(CIFAR10_LT)[order]
    assert sorted(counts[shot_groups(counts)["few"]]) == [50, 83, 139]


def test_an_uneven_set_keeps_its_own_order_of_sizes():
    labels = np.repeat([0, 1, 2], [30, 100, 60])
    assert np.bincount(labels[long_tail(labels, 100)]).tolist() == [1, 100, 10]


@pytest.fixture
def cifar_archive(monkeypatch):
    """An archive in CIFAR-10's format. An image's first two red values are its row number."""
    labels = np.random.default_rng(0).permutation(np.arange(1000) % 10)
    rows = np.zeros((1200, 3072), np.uint8)
    rows[:, 0], rows[:, 1], rows[:, 1024] = *np.divmod(np.arange(1200), 256), 200
    names = [f"data_batch_{i}" for i in range(1, 6)] + ["test_batch"]
    parts = zip(names, np.split(rows, 6), np.split(np.r_[labels, np.arange(200) % 10], 6), strict=True)
    members = {name: pickle.dumps({"data": data, "labels": of.tolist()}) for name, data, of in parts}
    members["batches.meta"] = pickle.dumps({"label_names": list("abcdefghij")})
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(f"cifar-10-batches-py/{name}")).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    md5 = {name: hashlib.md5(content).hexdigest() for name, content in members.items()}
    monkeypatch.setattr(CIFAR10, "train_list", [[name, md5[name]] for name in names[:5]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", md5["test_batch"]]])
    monkeypatch.setattr(CIFAR10, "meta", CIFAR10.meta | {"md5": md5["batches.meta"]})
    monkeypatch.setattr(CIFAR10, "tgz_md5", hashlib.md5(buffer.getvalue()).hexdigest())
    return buffer.getvalue(), labels


def test_cifar_is_downloaded_and_cut_to_the_first_images_of_each_class(cifar_archive, tmp_path, monkeypatch):
    content, labels = cifar_archive
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path))
    data = ltood.LongTailData(train="cifar10", val="leftover", test="cifar10", imbalance=10)
    with serving(lambda path, body: (200, content, None)) as url:
        monkeypatch.setattr(CIFAR10, "url", f"{url}/cifar.tar.gz")
        data.load()
    sizes = [100, 77, 59, 46, 35, 27, 21, 16, 12, 10]
    assert data.counts.tolist() == sizes and data.classes == list("abcdefghij") and len(data.test) == 200

    def row_numbers(images):
        return [
            256 * int(a[0, 0, 0]) + int(a[0, 1, 0]) for a in (np.asarray(images.open(i)) for i in range(len(images)))
        ]

    assert row_numbers(data.train) == sorted(i for c in range(10) for i in np.flatnonzero(labels == c)[: sizes[c]])
    assert data.train.open(0).getpixel((0, 0))[1] == 200
    assert len(data.val) > 0 and not set(row_numbers(data.val)) & set(row_numbers(data.train))


@pytest.mark.parametrize("reply", [(200, b"<html>moved</html>", None), (503, b"", None)])
def test_a_failed_download_says_so(reply, tmp_path, monkeypatch):
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path))
    with serving(lambda path, body: reply) as url:
        monkeypatch.setattr(CIFAR10, "url", f"{url}/cifar.tar.gz")
        with pytest.raises(ltood.InputError, match=r"data\.train: Cannot download cifar10"):
            ltood.LongTailData(train="cifar10", test="cifar10").load()


def test_an_archive_of_image_files_is_unpacked_once(tmp_path, monkeypatch):
    noise(0).save(tmp_path / "a.jpg")
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.add(tmp_path / "a.jpg", "dtd/images/banded/a.jpg")
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path))
    md5 = hashlib.md5(buffer.getvalue()).hexdigest()
    with serving(lambda path, body: (200, buffer.getvalue(), None)) as url:
        monkeypatch.setitem(ARCHIVES, "textures", (f"{url}/dtd.tar.gz", md5, "dtd/images"))
        assert len(read_standard("textures", "test", tmp_path)) == 1
    assert read_standard("textures", "test", tmp_path).open(0).size == (24, 20)


def test_the_textures_are_torchvisions():
    assert ARCHIVES["textures"][:2] == (DTD._URL, DTD._MD5)


@pytest.mark.parametrize(
    ("name", "folder"),
    [("textures", "dtd/dtd/images/banded"), ("textures", "dtd/images/banded"), ("places365", "val_256")],
)
def test_torchvisions_image_files_are_found(name, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ltood.runtime.downloads.download", None)
    (tmp_path / folder).mkdir(parents=True)
    noise(0).save(tmp_path / folder / "a.jpg")
    assert read_standard(name, "test", tmp_path).name(0) == str(tmp_path / folder / "a.jpg")


@pytest.mark.parametrize("folder", [".", "cifar10"])
def test_an_archive_in_the_root_is_used_and_the_root_is_not_written_to(cifar_archive, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ltood.runtime.downloads.download", None)
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path / "cache"))
    (home := tmp_path / "root" / folder).mkdir(parents=True)
    (home / CIFAR10.filename).write_bytes(cifar_archive[0])
    assert len(open_source("cifar10", "data.test", tmp_path / "root", labelled=True)) == 200
    assert [path.name for path in home.iterdir()] == [CIFAR10.filename]


def test_mnist_and_svhn_are_downloaded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path))
    savemat(mat := io.BytesIO(), {"X": np.full((32, 32, 3, 2), 7, np.uint8), "y": [[10], [3]]})
    images = gzip.compress(struct.pack(">4I", 2051, 2, 28, 28) + bytes([9] * 2 * 28 * 28))
    labels = gzip.compress(struct.pack(">2I", 2049, 2) + bytes([4, 5]))
    files = {name: images if "images" in name else labels for name, _ in MNIST.resources}
    monkeypatch.setattr(MNIST, "resources", [(name, hashlib.md5(files[name]).hexdigest()) for name in files])
    files["test_32x32.mat"] = mat.getvalue()
    with serving(lambda path, body: (200, files[path[1:]], None)) as url:
        monkeypatch.setattr(MNIST, "mirrors", [f"{url}/"])
        svhn = [f"{url}/test_32x32.mat", "test_32x32.mat", hashlib.md5(mat.getvalue()).hexdigest()]
        monkeypatch.setitem(SVHN.split_list, "test", svhn)
        assert read_standard("mnist", "test", tmp_path).labels.tolist() == [4, 5]
        assert read_standard("svhn", "test", tmp_path).labels.tolist() == [0, 3]
    assert read_standard("mnist", "test", tmp_path).open(1).getpixel((0, 0)) == (9, 9, 9)
    assert read_standard("svhn", "test", tmp_path).open(1).getpixel((0, 0)) == (7, 7, 7)


@pytest.fixture(scope="module")
def ilsvrc(tmp_path_factory):
    root = tmp_path_factory.mktemp("ilsvrc")
    for label in range(1000):
        for part, count in (("train", 60 if label < 100 else 1), ("val", 1)):
            (folder := root / part / f"n{label:08}").mkdir(parents=True)
            for i in range(count):
                (folder / f"{i}.JPEG").touch()
    return root


def imagenet100(root):
    sources = {split: f"imagenet100_lt:{split}" for split in ("train", "val", "test", "aux")}
    data = ltood.LongTailData(root, **sources, ood={"a": "imagenet100_lt:ood"}, ood_val={"a": "imagenet100_lt:ood_val"})
    data.load()
    sets = [data.train, data.val, data.test, data.ood["a"], data.ood_val["a"], data.aux]
    return data, [[images.name(i) for i in range(len(images))] for images in sets]


def test_imagenet100_is_seeded_and_its_parts_share_nothing(ilsvrc):
    data, names = imagenet100(ilsvrc)
    assert data.num_classes == 100 and data.counts.min() == 5 and data.counts.max() == 40
    assert data.counts.tolist() != sorted(data.counts, reverse=True)
    assert names == imagenet100(ilsvrc)[1]
    assert len({name for part in names for name in part}) == sum(map(len, names))
    wnids = [{name.split("/")[-2] for name in part} for part in names[2:]]
    assert [*map(len, wnids), len(set.union(*wnids))] == [100, 200, 20, 500, 820]


def test_imagenet100_takes_the_first_labels_of_the_lists_where_they_are(ilsvrc, tmp_path):
    for part in ("train", "val"):
        (tmp_path / part).symlink_to(ilsvrc / part)
    for split, i in (("train", 0), ("val", 1)):
        lines = [f"train/n{label:08}/{i}.JPEG {label}\r\n" for label in range(1000)]
        (tmp_path / f"ImageNet_LT_{split}.txt").write_text("".join(lines))
    data, names = imagenet100(tmp_path)
    assert data.counts.tolist() == [1] * 100 and names[1][99].endswith("n00000099/1.JPEG")


@pytest.mark.parametrize("form", ["val/{label}.JPEG {label}\n", "val/n{label:08}/{label}.JPEG {label}\n"])
def test_both_forms_of_the_test_list_over_a_flat_val(form, ilsvrc, tmp_path):
    (tmp_path / "train").symlink_to(ilsvrc / "train")
    (tmp_path / "val").mkdir()
    for label in range(1000):
        (tmp_path / f"val/{label}.JPEG").touch()
    (tmp_path / "ImageNet_LT_test.txt").write_text("".join(form.format(label=label) for label in range(1000)))
    for source in ("imagenet_lt:test", "ImageNet_LT_test.txt"):
        images = open_source(source, "data.test", tmp_path, labelled=True)
        assert images.labels[7] == 7 and images.name(7) == str(tmp_path / "val/7.JPEG")
