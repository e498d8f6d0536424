"""What a released version stored must open in every later one. Never write these files again: add a folder."""

import shutil

import numpy as np
import pytest
import torch
import yaml

import ltood
from ltood.api.config.parser import RunConfig
from ltood.data.sources.standard import read_standard
from tests.support import REFERENCE, ROOT, ltood_in_process, results

RUN = REFERENCE / "format1"
UNFINISHED = REFERENCE / "format1_unfinished"
ITS_DATA = ["--config", "demo", "--data.ood", "{digits: {path: 'digits:ood', limit: 60}}", "--wandb.mode", "disabled"]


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


def test_a_format_1_model_is_evaluated_again_with_no_false_alarm_and_joins_its_run(tmp_path):
    args = ["--checkpoint", RUN / "model.ckpt", *ITS_DATA, "--detectors", "[hpm, knn]", "--output", tmp_path / "again"]
    assert ltood_in_process("evaluate", *args) == 0
    old, new = results(RUN), results(tmp_path / "again")
    assert (
        new["warnings"] == [] and new["model_id"] == old["model_id"] and new["data"]["format1_id"] == old["data"]["id"]
    )
    assert new["detectors"]["hpm"]["mean"]["auroc"] == pytest.approx(old["detectors"]["hpm"]["mean"]["auroc"], abs=0.05)


def test_a_format_1_run_is_extended_and_keeps_its_figures(tmp_path, no_report):
    shutil.copytree(RUN, run := tmp_path / "run")
    assert ltood_in_process("extend", run, "--detectors", "knn") == 0
    assert ltood_in_process("extend", run, "--detectors", "energy") == 0
    old, new = results(RUN), results(run)
    assert list(new["detectors"]) == ["fusion", "hpm", "knn", "energy"]
    assert all(new["detectors"][name]["mean"] == record["mean"] for name, record in old["detectors"].items())
    assert next(ltood.Predictor(run, "knn")(np.zeros((8, 8), np.uint8))).error is None


def test_an_unfinished_format_1_run_resumes_to_the_weights_that_its_version_reached(tmp_path, capsys, no_report):
    """It is PASCL, stopped in the second epoch and before the second stage. Other CPUs round in other ways."""
    shutil.copytree(UNFINISHED, run := tmp_path / "run", ignore=shutil.ignore_patterns("unbroken.ckpt"))
    command = ["--config", "demo", "--config", "methods/pascl", "--model.stage2_share", 0.3, "--data.batch_size", 48]
    command += ["--model.backbone_args", "{widths: [4, 8]}", "--trainer.max_epochs", 3, "--every_n_epochs", 0]
    command += ["--trainer.accelerator", "cpu", "--trainer.precision", "32-true", "--wandb.mode", "disabled"]
    assert ltood_in_process("train", *command, "--output", run) == 0
    assert "Resuming" in capsys.readouterr().err
    assert ltood_in_process("train", *command, "--output", run) == 3
    expected = torch.load(UNFINISHED / "unbroken.ckpt", weights_only=True)["state_dict"]
    found = torch.load(run / "model.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=2e-4)
    stopped = torch.load(UNFINISHED / "last.ckpt", weights_only=True)
    head = "classifier.head.linear.weight"
    assert (stopped["state_dict"][head] - expected[head]).abs().max() > 1e-3
    assert results(run)["cost"]["train_seconds"] > stopped["callbacks"]["TrainingCost"]["seconds"]
    assert list(results(run)["detectors"]) == yaml.safe_load((UNFINISHED / "config.yaml").read_text())["detectors"]


@pytest.mark.parametrize("recipe", ["cifar100_lt_cpu", ROOT / "configs/cifar100_lt_fast.yaml"])
def test_a_format_1_run_keeps_the_recipe_that_its_name_then_stood_for(recipe, tmp_path):
    def trains(folder):
        cli = RunConfig(["--config", str(recipe), "--output", str(folder)])
        return cli.model.title, cli.model.optimizer_config.lr, cli.trainer_options["max_epochs"]

    stored = (UNFINISHED / "config.yaml").read_text().replace("train: digits:train", "train: cifar100:train")
    (tmp_path / "config.yaml").write_text(stored)
    assert trains(tmp_path) == ("pascl", 0.001, 3)
    assert trains(tmp_path / "new")[0] == "rotmix"


@pytest.mark.parametrize("name", ["format2_held_out", "format2_frozen"])
@pytest.mark.parametrize("keeps_features", [True, False])
def test_a_format_2_run_is_extended_on_the_split_that_it_was_made_with(name, keeps_features, tmp_path, no_report):
    shutil.copytree(old := REFERENCE / name, run := tmp_path / "run")
    if not keeps_features:
        (run / "bank.npz").unlink()
    more = {"ood": {"photos": "photos:test"}}
    [extended] = ltood.extend(run, detectors=[{"name": "hpm", "label": "again"}], data=more)
    before, after = results(old)["detectors"]["hpm"], extended.results["detectors"]
    assert after["hpm"]["sets"]["digits"] == before["sets"]["digits"]
    assert after["again"]["sets"]["digits"]["auroc"] == pytest.approx(before["sets"]["digits"]["auroc"], abs=0.05)
    assert after["again"]["threshold"]["value"] == pytest.approx(before["threshold"]["value"], rel=1e-2)
    assert next(ltood.Predictor(run)(np.zeros((8, 8), np.uint8))).error is None


def test_a_format_2_model_is_measured_on_the_images_that_it_held_out(tmp_path, no_report):
    old = results(REFERENCE / "format2_held_out")
    new = ltood.evaluate(REFERENCE / "format2_held_out", output=tmp_path, wandb={"mode": "disabled"}).results
    assert (new["data"]["id"], new["model_id"]) == (old["data"]["id"], old["model_id"])
    assert new["accuracy"]["all"] == old["accuracy"]["all"]
    assert new["recipe"] == ltood.Run(REFERENCE / "format2_held_out").results["recipe"]


def test_an_unfinished_format_2_run_resumes_on_its_own_split(tmp_path, capsys, no_report):
    stored = REFERENCE / "format2_unfinished"
    shutil.copytree(stored, run := tmp_path / "run", ignore=shutil.ignore_patterns("unbroken.ckpt"))
    assert ltood_in_process("train", "--config", stored / "config.yaml", "--model.mirror", "null", "--output", run) == 0
    assert "Resuming" in capsys.readouterr().err
    expected, found = (torch.load(file, weights_only=True) for file in (stored / "unbroken.ckpt", run / "model.ckpt"))
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], rtol=0, atol=2e-3)
    assert found["ltood"]["provenance"]["train_fingerprint"] == expected["ltood"]["provenance"]["train_fingerprint"]
