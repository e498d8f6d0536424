import numpy as np
import pytest
import torch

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
