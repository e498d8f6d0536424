import numpy as np
import pytest
from scipy.stats import norm

from ltood.metrics import bootstrap
from ltood.metrics.thresholds import Scores
from tests.reporting.false_alarms import rates


def scores(known, ood):
    return Scores(
        known, {"a": ood}, known, np.zeros(len(known), int), {"a": np.full(len(ood), -1)}, None, np.ones(1, int)
    )


def interval(known, ood):
    measured = 100 * np.mean(ood[:, None] > known)
    return bootstrap.interval(bootstrap.resampled_auroc([{"d": scores(known, ood)}], 200)["d"], measured)


def test_a_perfect_separation_is_as_sure_as_its_smaller_side_is_large():
    known = np.linspace(0, 1, 400)
    found = [interval(known, np.full(images, 2.0)) for images in (1, 20, 400)]
    assert [high for _, high in found] == [100] * 3
    assert found[0][0] < 25 < 80 < found[1][0] < 97 < 99 < found[2][0] < 100
    assert interval(np.zeros(1), np.ones(400))[0] < 25


@pytest.mark.parametrize(("images", "shift"), [(1, 1), (3, 2), (10, 3), (40, 1)])
def test_the_intervals_hold_the_true_auroc(images, shift):
    rng = np.random.default_rng(0)
    truth = 100 * norm.cdf(shift / np.sqrt(2))
    found = [interval(rng.normal(size=60), rng.normal(shift, size=images)) for _ in range(100)]
    assert sum(low <= truth <= high for low, high in found) >= 90


def test_one_image_cannot_tell_two_detectors_apart():
    known = np.linspace(0, 1, 100)
    draws = bootstrap.resampled_auroc(
        [{"good": scores(known, np.array([2.0])), "bad": scores(known, np.array([-1.0]))}]
    )
    assert bootstrap.interval(draws["good"] - draws["bad"])[0] < 0


@pytest.mark.parametrize(
    "study", [(3, 3, 3, (0, 0)), (2, 5, 3, (0.3, 4))], ids=["only the images vary", "a few unstable seeds"]
)
def test_equal_methods_are_seldom_called_different(study):
    ours, images_alone = rates(150, *study)
    assert ours <= 7 < images_alone


def test_a_clear_gain_is_found():
    assert rates(40, 5, 5, 1, (1, 1), gain=10)[0] > 90
