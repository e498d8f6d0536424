"""The training clock. Lightning's Timer counts validation and checkpoints, and never waits for the GPU."""

import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    threads = torch.get_num_threads()
    return f"{name}, {threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else f"{name}, {device.type}"


class TrainingCost(Callback):
    """Wall time of training, without validation, checkpoint writes and OOD evaluation, summed over resumes."""

    def __init__(self) -> None:
        self.seconds, self.devices, self.precision = 0.0, 1, ""
        self.device_names: list[str] = []
        self._device = torch.device("cpu")
        self._started: float | None = None

    def record(self) -> dict[str, Any]:
        if self._stop():
            self._start()
        hardware = {"devices": self.devices, "device_name": " + ".join(self.device_names), "precision": self.precision}
        return {"train_seconds": self.seconds, **hardware}

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def _start(self) -> None:
        self._started = self._now()

    def _stop(self) -> bool:
        if self._started is None:
            return False
        self.seconds, self._started = self.seconds + self._now() - self._started, None
        return True

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_running = self._stop()
        try:
            yield
        finally:
            if was_running:
                self._start()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._device, self.devices, self.precision = trainer.strategy.root_device, trainer.world_size, trainer.precision
        if not self.device_names:  # not a resume: small images were loaded once, before the loop
            self.seconds += getattr(getattr(trainer, "datamodule", None), "load_seconds", 0.0)
        if (name := device_name(self._device)) not in self.device_names:
            self.device_names.append(name)
        # No hook marks the end of a checkpoint's write, whoever asks for it.
        trainer.save_checkpoint = self.paused()(trainer.save_checkpoint)  # type: ignore[method-assign]
        self._start()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resume_after_validation = self._stop()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resume_after_validation:
            self._start()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        vars(trainer).pop("save_checkpoint", None)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        with suppress(AttributeError):
            pl_module.classifier.provenance.charge(self.record())  # type: ignore[union-attr, operator]

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.record()["train_seconds"], "devices": self.devices, "device_names": self.device_names}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds, self.devices = state_dict["seconds"], state_dict["devices"]
        self.device_names = list(state_dict["device_names"])


def find_clock(trainer: Trainer) -> TrainingCost | None:
    return next((c for c in trainer.callbacks if isinstance(c, TrainingCost)), None)  # type: ignore[attr-defined]
