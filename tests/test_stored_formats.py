"""What a released version stored must open in every later one. Never write these files again: add a folder."""

import numpy as np
import pytest

import ltood
from ltood.data.standard import read_standard
from tests.support import REFERENCE, ltood_in_process, results

RUN = REFERENCE / "format1"


def test_a_format_1_run_predicts_its_own_scores():
    test, stored = read_standard("digits", "test", RUN), np.load(RUN / "scores.npz")
    for name in ("fusion", "hpm"):
        found = [answer.score for answer in ltood.Predictor(RUN, name, device="cpu")(map(test.open, range(50)))]
        np.testing.assert_allclose(found, stored[f"scores/{name}/test"][:50], rtol=1e-3, atol=1e-3)


def test_a_format_1_run_is_reported(tmp_path):
    assert ltood_in_process("report", RUN, "--output", tmp_path / "report.html") == 0
    assert f"{results(RUN)['detectors']['hpm']['mean']['auroc']:.2f}" in (tmp_path / "report.html").read_text()


def test_a_format_1_bank_gives_its_runs_numbers(tmp_path, no_report):
    args = ["--features", RUN / "bank.npz", "--detectors", "hpm", "--wandb.mode", "disabled", "--output", tmp_path]
    assert ltood_in_process("evaluate", *args) == 0
    assert results(tmp_path)["les"] == pytest.approx(results(RUN)["les"], abs=1e-3)
