"""Every path that a GPU takes: on the real one if there is one, and otherwise on a stand-in that has CUDA's rules."""

import csv
import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch._dynamo  # its import inspects torch.cuda, so it must come before the stand-in
from lightning.pytorch import Callback, Trainer

import ltood
from ltood import methods
from ltood.api.config.files import shipped
from ltood.data.loading.streaming import in_workers
from ltood.methods.engine.optimizers import OptimizerConfig
from ltood.runtime.devices import default_precision
from tests.stand_in_gpu import stand_in_gpu
from tests.support import ROOT, assert_same_weights, class_folders, ltood_in_process, python, results

OVERLAYS = [name for name in shipped() if name.startswith("methods/") and name.count("/") == 1]
SMALL = ["--config", "demo", "--wandb.mode", "disabled", "--model.backbone_args", "{widths: [8, 16, 24]}"]
SMALL += ["--data.ood", "{photos: {path: 'photos:test', limit: 40}}"]
SMALL += ["--data.ood_val", "{photos: {path: 'photos:val', limit: 40}}"]
BRIEF = ["--trainer.max_epochs", 2, "--trainer.limit_train_batches", 2, "--every_n_epochs", 0]
HAS_GPU = torch.cuda.is_available()


@contextmanager
def on_gpu():
    if HAS_GPU:
        yield
        return
    with stand_in_gpu() as device:
        try:
            yield
        finally:
            assert not device.refusals, "\n\n".join(device.refusals)
    assert device.calls, "nothing ran on the device"


def finished(folder):
    found = results(folder)
    assert not [reason for reason in found["skipped"].values() if "it failed" in reason]
    assert found["geometry"] is not None
    return found


def train(folder, *args):
    with on_gpu():
        assert ltood_in_process("train", *args, "--output", folder) == 0
        assert finished(folder)["cost"]["device_name"] == torch.cuda.get_device_name()
    return results(folder)


@pytest.fixture(scope="module")
def gpu_run(tmp_path_factory):
    """With validation, curves, checkpoints and the default detectors."""
    folder = tmp_path_factory.mktemp("gpu") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ltood.reporting.publish.write_report", lambda *args: None)
        options = ["--trainer.max_epochs", 3, "--every_n_epochs", 3, "--checkpoint_seconds", 0.5]
        train(folder, *SMALL, *options, "--model.augment", "{jitter: 0.5, greyscale: 0.1, cutout: 0.2}")
    return folder


REFUSED = {
    "arithmetic": lambda gpu, cpu: gpu + cpu,
    "a layer": lambda gpu, cpu: torch.nn.Linear(3, 2)(gpu),
    "joining": lambda gpu, cpu: torch.cat([gpu * 2, cpu]),
    "a view as an array": lambda gpu, cpu: gpu[1:].numpy(),
    "numpy's own conversion": lambda gpu, cpu: np.asarray(gpu),
    "the device's indices": lambda gpu, cpu: cpu[gpu.long()],
    "a sum on the host": lambda gpu, cpu: torch.zeros(()).add_(gpu.sum()),
    "the host's generator": lambda gpu, cpu: torch.rand(3, device=gpu.device, generator=torch.Generator()),
    "a forked worker": lambda gpu, cpu: list(in_workers(lambda job: torch.ones(3).cuda(), [0, 1], 1, pin=False)),
}


@contextmanager
def either_device():
    """The next two tests hold the stand-in to the rules, and on a real GPU they hold the rules to CUDA."""
    if HAS_GPU:
        yield
    else:
        with stand_in_gpu():
            yield


@pytest.mark.parametrize("mistake", REFUSED)
def test_the_device_refuses(mistake):
    with either_device(), pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|device"):
        REFUSED[mistake](torch.ones(3, device="cuda"), torch.ones(3))


