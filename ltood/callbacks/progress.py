"""One progress bar for the whole training, which makes no step wait for the device."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from ltood.runtime.progress import progress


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
