"""The callbacks that `ltood train` adds for a long job: the checkpoint that it resumes from, and its progress bar."""

import time
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ltood.callbacks.cost import off_the_clock
from ltood.checkpoints.own import Checkpoint, write_torch
from ltood.checkpoints.weightfiles import read_weights
from ltood.runtime import processes
from ltood.runtime.progress import progress

ASK_EVERY = 10  # steps between the processes' agreeing on the time


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning writes to the system's temporary folder and then moves, which across file systems is a copy."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        write_torch(checkpoint, Path(path))

    def load_checkpoint(
        self, path: str | Path, map_location: object = None, weights_only: bool | None = None
    ) -> Checkpoint:
        return read_weights(Path(path))


class TimedCheckpoint(CheckpointCallback):
    """Writes `path` after the first step that ends `seconds` after the last write."""

    def __init__(self, path: Path, seconds: float) -> None:
        self.path = path
        self.seconds = seconds

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: object, outputs: object, batch: object, batch_idx: int
    ) -> None:
        done = batch_idx + 1
        is_clean_cut = done % trainer.accumulate_grad_batches == 0 and done < trainer.num_training_batches
        if is_clean_cut and (trainer.world_size == 1 or trainer.global_step % ASK_EVERY == 0):
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer)

    def _save_if_due(self, trainer: Trainer) -> None:
        # Resumed at its very end, Lightning would skip on_train_end, and with it the evaluation.
        if trainer.should_stop or trainer.global_step >= trainer.estimated_stepping_batches:
            return
        if processes.from_first(time.monotonic() - self._last >= self.seconds):
            with off_the_clock(trainer):
                trainer.save_checkpoint(self.path, weights_only=False)
            self._last = time.monotonic()


class TrainingProgress(ProgressBar):
    def enable(self) -> None:
        pass

    def disable(self) -> None:
        """`progress` is silent on all processes but the first anyway."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps, done = trainer.estimated_stepping_batches, trainer.global_step
        self.bar = progress(
            None, "Training", total=steps, initial=done, unit="step", leave=True, delay=0, smoothing=0.02
        )

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        shown = {"epoch": str(trainer.current_epoch + 1)}
        shown |= {key: f"{metrics[key]:.3g}" for key in ("train/loss", "val/accuracy") if key in metrics}
        self.bar.set_postfix(shown, refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if hasattr(self, "bar"):
            self.bar.close()
