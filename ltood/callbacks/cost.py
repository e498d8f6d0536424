"""The training clock. Lightning's Timer counts validation and checkpoints, and never waits for the GPU."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ltood.methods.engine.trainer_settings import clock_of
from ltood.provenance import Cost
from ltood.runtime.devices import device_name


class TrainingCost(Callback):
    """Wall time of training, without validation, checkpoint writes and OOD evaluation, summed over resumes.

    No hook marks the end of a checkpoint's write. So the clock stops when a checkpoint or a validation begins, and
    goes on when the next epoch or step does.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.devices = 1
        self.precision = ""
        self.device_names: list[str] = []
        self.shared_with = int(os.environ.get("LTOOD_SHARED_WITH") or 0)  # `ltood compare` sets it
        self._device = torch.device("cpu")
        self._started: float | None = None
        self._last_hook = 0.0
        self._saved: list[object] = []

    def record(self) -> Cost:
        """Return the cost so far."""
        if self._stop():
            self._start()
        cost = Cost(train_seconds=self.seconds, devices=self.devices, device_name=" + ".join(self.device_names))
        cost["precision"] = self.precision
        if self.shared_with:
            cost["shared_with"] = self.shared_with
        return cost

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def _start(self) -> None:
        if self._started is None:
            self._started = self._last_hook = self._now()

    def _stop(self) -> bool:
        """Stop the clock, and return whether it was running."""
        if self._started is None:
            return False
        self.seconds += self._now() - self._started
        self._started = None
        return True

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count work that is done outside the training loop."""
        self._start()
        try:
            yield
        finally:
            self._stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave work inside the training loop out of the cost."""
        was_running = self._stop()
        try:
            yield
        finally:
            if was_running:
                self._start()

    def _go_on(self, trainer: Trainer) -> None:
        """Start the clock again. A checkpoint of the weights alone calls no callback, so its time is taken off here."""
        saved = [
            vars(saver).get(key)
            for saver in trainer.checkpoint_callbacks
            for key in ("best_model_path", "last_model_path")
        ]
        if saved != self._saved and self._started is not None:
            self.seconds -= time.perf_counter() - self._last_hook
        self._saved = saved
        self._start()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._device = trainer.strategy.root_device
        self.devices = trainer.world_size
        self.precision = trainer.precision
        if not self.device_names:  # not a resume: small images were loaded once, before the loop
            self.seconds += getattr(getattr(pl_module, "splits", None), "load_seconds", 0.0)
        if (name := device_name(self._device)) not in self.device_names:
            self.device_names.append(name)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._go_on(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._go_on(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        self._go_on(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        self._last_hook = time.perf_counter()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._go_on(trainer)  # what a method does at an epoch's end is training
        self._last_hook = time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._go_on(trainer)
        self._stop()

    def state_dict(self) -> dict[str, Any]:
        self._stop()  # a checkpoint is about to be written
        kept = ("seconds", "devices", "device_names", "shared_with")
        return {key: getattr(self, key) for key in kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]
        self.devices = state_dict["devices"]
        self.device_names = list(state_dict["device_names"])
        self.shared_with = max(self.shared_with, state_dict.get("shared_with", 0))


def off_the_clock(trainer: Trainer) -> AbstractContextManager[None]:
    """Return a context whose time is no part of the cost."""
    clock = clock_of(trainer)
    return clock.paused() if clock else nullcontext()
