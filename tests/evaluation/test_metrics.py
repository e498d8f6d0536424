import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import average_precision_score, roc_auc_score

import ltood
from ltood.data.splitting.longtail import shot_groups
from ltood.metrics import bootstrap, metrics
from ltood.metrics.by_detector import detector_metrics
from ltood.metrics.thresholds import PValues, Scores
from ltood.results import les

ID, OOD = np.arange(1000) / 1000, 0.2003 + 1.3 * np.sqrt(np.arange(200) / 200)
A = (0.897235, 0.509, 0.335, 0.794772, 0.973940)
VECTORS = {
    "A": (ID, OOD, A),
    "large": (1e4 * ID + 1000, 1e4 * OOD + 1000, A),
    "negative": (ID - 1000, OOD - 1000, A),
    "flipped": (-ID, -OOD, (0.102765, 1, 1, 0.092019, 0.666240)),
    "coarse": (np.floor(10 * ID), np.floor(10 * OOD), (0.897, 0.6, 0.38, 0.770076, 0.970553)),
    "ties": ([0, 0, 1, 1, 1, 2, 2, 3], [1, 2, 2, 3, 3], (0.7625, 0.75, 1, 0.586147, 0.814423)),
    "constant": ([7] * 5, [7] * 3, (0.5, 1, 1, 0.375, 0.625)),
    "apart": ([1, 2, 3], [4, 5], (1, 0, 0, 1, 1)),
    "float64": (
        [1e9 + x for x in range(4)],
        [1e9 + 1.5, 1e9 + 2.5, 1e9 + 4],
        (0.75, 0.5, 0.666667, 0.755556, 0.854167),
    ),
}
SCORES = st.lists(st.integers(-5, 5).map(lambda x: x * 100.0) | st.floats(-1e9, 1e9), min_size=1, max_size=40)


@pytest.mark.parametrize("case", VECTORS)
def test_reference_vectors(case):
    known, ood, expected = VECTORS[case]
    found = ltood.ood_metrics(known, ood)
    keys = ("auroc", "fpr95", "fpr95_id", "aupr_out", "aupr_in")
    assert [found[key] / 100 for key in keys] == pytest.approx(expected, abs=2e-6)


@given(SCORES, SCORES)
def test_agrees_with_scikit_learn(known, ood):
    found, truth, scores = ltood.ood_metrics(known, ood), np.r_[[0] * len(known), [1] * len(ood)], np.r_[known, ood]
    assert found["auroc"] == pytest.approx(100 * roc_auc_score(truth, scores), abs=1e-4)
    assert found["aupr_out"] == pytest.approx(100 * average_precision_score(truth, scores), abs=1e-4)
    assert found["aupr_in"] == pytest.approx(100 * average_precision_score(1 - truth, -scores), abs=1e-4)


@pytest.mark.parametrize("known", [[], [1.0, np.nan]])
def test_empty_and_nan_scores_are_refused(known):
    with pytest.raises(ltood.InputError):
        ltood.ood_metrics(known, [1.0])


def test_group_accuracy_is_by_class_and_leaves_out_absent_classes():
    groups = shot_groups(np.array([5, 100, 50, 90, 10, 40]))  # many: 1, 3; medium: 2, 5, 4; few: 0
    found = metrics.accuracy(np.array([1, 1, 1, 0, 2]), np.array([1, 1, 1, 3, 2]), groups)
    assert found == {"all": 80, "many": 50, "medium": 100, "few": None}


def test_oscr_is_the_area_under_its_curve():
    rng = np.random.default_rng(0)
    known, ood, is_right = rng.integers(9, size=60), rng.integers(3, 12, size=40), rng.random(60) < 0.7
    thresholds = np.arange(-1, 13)
    curve = [((ood <= t).mean(), ((known <= t) & is_right).mean()) for t in thresholds]
    accepted, right = zip(*curve, strict=True)
    assert metrics.oscr(known, is_right, ood) == pytest.approx(100 * np.trapezoid(right, accepted))


