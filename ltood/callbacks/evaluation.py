"""The callback that evaluates a model when its training ends."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ltood.callbacks.cost import find_clock, off_the_clock
from ltood.checkpoints.own import save_classifier, write_torch
from ltood.data.module import LongTailData
from ltood.data.splitting.splits import Splits
from ltood.detectors import DEFAULT, DetectorsConfig, parse_detectors
from ltood.errors import require
from ltood.evaluation.class_order import require_class_orders
from ltood.evaluation.curves import validation_aurocs
from ltood.evaluation.score import Options
from ltood.features.network import Network
from ltood.methods import Method
from ltood.models.classifier import Classifier
from ltood.pipeline.finish import evaluate_model, network_of, request_of, require_evaluable
from ltood.reporting.publish import publish
from ltood.results import Results
from ltood.run.folder import RunFolder
from ltood.runtime import processes


class OODEvaluation(Callback):
    """Evaluates when `fit` ends, writes the run's folder, and logs to the trainer's loggers.

    `trainer.test` evaluates too, unless the folder is finished already. Afterwards the first process has `results`.

    Args:
        output: The run's folder.
        data: The images; by default the trainer's own `LongTailData`.
        classifier: Gives the `Classifier` of a LightningModule; by default its attribute `classifier`.
        detectors: Names, entries with parameters, or `all`.
        every_n_epochs: Also log `val/auroc`, of `val` against `ood_val`, this often.
        tune: Choose the detectors' open parameters on `val` and `ood_val`.
        keep: The percentage of ID images that the threshold accepts.
        save_features: Whether to keep bank.npz. By default it is kept if it takes at most 1 GB.
    """

    model: Classifier
    splits: Splits

    def __init__(
        self,
        output: str | os.PathLike[str],
        data: LongTailData | None = None,
        classifier: Callable[[Any], Classifier] | None = None,
        detectors: DetectorsConfig = DEFAULT,
        every_n_epochs: int | None = None,
        tune: bool = False,
        keep: float = 95,
        save_features: bool | None = None,
    ) -> None:
        require((every_n_epochs or 0) >= 0, "every_n_epochs cannot be negative")
        self.folder = RunFolder(output)
        self.options = Options(parse_detectors(detectors), tune, keep, save_features)
        self.every_n_epochs = every_n_epochs
        self.results: Results | None = None
        self._data = data
        self._classifier_of = classifier or (lambda module: module.classifier)

    def check(self, splits: Splits, model: Classifier) -> None:
        """Refuse now what would otherwise fail after the training."""
        require(not self.folder.is_finished, f"{self.folder} already holds a finished run")
        require_evaluable(splits, self.options, is_frozen=model.provenance.probe is not None)
        require(not self.every_n_epochs or splits.val, "every_n_epochs evaluates on data.val, which is not set")

    def _meet(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own_data = getattr(trainer, "datamodule", None)
        data = self._data or own_data
        require(isinstance(data, LongTailData), "OODEvaluation needs `data=LongTailData(...)`")
        assert data is not None
        self.model = self._classifier_of(pl_module)
        self.workers = data.workers_for(trainer.num_devices)
        if isinstance(pl_module, Method) and data is own_data:
            self.splits = pl_module.splits
        else:  # `data.load()` has given the user's own loader the images that are not held out
            self.splits = data.splits_for(replace(request_of(self.model), hold_out=True))
            self.model.preprocessing = self.splits.preprocessing or self.model.preprocessing
        self.check(self.splits, self.model)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._meet(trainer, pl_module)
        for stopping in trainer.early_stopping_callbacks:
            is_ours = stopping.monitor.startswith("val/") and stopping.monitor.endswith("/auroc")
            require(
                not is_ours or (self.every_n_epochs == 1 and self.splits.ood_val),
                f"EarlyStopping looks for {stopping.monitor} after every epoch, so it needs every_n_epochs 1 "
                "and data.ood_val",
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        if not self.every_n_epochs or epoch % self.every_n_epochs:
            return
        with off_the_clock(trainer):
            point = validation_aurocs(network_of(self.model, self.workers), self.splits, self.options.detectors)
            point = processes.from_first(point)
        if "val/accuracy" in trainer.callback_metrics and isinstance(pl_module, Method):
            del point["val/accuracy"]  # its own validation has logged it
        pl_module.log_dict(point)
        self.model.provenance = self.model.provenance.with_point(point | {"epoch": epoch})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, Method):
            self.model.provenance = pl_module.current_provenance()
        else:
            provenance = self.model.provenance
            if clock := find_clock(trainer):
                provenance = provenance.charged(clock.record())
            planned = trainer.estimated_stepping_batches
            if trainer.should_stop and trainer.global_step < planned < float("inf"):
                provenance = replace(provenance, progress={"steps": trainer.global_step, "planned_steps": int(planned)})
            self.model.provenance = replace(provenance, held_out=self.splits.held_out)
        self._evaluate(trainer, pl_module)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not processes.from_first(self.folder.is_finished):
            self._meet(trainer, pl_module)
            self._evaluate(trainer, pl_module)

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.model.provenance.method == "unknown":
            self.model.provenance = replace(self.model.provenance, method=type(pl_module).__name__)
        with off_the_clock(trainer):
            if trainer.is_global_zero:  # the model is saved first, so that a failure afterwards costs no training
                if isinstance(pl_module, Method):
                    write_torch(pl_module.final_checkpoint(), self.folder.model_file)
                elif self.model.architecture:
                    save_classifier(self.model, self.folder.model_file)
                require_class_orders(Network(self.model), self.splits)
            evaluate_model(self.model, self.splits, self.options, self.folder, self.workers)
            if trainer.is_global_zero:
                self.results = self.folder.results
                publish(self.folder, trainer.loggers, trainer.global_step)
            processes.from_first(None)
