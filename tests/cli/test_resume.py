import errno
import os
import signal
import time

import pytest
import torch
from lightning.pytorch import Callback

from ltood import files
from ltood.api.job.trainer import make_trainer
from tests.support import TINY, assert_same_weights, class_folders, ltood_in_process, results, started

pytestmark = pytest.mark.usefixtures("no_report")
SHORT = ["--data.batch_size", 48, "--trainer.max_epochs", 3, "--checkpoint_seconds", 0, "--detectors", "[hpm]"]


class Stop(BaseException):
    pass


def train(folder, *args, stop_at=None):
    """Stopping raises just before that step, with no chance to save anything."""

    class Stopper(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == stop_at:
                raise Stop

    def make(options, output, callbacks, *args, **more):
        return make_trainer(options, output, [Stopper(), *callbacks], *args, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ltood.api.job.training.make_trainer", make)
        try:
            return ltood_in_process("train", *TINY, *args, "--output", folder)
        except Stop:
            return "stopped"


@pytest.mark.parametrize(
    "args",
    [
        ["--model.early_size", 8, "--every_n_epochs", 1],
        ["--trainer.accumulate_grad_batches", 2, "--trainer.max_epochs", 6],
        *(["--config", f"methods/{name}", "--model.stage2_share", 0.3] for name in ("pascl", "eat", "adaptod")),
        *(["--config", f"methods/{name}"] for name in ("cocl", "patt", "godin")),
    ],
    ids=lambda args: args[1] if args[0] == "--config" else args[0],
)
def test_a_run_stopped_again_and_again_ends_bit_for_bit_the_same(tmp_path, args):
    args = [*args, *SHORT] if args[0] == "--config" else [*SHORT, *args]
    assert train(tmp_path / "whole", *args) == 0
    costs = []
    for step in (2, 6, 13, 16):  # of 18: in mid-epoch, between epochs, between stages, in the second stage
        assert train(tmp_path / "broken", *args, stop_at=step) == "stopped"
        saved = torch.load(tmp_path / "broken/last.ckpt", weights_only=True)
        assert saved["global_step"] == step
        costs.append(saved["callbacks"]["TrainingCost"]["seconds"])
    assert train(tmp_path / "broken", *args) == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    whole, broken = results(tmp_path / "whole"), results(tmp_path / "broken")
    assert broken["history"] == [pytest.approx(point) for point in whole["history"]]
    assert costs == sorted(costs) and costs[-1] < broken["cost"]["train_seconds"]


def test_a_changed_config_or_training_set_and_a_finished_run_are_refused(tmp_path, capsys):
    for seed, part in enumerate(("train", "test")):
        class_folders(tmp_path / part, {"a": 20, "b": 20}, 100 * seed)
    run = tmp_path / "run"
    args = [*SHORT, "--data.batch_size", 8, "--data.root", tmp_path, "--data.train", "train", "--data.test", "test"]
    args += ["--data.val", "null"]
    assert train(run, *args, stop_at=1) == "stopped"
    assert train(run, *args, "--model.tau", 0.5) == 2
    assert "model.tau was 1.0 and is now 0.5" in capsys.readouterr().err
    (tmp_path / "train/a/0.png").rename(tmp_path / "train/b/z.png")
    assert train(run, *args) == 2
    assert "1 of them have another label, such as" in capsys.readouterr().err
    (tmp_path / "train/b/z.png").rename(tmp_path / "train/a/z.png")
    assert (
        train(run, *args, "--checkpoint_seconds", 9, "--trainer.log_every_n_steps", 2, "--trainer.profiler", "simple")
        == 0
    )
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert train(run, *args) == 3
    assert ltood_in_process("evaluate", "--checkpoint", run, "--output", run) == 2
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_failed_evaluation_costs_no_training(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ltood.pipeline.finish.evaluate_bank", lambda *args: 1 / 0)
        train(tmp_path)
    cost = torch.load(tmp_path / "model.ckpt", weights_only=True)["ltood"]["provenance"]["cost"]
    assert train(tmp_path, stop_at=0) == 0
    assert results(tmp_path)["cost"] == cost


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch, capsys):
    assert train(tmp_path, *SHORT, stop_at=2) == "stopped"
    before, sync = (tmp_path / "last.ckpt").read_bytes(), os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 50_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(files.os, "fsync", full)
    assert train(tmp_path, *SHORT) == 2
    assert "last.ckpt: No space left" in capsys.readouterr().err
    assert (tmp_path / "last.ckpt").read_bytes() == before and not list(tmp_path.glob(".*.partial"))


def test_sigterm_ends_a_job_with_an_error_and_its_folder_is_its_own_till_then(tmp_path, capsys):
    args = [*SHORT, "--trainer.max_epochs", 20]
    with started("train.py", *TINY, *args, "--output", tmp_path / "broken") as job:
        while not (tmp_path / "broken/last.ckpt").exists():
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.02)
        job.send_signal(signal.SIGSTOP)
        assert train(tmp_path / "broken", *args) == 2
        assert "in use by another job" in capsys.readouterr().err
        job.send_signal(signal.SIGTERM)
        job.send_signal(signal.SIGCONT)
        assert job.wait(60) != 0
    for name in ("broken", "whole"):
        assert train(tmp_path / name, *args, "--checkpoint_seconds", 99) == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