def test_les():
    assert les(80, {"train_seconds": 72, "devices": 4}) == pytest.approx(3)
    assert les(80, None) is None
    assert les(80, {"train_seconds": 72, "devices": 4, "excludes": "pretraining"}) is None


def test_a_threshold_keeps_its_share_of_new_images_on_average():
    rng = np.random.default_rng(0)
    kept = [
        PValues.from_held_out(rng.random(39)).threshold(95) for _ in range(4000)
    ]  # for uniform scores, the share kept
    assert np.mean(kept) == pytest.approx(0.95, abs=0.003)


def test_listed_id_images_move_to_the_id_side_of_their_own_set():
    ood = {"mixed": np.array([9.0, 5, 6]), "plain": np.array([5.0, 6])}
    moved = {"mixed": np.array([3, -1, -1]), "plain": np.array([-1, -1])}
    test, counts = np.array([1.0, 2, 7]), np.array([50, 20, 10, 5])
    scores = Scores(test, ood, np.array([4.0]), np.array([0, 1, 3]), moved, np.ones(3, bool), counts)
    found = detector_metrics(scores, {"plain": "far"}, 95)
    assert found["sets"]["mixed"]["auroc"] == pytest.approx(50)
    assert found["sets"]["plain"]["auroc"] == found["ood_groups"]["far"]["auroc"] == pytest.approx(200 / 3)
    assert found["mean"]["auroc"] == pytest.approx((50 + 200 / 3) / 2)
    assert found["shots"]["many"] == {"auroc": 100, "fpr95": 0, "rejected": 0}
    assert found["shots"]["few"] == {"auroc": 0, "fpr95": 100, "rejected": 100}


def test_a_weighted_auroc_is_that_of_the_resample():
    rng = np.random.default_rng(0)
    known, ood, times = rng.integers(9, size=30), rng.integers(3, 12, size=20), rng.integers(3, size=(50, 4))
    for found, column in zip(bootstrap.weighted_auroc(known, ood, times[:30], times[30:]), times.T, strict=True):
        assert found == pytest.approx(100 * roc_auc_score(np.arange(50) >= 30, np.r_[known, ood], sample_weight=column))


def test_paired_intervals_tell_a_small_steady_lead_from_noise():
    rng = np.random.default_rng(0)
    known, ood = rng.normal(size=500), rng.normal(1, size=500)

    def scores(known, ood):
        return Scores(known, {"a": ood}, known, np.zeros(500, int), {"a": np.full(500, -1)}, None, np.array([9]))

    draws = bootstrap.resampled_auroc(
        [{"a": scores(known, ood), "b": scores(known, ood + 0.02), "c": scores(known, ood[::-1])}]
    )
    assert draws["a"].std() == pytest.approx(1.5, abs=0.2)  # Hanley and McNeil's standard error
    assert bootstrap.interval(draws["b"] - draws["a"])[0] > 0
    low, high = bootstrap.interval(draws["c"] - draws["a"])
    assert low < 0 < high


def test_a_threshold_keeps_rare_classes_that_score_higher_and_its_p_values_agree():
    rng, sizes = np.random.default_rng(0), np.array([300, 150, 90, 60, 40, 25])
    labels, means = np.repeat(np.arange(6), sizes), np.array([0, 0, 0.5, 1, 2, 2])
    is_rare = sizes[labels] <= 40
    rejected = []
    for _ in range(300):
        scores = rng.normal(means[labels])
        fair, pooled = PValues.from_held_out(scores, labels, is_rare), PValues.from_held_out(scores)
        rejected.append([norm.sf(one.threshold(95) - 2) for one in (fair, pooled)])
        new = rng.normal(2, 2, 50)
        assert np.array_equal(fair.of(new) <= 0.05, new > fair.threshold(95))
    fair, pooled = np.mean(rejected, 0)
    assert 0.03 < fair < 0.065 and pooled > 0.2
