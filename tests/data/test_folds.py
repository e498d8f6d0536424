import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ltood
from ltood.data.splitting.folds import ALWAYS_TRAINED, assign_folds
from tests.support import noise

SIZES = st.lists(st.integers(1, 25), min_size=2, max_size=6)


@given(SIZES, st.integers(1, 4))
def test_a_series_of_shots_is_never_split_and_every_class_always_trains(scenes_a_class, shots):
    rng = np.random.default_rng(0)
    scene_labels = np.repeat(np.arange(len(scenes_a_class) + 1), [12, *scenes_a_class])
    scenes = np.repeat(np.arange(len(scene_labels)), shots)
    vectors = rng.normal(size=(len(scene_labels), 32))[scenes] + 0.05 * rng.normal(size=(len(scenes), 32))
    labels = scene_labels[scenes]
    folds = assign_folds(vectors, labels)
    assert all(len(set(folds[scenes == scene])) == 1 for scene in set(scenes))
    assert all(set(labels[folds != fold]) == set(labels) for fold in range(5))
    assert set(folds[labels == 0]) == set(range(5))


@given(SIZES, st.integers(1, 12))
def test_a_group_stays_together_across_classes(sizes, group_count):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    groups = rng.integers(group_count, size=len(labels))
    folds = assign_folds(rng.normal(size=(len(labels), 8)), labels, groups)
    assert all(len(set(folds[groups == group])) == 1 for group in set(groups))
    assert all(set(labels[folds != fold]) == set(labels) for fold in range(5))


def test_a_class_of_one_image_is_always_trained_on_and_one_of_two_takes_turns():
    labels = np.repeat([0, 1, 2], [30, 2, 1])
    folds = assign_folds(np.random.default_rng(0).normal(size=(33, 16)), labels)
    assert folds[-1] == ALWAYS_TRAINED and len({*folds[30:32], ALWAYS_TRAINED}) == 3


def test_with_no_val_or_test_whole_series_are_held_out_of_a_folder(tmp_path):
    for scene in range(30):
        (folder := tmp_path / "ab"[scene % 2]).mkdir(exist_ok=True)
        picture = noise(scene, 4, 4).resize((40, 40))
        for shot in range(3):
            Image.blend(picture, noise(1000 + 3 * scene + shot, 40, 40), 0.05).save(folder / f"{scene}-{shot}.jpg")
    splits = ltood.LongTailData(train=str(tmp_path)).load()
    train, val = ({s.name(i).rpartition("-")[0] for i in range(len(s))} for s in (splits.train, splits.val))
    assert splits.held_out and not train & val and 3 <= len(val) <= 9 and len(splits.train) + len(splits.val) == 90


@given(st.lists(st.integers(3, 8), min_size=2, max_size=4))
def test_a_few_loose_series_are_not_cut_to_make_ten_clusters(scenes_a_class):
    rng = np.random.default_rng(0)
    scene_labels = np.repeat(np.arange(len(scenes_a_class)), scenes_a_class)
    scenes = np.repeat(np.arange(len(scene_labels)), 10)
    vectors = rng.normal(size=(len(scene_labels), 256))[scenes] + 0.6 * rng.normal(size=(len(scenes), 256))
    folds = assign_folds(vectors, scene_labels[scenes])
    assert all(len(set(folds[scenes == scene])) == 1 for scene in set(scenes))
