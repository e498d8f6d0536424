"""The workflows as a notebook calls them."""

import logging
import os
import random
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.metrics import roc_auc_score
from torch import nn

import ltood
from ltood.data.sources.standard import read_standard
from ltood.methods import PCERM, Frozen, RotMix
from tests.pipeline.digits import FROZEN, NETWORK, QUIET, TRAINED, photos, put
from tests.support import ltood_in_process

pytestmark = pytest.mark.usefixtures("no_report")
DIGITS = {"train": {"path": "digits:train", "limit": 200}, "test": "digits:test", "ood": {"other": "digits:ood"}}


def state():
    streams = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    switches = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
    return streams, switches, dict(os.environ), list(warnings.filters), logging.getLogger("lightning.pytorch").level


def test_train_gives_the_commands_run_again_and_again_and_leaves_no_state(tmp_path):
    options = {"trainer": {"max_epochs": 2, "deterministic": True}, "every_n_epochs": 0, "detectors": ["hpm"]}
    before = state()
    runs = [ltood.train("demo", "methods/rotmix", QUIET, **options, output=tmp_path / name) for name in "aab"]
    assert state() == before
    flags = ["--trainer", "{max_epochs: 2, accelerator: cpu, precision: 32-true}", "--every_n_epochs", 0]
    flags += ["--detectors", "[hpm]", "--wandb.mode", "disabled", "--output", tmp_path / "c"]
    assert ltood_in_process("train", "--config", "demo", "--config", "methods/rotmix", *flags) == 0
    runs.append(ltood.Run(tmp_path / "c"))
    assert len({(run.results["model_id"], run.results["recipe"], run.results["method"]) for run in runs}) == 1
    row = next(row for row in runs[0].rows() if row["ood_set"] == "photos")
    assert row["auroc"] == runs[0].results["detectors"]["hpm"]["sets"]["photos"]["auroc"]


def test_an_option_that_is_set_to_its_default_is_the_same_run(tmp_path):
    model = {"backbone": "test_resnet", "mirror": False, "image_size": 32, "stem": "cifar", "tau": 1}
    spelled = {"model": model, "keep": 95, "trainer": {"accumulate_grad_batches": 1}}
    plain = [QUIET, {"model": {"backbone": "test_resnet"}, "trainer": {"max_steps": 2}, "detectors": ["msp"]}]
    data = {"train": DIGITS["train"], "test": {"path": "digits:test", "limit": 60}, "batch_size": 8}
    first = ltood.train(*plain, data=data, output=tmp_path / "a")
    assert ltood.train(*plain, **spelled, data=data, output=tmp_path / "a").results == first.results
    second = ltood.train(*plain, **spelled, data=data, seed_everything=1, output=tmp_path / "b")
    assert second.results["recipe"] == first.results["recipe"]


def test_a_finished_run_is_not_returned_for_other_images(tmp_path):
    options = {"data": {"train": photos(tmp_path / "photos")}, "output": tmp_path / "run"}
    ltood.train(*FROZEN, **options)
    put(tmp_path / "photos", 0, slice(100, 101))
    with pytest.raises(ltood.InputError, match="the images of train have changed since"):
        ltood.train(*FROZEN, **options)


def test_a_module_gets_its_table_and_stays_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 7))
    plain = {"size": 8, "mean": (0, 0, 0), "std": (1, 1, 1)}
    run = ltood.evaluate(module, QUIET, data=DIGITS, preprocessing=plain)
    assert module.training and run.path.parent == tmp_path / "runs" and "energy" in str(run)

    def energy(split):
        images = read_standard("digits", split, tmp_path)
        pixels = np.stack([ltood.Preprocessing(**plain).crop(images.open(row)) for row in range(len(images))])
        return -module.eval()(torch.tensor(pixels).permute(0, 3, 1, 2) / 255).logsumexp(1).detach().numpy()

    known, unknown = energy("test"), energy("ood")
    expected = 100 * roc_auc_score(np.arange(len(known) + len(unknown)) >= len(known), np.concatenate([known, unknown]))
    assert run.results["detectors"]["energy"]["mean"]["auroc"] == pytest.approx(expected, abs=0.01)
    assert next(ltood.Predictor(run, network=module)(np.zeros((8, 8), np.uint8))).error is None
    with pytest.raises(ltood.InputError, match="already holds a finished run"):
        ltood.evaluate(module, QUIET, data=DIGITS, preprocessing=plain, output=run.path)


def test_methods_callbacks_and_data_may_be_objects(tmp_path):
    stop = EarlyStopping("val/accuracy", mode="max", min_delta=200, patience=1)
    data = ltood.LongTailData(train="digits:train", val="digits:val", batch_size=64)
    method = RotMix(**NETWORK, rotated=0.3)
    run = ltood.train(TRAINED, model=method, data=data, trainer={"callbacks": [stop]}, output=tmp_path)
    assert run.results["settings"]["model.rotated"] == 0.3 and run.results["progress"] == {
        "steps": 20,
        "planned_steps": 40,
    }
    assert torch.equal(ltood.load_classifier(run).head.linear.weight, method.classifier.head.linear.weight)


def test_early_stopping_reads_a_fresh_accuracy_when_the_method_does_not_validate(tmp_path):
    trainer = {"limit_val_batches": 0, "max_epochs": 3}
    data = {"train": "digits:train", "val": "digits:val"}
    history = ltood.train(TRAINED, data=data, trainer=trainer, every_n_epochs=1, output=tmp_path).results["history"]
    assert len({point["val/accuracy"] for point in history}) == 3


def test_methods_share_no_defaults():
    PCERM().augment.flip = False
    assert PCERM().augment.flip


def test_frozen_takes_no_step_in_a_trainer_of_ones_own(tmp_path):
    from lightning.pytorch import Trainer

    callbacks = [ltood.TrainingCost(), evaluation := ltood.OODEvaluation(tmp_path, detectors=["msp"])]
    trainer = Trainer(accelerator="cpu", callbacks=callbacks, logger=False, enable_checkpointing=False, max_epochs=1)
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(Frozen(**NETWORK, pretrained=False), datamodule=ltood.LongTailData(**DIGITS))
    assert trainer.global_step == 0 and evaluation.results["accuracy"]["all"] > 50
    assert evaluation.results["cost"]["train_seconds"] > 0


def test_doctor_and_compare_take_the_commands_options(tmp_path, capsys):
    found = ltood.doctor("demo", QUIET, model={"cuda_graph": True}, data={"test": "nowhere/"})
    assert [problem.partition(":")[0] for problem in found.problems] == ["Devices", "Data"]
    assert not ltood.doctor(config="demo", **QUIET).problems
    options = {"methods": ["erm"], "seeds": [0, 1], "vary": {"model.tau": [0, 0.5]}, "trainer": {"max_epochs": 2}}
    assert ltood.compare("demo", **options, output=tmp_path, dry_run=True) == []
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 4
    assert {"--trainer.max_epochs=2", "--model.tau=0.5", "--seed_everything=1"} <= set(lines[3].split())


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
def test_several_devices_work_from_a_program_that_must_not_start_again(tmp_path):
    run = ltood.train(TRAINED, data=DIGITS, trainer={"devices": 2, "max_epochs": 1}, output=tmp_path)
    assert run.results["cost"]["devices"] == 2 and not torch.distributed.is_initialized()
