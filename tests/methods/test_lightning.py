"""A method is a LightningModule as Lightning's docs describe one."""

import csv

import pytest
import timm
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import TorchSyncBatchNorm

import ltood
from ltood import methods
from ltood.runtime import devices
from tests.support import TINY, ltood_in_process, python, results

pytestmark = pytest.mark.usefixtures("no_report")
NETWORK = {"backbone": "narrow", "backbone_args": {"widths": [8, 16]}, "image_size": 16}
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def digits():
    sets = {role: f"digits:{role}" for role in ("train", "val", "test")}
    return ltood.LongTailData(**sets, aux="photos:aux", ood={"x": "digits:ood"}, imbalance=10, batch_size=32)


@pytest.mark.parametrize("kind", [methods.PCERM, methods.PASCL, methods.PATT])
def test_monitors_loggers_and_load_from_checkpoint(kind, tmp_path):
    method = kind(**NETWORK, optimizer={"name": "adam", "lr": 0.01, "warmup": 0, "schedule": "linear"})
    best = ModelCheckpoint(tmp_path, monitor="val/accuracy", mode="max")
    logger = CSVLogger(tmp_path)
    trainer = Trainer(
        max_epochs=3, callbacks=[best, LearningRateMonitor()], logger=logger, log_every_n_steps=1, **QUIET
    )
    trainer.fit(method, datamodule=digits())
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    rates = [float(row["lr-Adam"]) for row in rows if row["lr-Adam"]]
    steps = 26 if kind is methods.PASCL else 27  # of its first stage
    assert rates[:steps] == pytest.approx([0.01 * (1 - step / steps) for step in range(steps)])
    accuracies = [float(row["val/accuracy"]) for row in rows if row["val/accuracy"]]
    assert len(accuracies) == 3 and float(best.best_model_score) == pytest.approx(max(accuracies))

    loaded = kind.load_from_checkpoint(best.best_model_path, weights_only=True)
    assert loaded.optimizer_config == method.optimizer_config
    [validated] = Trainer(logger=False, **QUIET).validate(loaded, datamodule=digits(), verbose=False)
    assert validated["val/accuracy"] == pytest.approx(max(accuracies))


def test_a_runs_model_loads_as_its_method_and_tests_to_the_runs_accuracy(run, tmp_path):
    method = methods.PCERM.load_from_checkpoint(run / "model.ckpt", weights_only=True)
    evaluation = ltood.OODEvaluation(tmp_path, detectors=["hpm"])
    [tested] = Trainer(logger=False, callbacks=[evaluation], **QUIET).test(method, datamodule=digits(), verbose=False)
    assert tested["test/accuracy"] == pytest.approx(results(run)["accuracy"]["all"])
    assert (
        evaluation.results["accuracy"] == results(run)["accuracy"]
        and evaluation.results["cost"] == results(run)["cost"]
    )


def test_early_stopping_is_on_record_and_a_stage_that_never_ran_renames_the_method(tmp_path):
    stop = EarlyStopping("val/accuracy", mode="max", min_delta=200, patience=1)
    evaluation = ltood.OODEvaluation(tmp_path, detectors=["hpm"])
    trainer = Trainer(max_epochs=9, callbacks=[stop, evaluation], logger=False, enable_checkpointing=False, **QUIET)
    trainer.fit(methods.PASCL(**NETWORK), datamodule=digits())
    assert evaluation.results["progress"] == {"steps": 18, "planned_steps": 81}
    assert evaluation.results["method"] == "pascl_stage1"


@pytest.mark.parametrize(
    "args",
    [
        ["--trainer.max_time", "00:00:00:01", "--trainer.max_epochs", 5000],
        [
            *("--every_n_epochs", 1, "--trainer.max_epochs", 5000, "--trainer.callbacks+=EarlyStopping"),
            "--trainer.callbacks.monitor",
            "val/auroc",
            "--trainer.callbacks.min_delta",
            200,
        ],
    ],
)
def test_a_run_that_stops_early_says_so(args, tmp_path, capsys):
    assert ltood_in_process("train", *TINY, "--detectors", "[hpm]", *args, "--output", tmp_path) == 0
    progress = results(tmp_path)["progress"]
    assert 0 < progress["steps"] < progress["planned_steps"] == 45_000 and "stopped" in capsys.readouterr().out.lower()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--trainer.val_check_interval", 999], "val_check_interval"),
        (["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor", "val_loss"], "val/loss"),
    ],
)
def test_what_lightning_refuses_on_the_way_is_no_traceback(args, message, tmp_path, capsys):
    assert ltood_in_process("train", *TINY, *args, "--output", tmp_path) == 2
    assert message in capsys.readouterr().err.partition("error: trainer: ")[2]


