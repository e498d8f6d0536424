"""`model.mirror` moves the predicted class, and nothing that a detector or LES sees."""

import numpy as np
import pytest
import torch
from PIL import Image

import ltood
from ltood.data.sources.standard import read_standard
from tests.support import TINY, ltood_in_process, results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirror")
    args = [*TINY, "--model", "RotMix", "--model.augment.flip", "true", "--detectors", "[hpm, energy, gram]"]
    args += ["--trainer.max_epochs", 5, "--model.backbone_args", "{widths: [8, 16]}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ltood.reporting.publish.write_report", lambda *args: None)
        for name in ("true", "false"):
            assert ltood_in_process("train", *args, "--model.mirror", name, "--output", folder / name) == 0
    return folder / "true", folder / "false"


def test_no_detector_sees_the_mirror_and_both_accuracies_are_recorded(runs):
    mirrored, plain = map(results, runs)
    assert mirrored["accuracy_without_mirror"] == plain["accuracy"] != mirrored["accuracy"]
    assert "accuracy_without_mirror" not in plain and mirrored["best"] == plain["best"]
    with np.load(runs[0] / "scores.npz") as found, np.load(runs[1] / "scores.npz") as expected:
        keys = [key for key in expected if key.startswith("scores/")]
        assert keys and all(np.array_equal(found[key], expected[key]) for key in keys)


def test_the_accuracy_and_predict_take_the_mean_of_the_two_views(runs):
    test, model = read_standard("digits", "test", runs[0]), ltood.load_classifier(runs[0])
    images = [test.open(row) for row in range(len(test))]

    def logits(pictures):
        with torch.no_grad():
            return model(torch.tensor(np.stack([*map(model.preprocessing.crop, pictures)])).permute(0, 3, 1, 2)).logits

    mirrors = [Image.fromarray(model.preprocessing.crop(image)[:, ::-1]) for image in images]
    expected = (logits(images) + logits(mirrors)).argmax(1).numpy()
    assert results(runs[0])["accuracy"]["all"] == pytest.approx(100 * np.mean(expected == test.labels))
    predictor = ltood.Predictor(runs[0], "hpm")
    assert [answer.label for answer in predictor(images)] == [predictor.classes[label] for label in expected]


def test_a_bank_and_an_export_keep_it_and_the_report_says_so(runs, tmp_path, capsys, no_report):
    args = ["--features", runs[0] / "bank.npz", "--detectors", "hpm", "--wandb.mode", "disabled"]
    assert ltood_in_process("evaluate", *args, "--output", tmp_path / "again") == 0
    assert results(tmp_path / "again")["accuracy"] == results(runs[0])["accuracy"]
    assert f"the run's accuracy is {results(runs[1])['accuracy']['all']:.2f}" in " ".join(
        capsys.readouterr().out.split()
    )
    assert ltood_in_process("export", runs[0], "--detector", "hpm", "--output", tmp_path / "model.pt2") == 0


def test_evaluate_changes_it_only_with_its_own_option_and_reports_keep_the_two_apart(runs, tmp_path, capsys, no_report):
    args = ["--checkpoint", runs[1], "--detectors", "[hpm]", "--wandb.mode", "disabled", "--output", tmp_path / "two"]
    assert ltood_in_process("evaluate", *args, "--model.mirror", "true") == 2
    assert ltood_in_process("evaluate", *args, "--mirror", "true") == 0
    assert results(tmp_path / "two")["accuracy"] == results(runs[0])["accuracy"]
    assert ltood.load_classifier(tmp_path / "two").mirrors
    assert results(tmp_path / "two")["recipe"] == results(runs[0])["recipe"]
    capsys.readouterr()
    assert ltood_in_process("report", runs[1], tmp_path / "two", "--output", tmp_path / "report.html") == 0
    printed = capsys.readouterr().out
    assert "mirror true" in printed and all(f"{results(run)['accuracy']['all']:.2f}" in printed for run in runs)


def test_a_model_that_saw_no_flips_is_refused_the_mirror(run, tmp_path, capsys):
    assert ltood_in_process("evaluate", "--checkpoint", run, "--mirror", "true", "--output", tmp_path) == 2
    assert "trained without flips" in capsys.readouterr().err


@pytest.mark.parametrize(("change", "cause"), [("no head", "needs the logits"), ("wide", "a column a class")])
def test_a_bank_whose_mirrored_logits_do_not_fit_is_refused(change, cause, runs, tmp_path, capsys):
    arrays = {key: values for key, values in np.load(runs[0] / "bank.npz").items() if key != "ltood"}
    if change == "no head":
        del arrays["weight"], arrays["bias"]
    else:
        arrays["test_mirrored"] = np.tile(arrays["test_mirrored"], 2)
    np.savez(bank := tmp_path / "bank.npz", **arrays)
    assert ltood_in_process("evaluate", "--features", bank, "--wandb.mode", "disabled", "--output", tmp_path / "a") == 2
    assert cause in capsys.readouterr().err
