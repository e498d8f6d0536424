"""Calibration error, the risk-coverage area and the full spectrum, against what `predict` gives."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import ltood
from tests.pipeline.digits import FROZEN, QUIET, photos, put


def test_the_figures_follow_from_each_images_answer(tmp_path, no_report):
    data = {"train": photos(tmp_path / "train"), "test": photos(tmp_path / "test", (20,) * 4, start=60)}
    data["shifted"] = {"dim": photos(tmp_path / "dim", (9,) * 4, start=100, change=lambda pixels: pixels // 2)}
    put(tmp_path / "ood", 8, slice(30))
    run = ltood.train(*FROZEN, data=data, output=tmp_path / "run")
    ltood.extend(run, data={"ood": {"eights": tmp_path / "ood"}})
    found, predictor = run.results, ltood.Predictor(run, "hpm")
    test, dim, ood = (list(predictor(tmp_path / name)) for name in ("test", "dim", "ood"))
    right, dim_right = (np.array([one.label == Path(one.file).parent.name for one in part]) for part in (test, dim))
    assert found["shifted"] == {"dim": pytest.approx(100 * dim_right.mean())} and 0 < right.mean() < 1

    confidence, score = np.array([[one.confidence, one.score] for one in test]).T
    bins = np.minimum(confidence * 15, 14).astype(int)
    gaps = [abs((right - confidence)[bins == place].sum()) for place in range(15)]
    assert found["calibration_error"] == pytest.approx(100 * sum(gaps) / len(test), abs=0.01)
    risks = [1 - right[score <= limit].mean() for limit in score]
    assert found["detectors"]["hpm"]["aurc"] == pytest.approx(100 * np.mean(risks), abs=0.05)
    is_ood = np.arange(len(test + dim + ood)) >= len(test + dim)
    expected = 100 * roc_auc_score(is_ood, [one.score for one in test + dim + ood])
    assert found["detectors"]["hpm"]["full_spectrum"]["mean"]["auroc"] == pytest.approx(expected, abs=0.05)
    again = ltood.evaluate(features=run.path / "bank.npz", **QUIET, detectors=["hpm"], output=tmp_path / "again")
    assert again.results["detectors"]["hpm"]["full_spectrum"] == found["detectors"]["hpm"]["full_spectrum"]