def test_options_that_change_no_weight_make_no_other_recipe(tmp_path):
    watching = [
        "--trainer.log_every_n_steps",
        3,
        *("--trainer.max_steps", 1000, "--trainer.min_epochs", 1),
        "--trainer.callbacks+=LearningRateMonitor",
        "--trainer.devices",
        "auto",
    ]
    for name, args in {"a": [], "b": [*watching, "--seed_everything", 1], "c": ["--model.tau", 0.5]}.items():
        assert ltood_in_process("train", *TINY, "--detectors", "[msp]", *args, "--output", tmp_path / name) == 0
    a, b, c = (results(tmp_path / name) for name in "abc")
    assert a["recipe"] == b["recipe"] != c["recipe"] and c["settings"]["model.tau"] == 0.5
    assert "lr-Muon" in next((tmp_path / "b").rglob("metrics.csv")).read_text()


def test_sync_batchnorm_keeps_timms_activations_and_torchs_is_refused():
    model, x = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    expected = model(x)
    plugin = ltood.SyncBatchNorm()
    converted = plugin.revert(plugin.apply(model)).eval()
    assert any(isinstance(module, torch.nn.SyncBatchNorm) for module in converted.modules())
    torch.testing.assert_close(converted(x), expected)

    method = methods.PCERM(backbone="test_efficientnet")
    method.prepare(digits())
    with pytest.raises(ltood.InputError, match="deleted this backbone's activations"):
        TorchSyncBatchNorm().apply(method).on_fit_start()


@pytest.mark.parametrize(
    "setting", ["torch.backends.fp32_precision = 'tf32'", "torch.set_float32_matmul_precision('high')"]
)
def test_evaluation_is_in_true_float32_under_either_way_of_setting_tf32(setting):
    """In a process of its own, as torch remembers which way was used."""
    code = f"""
import torch
from ltood.runtime.inference import evaluating
{setting}
with evaluating(torch.nn.Identity(), torch.device("cpu")):
    print(torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)
print(torch.backends.cuda.matmul.fp32_precision)
"""
    assert python("-c", code) == (0, "ieee ieee\ntf32\n")


def test_the_default_optimiser_learns_on_a_small_set():
    data = ltood.LongTailData(train={"path": "digits:train", "limit": 400}, val="digits:val", batch_size=32)
    seed_everything(0)
    trainer = Trainer(max_epochs=5, logger=False, enable_checkpointing=False, check_val_every_n_epoch=5, **QUIET)
    trainer.fit(methods.PCERM(backbone="narrow", image_size=8), datamodule=data)
    assert trainer.callback_metrics["val/accuracy"] > 75


@pytest.mark.skipif(torch.cuda.is_available(), reason="it plays a machine whose GPU does not work")
def test_no_run_falls_back_to_the_cpu_unasked(tmp_path, monkeypatch, capsys):
    args = [*TINY, "--trainer.accelerator", "auto", "--detectors", "[msp]", "--output", tmp_path]
    assert ltood_in_process("train", *args, "--trainer.devices", 2) == 2
    assert "no GPU is visible" in capsys.readouterr().err
    monkeypatch.setattr(devices, "nvidia_driver", lambda: "550.54")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert ltood_in_process("train", *args) == 2
    assert "built for CUDA 13.0, and cannot start on driver 550.54" in capsys.readouterr().err
    assert ltood_in_process("train", *args, "--trainer.accelerator", "cpu") == 0
    assert "on 1 × CPU (" in capsys.readouterr().err


def test_seeds_that_are_trained_from_python_share_a_recipe_and_predict_gives_logits():
    def trained(seed, **options):
        seed_everything(seed)
        trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **QUIET)
        trainer.fit(method := methods.PCERM(**NETWORK, **options), datamodule=digits())
        return method

    first, second, other = trained(0), trained(1), trained(0, tau=0.5)
    assert (
        first.classifier.provenance.recipe == second.classifier.provenance.recipe != other.classifier.provenance.recipe
    )
    assert torch.cat(Trainer(logger=False, **QUIET).predict(first, datamodule=digits())).shape == (354, 7)


@pytest.mark.parametrize(
    "args",
    [
        ["--trainer.barebones", "true"],
        ["--trainer.callbacks+=StochasticWeightAveraging", "--trainer.callbacks.swa_lrs", 0.01],
    ],
)
def test_unusual_options_finish_the_run(args, tmp_path, capsys):
    assert ltood_in_process("train", *TINY, "--detectors", "[msp]", *args, "--output", tmp_path) == 0
    assert "stopped early" not in capsys.readouterr().out
