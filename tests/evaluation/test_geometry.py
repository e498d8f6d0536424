import json

import numpy as np
import pytest
import torch
from scipy.stats import entropy

from ltood.detectors import Training
from ltood.metrics import geometry as module


def geometry(features, labels, classes, weight, ridges):
    return module.geometry(Training({"features": features}, labels, weight), classes, ridges)


def test_scatter_and_spectra_of_constructed_features():
    # Each class steps +-1 along axis 0, which the head sees, and +-spread along axis 2, which it does not.
    def cross(spread, centre):
        return torch.tensor([[1.0, 0, 0], [-1, 0, 0], [0, 0, spread], [0, 0, -spread]]) + torch.tensor([0, centre, 0])

    features = torch.cat([cross(1, 5.0), cross(3, 9.0), torch.ones(1, 3)])
    weight = torch.tensor([[2.0, 0, 0], [1, 1, 0], [3, 1, 0]])  # of rank 2
    found = geometry(features, np.array([0] * 4 + [1] * 4 + [2]), 3, weight, {"rp_md": 0.1, "mahalanobis": 0.1})
    assert found["null_scatter"]["classes"] == [pytest.approx(2 / 3), pytest.approx(18 / 3), None]
    pooled = found["spectra"]["rp_md"]
    assert pooled["eigenvalues"] == pytest.approx([20 / 6, 4 / 6, 0], abs=1e-4)
    assert pooled["effective_rank"] == pytest.approx(np.exp(-5 / 6 * np.log(5 / 6) - np.log(1 / 6) / 6))
    assert pooled["log10_condition"] == pytest.approx(np.log10((20 / 6 + 0.1) / 0.1))
    ranks = [2, np.exp(-0.9 * np.log(0.9) - 0.1 * np.log(0.1))]
    assert found["spectra"]["mahalanobis"]["effective_rank"] == pytest.approx(np.mean(ranks))


def test_radius_ratio_goes_by_class_size_and_the_sphere_ignores_it():
    labels = np.repeat(np.arange(4), [3, 40, 20, 10])
    directions = torch.nn.functional.normalize(torch.randn(len(labels), 5, generator=torch.Generator().manual_seed(0)))
    found = geometry(directions * torch.tensor([3.0, 2, 7, 7])[labels, None], labels, 4, None, {})
    assert found["radius"]["classes"] == pytest.approx([3, 2, 7, 7])
    assert found["radius"]["tail_head_ratio"] == pytest.approx(1.5)
    assert found["null_scatter"] is None
    unscaled = geometry(directions, labels, 4, None, {})["spectra"]["rp_md"]
    assert found["spectra"]["hpm"]["effective_rank"] == pytest.approx(unscaled["effective_rank"])


def test_a_head_that_spans_the_features_leaves_no_scatter():
    features = torch.randn(41, 3, generator=torch.Generator().manual_seed(0))
    found = geometry(features, np.arange(41) // 10, 6, features[:6], {})
    assert found["null_scatter"]["classes"] == [0, 0, 0, 0, None, None]


def test_rank_condition_and_ellipses_with_and_without_the_ridge():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(4), [4, 60, 1, 3])
    features = np.float32(rng.normal(size=(68, 6)) * np.arange(1, 7))
    spectra = geometry(features, labels, 4, None, {"rp_md": 2.0, "mahalanobis": 2.0})["spectra"]
    own = {c: np.cov(features[labels == c].T) for c in (1, 0, 3)}
    pooled = (59 * own[1] + 3 * own[0] + 2 * own[3]) / 64
    values = {c: np.linalg.eigvalsh(covariance)[::-1] for c, covariance in (own | {None: pooled}).items()}

    found = spectra["rp_md"]
    assert found["rank"] == 6
    assert found["log10_condition_without_ridge"] == pytest.approx(np.log10(np.linalg.cond(pooled)))
    assert found["log10_condition"] == pytest.approx(np.log10(np.linalg.cond(pooled + 2 * np.eye(6))))
    assert found["effective_rank_with_ridge"] == pytest.approx(np.exp(entropy(values[None] + 2)))
    assert found["ellipses"] == [{"class": None, "images": 68, "variances": pytest.approx(values[None][[0, 3]], 1e-4)}]

    found = spectra["mahalanobis"]
    assert found["rank"] == 3 and found["log10_condition_without_ridge"] is None
    in_span = [np.log10(values[c][0] / values[c][rank - 1]) for c, rank in ((1, 6), (0, 3), (3, 2))]
    assert found["log10_condition_in_span"] == pytest.approx(np.median(in_span))
    assert found["ellipses"] == [
        {"class": c, "images": images, "variances": pytest.approx(values[c][[0, 3]], 1e-4, 1e-9)}
        for c, images in ((1, 60), (0, 4), (3, 3))
    ]
    assert json.loads(json.dumps(spectra, allow_nan=False)) == spectra
