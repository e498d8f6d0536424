import json
import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import ltood
from ltood.run.folder import RunFolder
from tests.reference.checkpoints import fill
from tests.support import REFERENCE, TINY, class_folders, ltood_in_process, numbers, results

pytestmark = pytest.mark.usefixtures("no_report")


def evaluate(folder, *args):
    return ltood_in_process("evaluate", *args, "--wandb.mode", "disabled", "--output", folder)


def test_a_runs_folder_and_its_numbers(run):
    assert {"config.yaml", "model.ckpt", "results.json", "report.html"} <= {path.name for path in run.iterdir()}
    assert not (run / "last.ckpt").exists()
    found = results(run)
    assert {"hpm", "encore", "energy", "msp", "mahalanobis", "rp_md", "hc_md"} <= found["detectors"].keys()
    assert found["format"] == 3 and found["method"] == "pc_erm" and found["accuracy"]["all"] > 85
    assert torch.load(run / "model.ckpt", weights_only=True)["ltood"]["provenance"]["cost"] == found["cost"]
    six = [found["detectors"][n]["mean"]["auroc"] for n in ("energy", "msp", "mahalanobis", "rp_md", "hc_md", "hpm")]
    assert found["les"] == pytest.approx(math.log10(max(six) / (found["cost"]["train_seconds"] / 3600)))
    bank = np.load(run / "bank.npz")
    logits = [bank[f"{name}_features"] @ bank["weight"].T + bank["bias"] for name in ("test", "ood_other_digits")]
    assert found["accuracy"]["all"] == pytest.approx(100 * np.mean(logits[0].argmax(1) == bank["test_labels"]))
    energy = -np.log(np.exp(np.concatenate(logits).astype(float)).sum(1))
    expected = 100 * roc_auc_score(np.arange(len(energy)) >= len(logits[0]), energy)
    assert found["detectors"]["energy"]["sets"]["other_digits"]["auroc"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("config", [[], ["--config", "demo"]])
def test_evaluate_gives_the_training_runs_numbers_again(run, tmp_path, config):
    assert evaluate(tmp_path, "--checkpoint", run / "model.ckpt", *config, "--save_features", "true") == 0
    assert numbers(tmp_path) == numbers(run) and results(tmp_path)["les"] == results(run)["les"]


def test_saved_features_give_them_too_and_more_detectors_do_not_move_les(run, tmp_path):
    assert evaluate(tmp_path, "--features", run / "bank.npz", "--detectors", "all") == 0
    found, first = results(tmp_path), results(run)
    for label, record in first["detectors"].items():
        assert found["detectors"][label]["mean"] == pytest.approx(record["mean"], abs=0.01)
    assert found["les"] == pytest.approx(first["les"], abs=1e-4) and found["data"]["id"] == first["data"]["id"]
    assert {"odin", "gram"} <= found["skipped"].keys() and len(found["detectors"]) >= 27


@pytest.fixture
def plain(run):
    bank = np.load(run / "bank.npz")
    keys = ["train_features", "train_labels", "test_features", "test_labels", "ood_photos_features", "weight", "bias"]
    return {key: bank[key] for key in keys}


def test_a_bank_from_any_framework_with_no_head_val_or_cost(plain, tmp_path, capsys):
    np.savez(tmp_path / "darl.npz", **{k: v for k, v in plain.items() if k not in ("weight", "bias")})
    assert evaluate(tmp_path / "a", "--features", tmp_path / "darl.npz") == 0
    found = results(tmp_path / "a")
    assert found["les"] is None and found["accuracy"]["all"] is None and found["default_detector"] == "hpm"
    assert set(found["skipped"]) == {"fusion", "encore", "encore_centred", "energy", "msp"}
    assert "since there is no held-out val" in capsys.readouterr().out
    scores = RunFolder(tmp_path / "a").scores["hpm"]
    assert found["calibration"]["on"] == "half of test"
    assert np.array_equal(scores.calibration, scores.test[~scores.rated])

    assert (
        evaluate(tmp_path / "b", "--features", tmp_path / "darl.npz", "--train_seconds", 360, "--train_devices", 2) == 0
    )
    assert results(tmp_path / "b")["les"] == pytest.approx(math.log10(found["best"]["auroc"] / 0.2))


def test_training_images_never_set_the_threshold(run, plain, tmp_path):
    own = np.load(run / "bank.npz")
    val = {
        f"val_{part}": np.concatenate([plain[f"train_{part}"][:30], plain[f"test_{part}"][:9], own[f"val_{part}"][:40]])
        for part in ("features", "labels")
    }
    np.savez(tmp_path / "bank.npz", **plain, **val)
    assert evaluate(tmp_path / "a", "--features", tmp_path / "bank.npz") == 0
    assert results(tmp_path / "a")["calibration"] == {"on": "val", "images": 40}
    assert results(tmp_path / "a")["data"]["left_out"] == {"val": {"train": 30, "test": 9}}
    assert evaluate(tmp_path / "b", "--features", tmp_path / "bank.npz", "--tune", "true") == 2


def test_tuning_sees_no_test_data_and_is_on_record(run, tmp_path):
    bank = dict(np.load(run / "bank.npz"))
    bank["test_features"], bank["ood_photos_features"] = (
        bank["test_features"][::-1] * 3,
        bank["ood_photos_features"] + 1,
    )
    np.savez(tmp_path / "other.npz", **bank)
    choice = ["--tune", "true", "--detectors", "[rp_md, knn, {name: hpm, ridge: 1.0e-4}]"]
    assert evaluate(tmp_path / "a", "--features", run / "bank.npz", *choice) == 0
    assert evaluate(tmp_path / "b", "--features", tmp_path / "other.npz", *choice) == 0
    a, b = (results(tmp_path / name)["detectors"] for name in "ab")
    assert a["rp_md"]["tuning"] == b["rp_md"]["tuning"] and a["rp_md"]["mean"] != b["rp_md"]["mean"]
    tuning = a["rp_md"]["tuning"]
    assert tuning["on"] == {"id": "val", "ood": ["ood_val.other_digits", "ood_val.photos"]}
    assert tuning["auroc"] == max(trial["auroc"] for trial in tuning["tried"]) > tuning["tried"][0]["auroc"]
    assert a["rp_md"]["params"]["relative_ridge"] == tuning["chosen"]["relative_ridge"]
    assert a["hpm"]["tuning"] is None and a["hpm"]["params"]["ridge"] == 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b["test_features"].__setitem__((0, 0), np.nan), "test_features contains NaN"),
        (lambda b: b["test_labels"].__setitem__(0, 7), "label 7 is outside the head"),
        (lambda b: b.pop("train_labels"), "no train_labels"),
        (lambda b: b.update(ood_photos_features=b["test_features"]), "are copies of images in data.test"),
        (lambda b: b.update(weights=b.pop("weight")), "Did you mean 'weight'"),
        (lambda b: b.update(weight=b["weight"].T), "weight must be numbers (N, 64)"),
        (lambda b: b.update(bias=np.array([{}])), "allow_pickle"),
    ],
)
def test_bad_banks(plain, tmp_path, capsys, change, message):
    change(plain)
    np.savez(tmp_path / "bank.npz", **plain)
    assert evaluate(tmp_path / "a", "--features", tmp_path / "bank.npz") == 2
    assert "bank.npz: " in (error := capsys.readouterr().err) and message in error


