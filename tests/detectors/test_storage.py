import json

import numpy as np
import pytest
import safetensors.torch
import torch

import ltood
from ltood.detectors import load_detector, save_detector
from tests.support import REFERENCE

RUN = REFERENCE / "format1"


def write(path, about, **tensors):
    safetensors.torch.save_file(tensors, path, {"ltood": json.dumps(about)})
    return path


@pytest.mark.parametrize("name", ["fusion", "hpm"])
def test_format_1_keeps_its_scores_even_when_saved_again(name, tmp_path):
    bank, stored = np.load(RUN / "bank.npz"), np.load(RUN / "scores.npz")
    detector = load_detector(RUN / "detectors" / f"{name}.safetensors")
    assert detector.fitted_to is None
    save_detector(detector, tmp_path / "again")
    for same in (detector, load_detector(tmp_path / "again")):
        found = same.score(bank["test_features"], midlevel=bank["test_midlevel"])
        np.testing.assert_allclose(found, stored[f"scores/{name}/test"], rtol=1e-6, atol=1e-6)


def test_format_1_per_class_covariance(tmp_path):
    """One class at (1, 0), with variance 3 along the first axis, and a ridge of 1."""
    about = {"format": 1, "name": "mahalanobis", "params": {"ridge": 1.0, "relative_ridge": 1.0}, "width": 2}
    means = torch.tensor([[1.0, 0]], dtype=torch.float64)
    basis = 0.75**0.5 * means
    tensors = {"means": means, "basis": basis, "offsets": basis @ means[0], "owner": torch.tensor([0])}
    detector = load_detector(write(tmp_path / "d", about | {"derived": {}}, **tensors))
    assert detector.score([[5.0, 3]]).item() == pytest.approx(16 / 4 + 9)


@pytest.mark.parametrize(
    ("about", "message"),
    [
        ({"format": 3}, "newer ltood"),
        ({"format": 2}, "not a saved detector|no longer makes"),
        ([], "not a saved detector"),
        ({"format": 2, "layer": "functional"}, "no layer"),
        ({"format": 2, "name": "energy", "plugin": None, "params": {"temperature": "abs(1)"}}, "not a saved detector"),
    ],
)
def test_a_bad_file_is_named(about, message, tmp_path):
    with pytest.raises(ltood.InputError, match=rf"bad\.safetensors.*({message})"):
        load_detector(write(tmp_path / "bad.safetensors", about))


def test_an_unfitted_detector_is_not_saved(tmp_path):
    with pytest.raises(ltood.InputError, match="Fit hpm"):
        save_detector(ltood.create_detector("hpm"), tmp_path / "d")
