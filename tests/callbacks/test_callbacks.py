import json
import re
import time
import types

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.utils.data import DataLoader

import ltood
from ltood.features.extractor import Extractor
from tests.support import ROOT, TINY, assert_same_weights, ltood_in_process, results


class Ticking(LightningModule):
    """On a clock of its own: loading a batch takes 1, a step 2, a validation step 1000."""

    def __init__(self, clock):
        super().__init__()
        self.clock, self.layer = clock, torch.nn.Linear(1, 1)

    def load(self, rows):
        self.clock.now += 1
        return torch.ones(1)

    def train_dataloader(self):
        return DataLoader(range(3), collate_fn=self.load)

    def val_dataloader(self):
        return DataLoader(range(2), collate_fn=self.load)

    def training_step(self, batch):
        self.clock.now += 2
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.clock.now += 1000

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore")
def test_the_cost_leaves_out_slow_validation_and_checkpoints_and_sums_over_resumes(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr("ltood.callbacks.cost.time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    class SlowDisk(TorchCheckpointIO):
        def save_checkpoint(self, *args, **options):
            clock.now += 50_000
            super().save_checkpoint(*args, **options)

    def fit(epochs, light=False, **options):
        callbacks = [cost := ltood.TrainingCost(), ModelCheckpoint(tmp_path, "{epoch}", save_weights_only=light)]
        trainer = Trainer(max_epochs=epochs, callbacks=callbacks, plugins=SlowDisk(), logger=False, accelerator="cpu")
        trainer.fit(Ticking(clock), **options)
        return cost.record()["train_seconds"]

    assert fit(2) == 18 and clock.now > 100_000
    assert torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)["callbacks"]["TrainingCost"]["seconds"] == 18
    assert fit(5, ckpt_path=tmp_path / "epoch=1.ckpt") == 45
    assert fit(2, light=True) == 18


def test_the_clock_replaces_nothing_in_a_trainer(tmp_path):
    class Looking(Callback):
        def on_train_batch_start(self, trainer, *_):
            self.patched = [name for name, value in vars(trainer).items() if callable(value) and hasattr(Trainer, name)]

    callbacks = [ltood.TrainingCost(), looking := Looking()]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=1, callbacks=callbacks, accelerator="cpu", **quiet).fit(Ticking(types.SimpleNamespace(now=0)))
    assert looking.patched == []


def test_evaluating_along_the_way_changes_neither_the_training_nor_its_cost(tmp_path, monkeypatch, no_report):
    skipped, embed = types.SimpleNamespace(seconds=0), Extractor.embed

    def slow_embed(*args, **options):
        skipped.seconds += 1e6
        return embed(*args, **options)

    clock = types.SimpleNamespace(perf_counter=lambda: time.perf_counter() + skipped.seconds)
    monkeypatch.setattr("ltood.callbacks.cost.time", clock)
    monkeypatch.setattr(Extractor, "embed", slow_embed)
    for every in (0, 1):
        options = ["--every_n_epochs", every, "--detectors", "[hpm, odin]", "--output", tmp_path / str(every)]
        assert ltood_in_process("train", *TINY, *options) == 0
    assert_same_weights(tmp_path / "0", tmp_path / "1")
    found = results(tmp_path / "1")
    assert [point["epoch"] for point in found["history"] if "val/odin/auroc" in point] == [1, 2]
    assert found["cost"]["train_seconds"] < 1e6


def test_the_network_runs_once_an_image(run, tmp_path, monkeypatch, no_report, embedded):
    assert ltood_in_process("evaluate", "--checkpoint", run, "--wandb.mode", "disabled", "--output", tmp_path) == 0
    assert sum(embedded) == sum(results(tmp_path)["data"]["sizes"].values())


@pytest.mark.filterwarnings("ignore")
def test_the_docs_example_of_ones_own_lightning_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    exec(next(block for block in blocks if "OODEvaluation" in block), {"__name__": "example"})
    found = json.loads((tmp_path / "runs/mine/results.json").read_text())
    assert found["accuracy"]["all"] > 70 and found["detectors"]["fusion"]["mean"]["auroc"] > 70 and found["les"]


@pytest.mark.filterwarnings("ignore")
def test_the_docs_example_of_a_method_in_ones_own_trainer(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    exec(next(block for block in blocks if "load_from_checkpoint" in block), names := {"__name__": "example"})
    accuracy = results(tmp_path / "runs/best")["accuracy"]["all"]
    assert accuracy > 70 and names["tested"][0]["test/accuracy"] == pytest.approx(accuracy)