def test_the_device_allows_scalars_indices_and_copies_from_the_host():
    with either_device():
        cpu = torch.arange(3.0)
        gpu = cpu.to("cuda").requires_grad_()
        (gpu * torch.tensor(2.0))[torch.tensor([0, 2])].sum().backward()
        assert gpu.grad.is_cuda and not cpu.is_cuda
        cpu[:] = gpu.grad
        assert cpu.numpy().tolist() == gpu.grad.cpu().numpy().tolist() == [2, 0, 2]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_method_trains_and_is_evaluated(overlay, tmp_path, no_report):
    found = train(tmp_path, *SMALL, "--config", overlay, *BRIEF, "--detectors", "[hpm]")
    assert found["method"] == overlay.removeprefix("methods/") and "val/accuracy" in found["history"][-1]


def fitted(kind, steps, callbacks=(), **options):
    """The weights after a short training, and how many graphs were replayed in it."""
    torch.manual_seed(0)
    method = kind(backbone="narrow", backbone_args={"widths": [8, 16]}, image_size=16, **options)
    data = ltood.LongTailData(train="digits:train", test="digits:test", aux="photos:val", batch_size=16)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    replays = []
    with on_gpu(), pytest.MonkeyPatch.context() as patch:
        replay = torch.cuda.CUDAGraph.replay
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
        exact = {"precision": default_precision("cuda"), "deterministic": True}
        trainer = Trainer(max_steps=steps, limit_val_batches=0, callbacks=[*callbacks], **exact, **quiet)
        try:
            trainer.fit(method, datamodule=data)
        finally:
            torch.use_deterministic_algorithms(False)
        return {key: value.cpu() for key, value in method.state_dict().items()}, len(replays)


