import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import ltood
from ltood.data.images import ImageSet, Pixels
from ltood.data.splitting import series
from ltood.data.splitting.folds import ALWAYS_TRAINED, assign_folds, held_out, units_of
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


def is_whole(folds, sets):
    return all(len(set(folds[sets == one])) == 1 for one in set(sets))


@pytest.mark.parametrize(("width", "blur"), [(16, 0.05), (64, 0.2), (384, 0.3)])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_series_are_found_among_single_images_at_any_scale_and_width(width, blur, scale):
    rng = np.random.default_rng(0)
    scenes = np.repeat(np.arange(240), np.tile([1, 1, 2, 6], 60))
    labels = scenes // 80
    vectors = 3 * rng.normal(size=(3, width))[labels] + rng.normal(size=(240, width))[scenes]
    vectors = scale * (100 + vectors + blur * rng.normal(size=vectors.shape))
    units = units_of(vectors, labels, None, by_scene=False)
    assert is_whole(units, scenes) and is_whole(scenes, units)
    assert is_whole(assign_folds(vectors, labels), scenes)


@pytest.mark.parametrize("width", [8, 64, 300])
@pytest.mark.parametrize("lighting", [0, 30])
def test_independent_images_by_day_and_night_are_dealt_singly_and_evenly(width, lighting):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(6), [100, 60, 33, 12, 5, 2])
    vectors = rng.normal(size=(len(labels), width)) + lighting * (np.arange(len(labels)) % 2)[:, None]
    assert len(set(units_of(vectors, labels, None, by_scene=True))) >= 0.97 * len(labels)
    folds = assign_folds(vectors, labels)
    assert all(np.ptp(np.bincount(folds[labels == label], minlength=5)) <= 1 for label in set(labels))
    assert (folds == assign_folds(vectors, labels)).all() and (folds[:35] != folds[5:40]).any()


@pytest.mark.parametrize("night", [False, True])
def test_a_fifth_of_independent_digits_gives_the_accuracy_on_new_ones(night):
    digits = load_digits()
    order = np.random.default_rng(0).permutation(1797)
    clean, labels = digits.data[order], digits.target[order]
    pixels = (15 * clean.reshape(-1, 8, 8)).astype(np.uint8)
    is_dark = np.arange(1797) % 2 == 0
    if night:
        pixels = np.where(is_dark[:, None, None], pixels // 3, 120 + pixels // 2)
    held = held_out(ImageSet.whole(Pixels("digits", pixels[:700]), labels[:700]))
    model = KNeighborsClassifier(1).fit(clean[:700][~held], labels[:700][~held])
    reported, real = model.score(clean[:700][held], labels[:700][held]), model.score(clean[700:], labels[700:])
    assert abs(reported - real) < 2.5 * np.sqrt(real * (1 - real) / held.sum()) and abs(held.sum() - 140) <= 2
    assert np.bincount((2 * labels + is_dark)[:700][~held], minlength=20).min() >= 15


def test_copies_stay_together_under_other_labels_and_in_a_class_of_nothing_else():
    rng = np.random.default_rng(0)
    pictures = np.r_[np.arange(100), np.arange(20), [100] * 4]
    labels = np.r_[np.arange(100) % 2, [2] * 20, [3] * 4]
    for blur in (0, 0.05):
        vectors = rng.normal(size=(101, 48))[pictures] + blur * rng.normal(size=(124, 48))
        folds = assign_folds(vectors, labels)
        assert is_whole(folds, pictures) and (folds[labels == 3] == ALWAYS_TRAINED).all()


def test_a_black_frame_from_every_camera_does_not_make_them_one():
    vectors = np.random.default_rng(0).normal(size=(100, 32))
    vectors[::10] = 0
    cameras = np.arange(100) // 10
    folds = assign_folds(vectors, np.arange(100) % 2, cameras)
    assert is_whole(folds, cameras) and np.bincount(folds).tolist() == [20] * 5


def test_a_set_of_many_blocks_keeps_its_copies_and_series(monkeypatch):
    monkeypatch.setattr(series, "BLOCK", 128)
    rng = np.random.default_rng(0)
    scenes = np.r_[np.repeat(np.arange(300), 3), [300] * 200]
    vectors = rng.normal(size=(301, 32))[scenes] + 0.1 * rng.normal(size=(1100, 32)) * (scenes < 300)[:, None]
    units = units_of(vectors, scenes % 2, None, by_scene=True)
    assert is_whole(scenes, units) and 301 <= len(set(units)) <= 304 and len(set(units[-200:])) == 1


@pytest.mark.parametrize("labels", [[], [0], [0, 1], [0, 0, 1, 1]])
def test_nothing_is_held_out_of_images_that_are_all_alike(labels):
    assert assign_folds(np.ones((len(labels), 3)), np.array(labels)).tolist() == [ALWAYS_TRAINED] * len(labels)