def test_a_downloaded_baseline_gets_its_own_score_and_a_warning_near_chance(tmp_path, capsys):
    fill.save(json.loads((REFERENCE / "checkpoints/layouts/eat_cifar10.json").read_text()), 0, tmp_path / "eat.pth")
    for seed, part in enumerate(("train", "test", "ood")):
        class_folders(tmp_path / part, dict.fromkeys("abcdefghij", 2), 100 * seed)
    data = ["--data.root", tmp_path, "--data.train", "train", "--data.test", "test", "--data.ood", "{x: ood}"]
    assert evaluate(tmp_path / "a", "--checkpoint", tmp_path / "eat.pth", *data) == 0
    out, err = capsys.readouterr()
    assert "Loaded eat: resnet18 with the cifar stem" in err and "near chance" in out and "native (own)" in out
    assert ltood.load_classifier(tmp_path / "a").head.abstain == 3
    assert evaluate(tmp_path / "b", "--checkpoint", tmp_path / "eat.pth", "--config", "demo") == 2
    assert "checkpoint has 10 classes, but data.train (digits:train) has 7" in capsys.readouterr().err


@pytest.mark.slow
def test_a_trained_resnet_gives_its_independently_computed_results(reference_data, tmp_path):
    """`trained/` lies beside the reference data. This takes minutes on a CPU."""
    trained = reference_data.parent / "trained"
    expected = json.loads((trained / "expected.json").read_text())
    detectors = [{"name": name, **record["params"]} for name, record in expected["detectors"].items()]
    model = ["--checkpoint", trained / "cifar100_lt_resnet18.pth", "--format", "openood"]
    data = ["--config", reference_data / "cifar100_lt.yaml", "--data.root", reference_data]
    assert evaluate(tmp_path, *model, *data, "--detectors", json.dumps(detectors)) == 0
    found = results(tmp_path)
    assert found["accuracy"]["all"] == pytest.approx(expected["accuracy"], abs=0.05)
    for name, record in expected["detectors"].items():
        for ood, metrics in record["sets"].items():
            ours = found["detectors"][name]["sets"][ood]
            for key, value in metrics.items():
                # The reference keeps four test images that copy training ones. Without them a threshold shifts.
                assert ours[key] == pytest.approx(value, abs=0.15 if key == "fpr95_id" else 0.05), (name, ood, key)


@pytest.mark.parametrize(
    ("has_bf16", "args", "precision"),
    [(True, [], "bf16-mixed"), (False, [], "32-true"), (True, ["--trainer.precision", "32-true"], "32-true")],
)
def test_a_cpu_trains_in_bf16_only_if_it_has_it_and_the_record_says_so(
    monkeypatch, tmp_path, has_bf16, args, precision
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert ltood_in_process("train", *TINY, *args, "--detectors", "hpm", "--output", tmp_path / "a") == 0
    assert results(tmp_path / "a")["cost"]["precision"] == precision
    assert evaluate(tmp_path / "b", "--checkpoint", tmp_path / "a", "--detectors", "hpm") == 0
    assert numbers(tmp_path / "b") == numbers(tmp_path / "a")  # evaluation is in float32 either way


def test_a_bank_is_not_overwritten_by_its_own_evaluation(plain, tmp_path, capsys):
    np.savez(tmp_path / "bank.npz", **plain)
    assert evaluate(tmp_path, "--features", tmp_path / "bank.npz") == 2
    assert "already holds bank.npz" in capsys.readouterr().err and set(np.load(tmp_path / "bank.npz")) == set(plain)