TWO_STAGES = {"stage2_share": 0.3}
REPLAYED = {
    "pc_erm": (methods.PCERM, {"early_size": 12, "early_share": 0.5}),
    "rotmix": (methods.RotMix, {"mixed": 0.8, "mix_until": 0.5}),
    "sgd": (methods.PCERM, {"optimizer": OptimizerConfig("sgd")}),
    "pascl": (methods.PASCL, TWO_STAGES),
    "eat": (methods.EAT, TWO_STAGES),
    "adaptod": (methods.AdaptOD, TWO_STAGES),
    "cocl": (methods.COCL, {}),
    "patt": (methods.PATT, {}),
    "godin": (methods.GODIN, {}),
    "ldam_drw": (methods.LDAMDRW, {"reweight_from": 0.5}),
    "mislas": (methods.MiSLAS, TWO_STAGES),
    "glmc": (methods.GLMC, {}),
    "bcl": (methods.BCL, {}),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_replayed_steps_give_the_weights_of_ordinary_ones(name, monkeypatch):
    monkeypatch.setattr("ltood.methods.baselines.patt.CALIBRATION_SHARE", 0.3)
    kind, options = REPLAYED[name]
    expected, none = fitted(kind, 10, cuda_graph=False, **options)
    found, replays = fitted(kind, 10, **options)
    assert none == 0 and replays >= 8
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_two_processes_that_replay_their_steps_get_the_weights_of_ddp():
    status, output = python(ROOT / "tests/cli/replayed_ranks.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert status == 0 and output.count("equal") == 2, output


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_one_process_under_nccl_gets_the_weights_of_a_plain_training(tmp_path):
    for strategy in ("auto", "ddp"):
        options = ["--trainer.strategy", strategy, "--trainer.deterministic", "true", "--output", tmp_path / strategy]
        status, output = python("train.py", *SMALL, *BRIEF, *options)
        assert status == 0, output
    assert_same_weights(tmp_path / "auto", tmp_path / "ddp")


class Ramped(methods.PCERM):
    def loss(self, batch):
        return super().loss(batch) * self.global_step


class Meddling(Callback):
    def on_train_batch_start(self, trainer, method, *args):
        method.tau = trainer.global_step


def test_code_that_ltood_does_not_know_is_replayed_only_on_request():
    assert fitted(Ramped, 3)[1] == 0
    assert fitted(methods.PCERM, 3, [Meddling()])[1] == 0
    assert fitted(Ramped, 3, cuda_graph=True)[1] == 4


def test_a_graph_that_is_asked_for_and_impossible_is_refused_before_the_run_begins(tmp_path, capsys):
    args = [*SMALL, "--model.cuda_graph", "true", "--trainer.accumulate_grad_batches", 2, "--output", tmp_path]
    with either_device():
        assert ltood_in_process("train", *args) == 2
    assert "accumulate_grad_batches" in capsys.readouterr().err and not (tmp_path / "config.yaml").exists()


def test_a_frozen_backbone_is_cross_validated_and_read_from_the_cache(tmp_path, no_report):
    photos = class_folders(tmp_path / "photos", {"a": 12, "b": 8, "c": 6})
    model = ["--model", "Frozen", "--model.backbone", "test_resnet", "--model.pretrained", "false"]
    options = ["--model.image_size", 32, "--trainer.max_epochs", 1, "--data.train", photos, "--wandb.mode", "disabled"]
    assert train(tmp_path / "a", *model, *options)["calibration"]["on"] == "cross-validation"
    assert train(tmp_path / "b", *model, *options, "--detectors", "[hpm]")["cost"]["cached_images"] == 26


@pytest.mark.parametrize("on_device", ["false", "true"])
def test_large_images_stream_through_forked_workers_or_stay_on_the_device(on_device, tmp_path, no_report):
    sets = [class_folders(tmp_path / name, {"a": 5, "b": 4}, seed, (90, 100)) for name, seed in (("x", 0), ("y", 50))]
    data = ["--data.train", sets[0], "--data.test", sets[1], "--data.batch_size", 4, "--data.workers", 1]
    data += ["--data.on_device", on_device]
    model = ["--model.backbone", "test_resnet", "--model.image_size", 72, "--wandb.mode", "disabled"]
    assert train(tmp_path / "run", *data, *model, *BRIEF, "--detectors", "[hpm]")["data"]["sizes"]["test"] == 9


def test_a_training_resumes(tmp_path, no_report, monkeypatch):
    args = [*SMALL, "--config", "methods/patt", *BRIEF, "--detectors", "[hpm]", "--checkpoint_seconds", 0]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ltood.methods.PATT.on_train_epoch_start", lambda self: 1 / (1 - self.current_epoch))
        train(tmp_path, *args)
    assert [point["epoch"] for point in train(tmp_path, *args)["history"]] == [1, 2]


def test_every_detector_gives_the_cpus_figures(gpu_run, tmp_path, no_report):
    options = ["--checkpoint", gpu_run, "--detectors", "all", "--wandb.mode", "disabled"]
    with on_gpu():
        assert ltood_in_process("evaluate", *options, "--output", tmp_path / "gpu") == 0
    assert ltood_in_process("evaluate", *options, "--trainer.accelerator", "cpu", "--output", tmp_path / "cpu") == 0
    gpu, cpu = (
        {label: record["mean"]["auroc"] for label, record in finished(tmp_path / name)["detectors"].items()}
        for name in ("gpu", "cpu")
    )
    assert len(cpu) > 30 and gpu == pytest.approx(cpu, abs=0.5)


def test_extend_and_predict(gpu_run, tmp_path, no_report):
    photos = class_folders(tmp_path / "photos", {"new": 6})
    run = shutil.copytree(gpu_run, tmp_path / "run")
    with on_gpu():
        assert ltood_in_process("extend", run, "--detectors", "[odin, nac, vim]", "--data.ood.mine", photos) == 0
        assert ltood_in_process("extend", run, "--data.ood.more", class_folders(tmp_path / "more", {"a": 3}, 9)) == 0
        outputs = ["--output", tmp_path / "answers.csv", "--page", tmp_path / "page.html", "--keep", 50]
        assert ltood_in_process("predict", run, photos, *outputs) == 0
        predictors = {label: ltood.Predictor(run, label) for label in finished(run)["detectors"]}
        scores = {label: [answer.score for answer in predictor(photos)] for label, predictor in predictors.items()}
        assert all(predictor.device.type == "cuda" for predictor in predictors.values())
    assert len(list(csv.DictReader((tmp_path / "answers.csv").read_text().splitlines()))) == 6
    for label, found in scores.items():
        expected = [answer.score for answer in ltood.Predictor(run, label, device="cpu")(photos)]
        assert found == pytest.approx(expected, rel=0.01, abs=0.01), label
