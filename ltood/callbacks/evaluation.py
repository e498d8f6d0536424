"""The callback that evaluates a model when its training ends, and on validation data along the way."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from ltood.callbacks.cost import off_the_clock
from ltood.checkpoints.own import save_classifier, write_torch
from ltood.data.module import LongTailData
from ltood.data.splitting.splits import Splits
from ltood.detectors import DEFAULT, DetectorsConfig, parse_detectors
from ltood.errors import require
from ltood.evaluation.calibration import predictions
from ltood.evaluation.default_detector import preferred
from ltood.evaluation.score import ScoringOptions
from ltood.evaluation.scorer import DetectorConfig, Scorer, caught
from ltood.features.extractor import Extractor, head_of
from ltood.methods.engine.learner import Learner
from ltood.methods.engine.trainer_settings import callbacks_of, clock_of
from ltood.models.classifier import Classifier
from ltood.pipeline.checks import require_class_orders, require_evaluable
from ltood.pipeline.finish import finish_model, require_no_failure
from ltood.provenance import Progress, Provenance, whole_cost, with_point
from ltood.reporting.publish import publish
from ltood.results import Results
from ltood.run.folder import RunFolder
from ltood.run.lock import locked
from ltood.runtime import processes
from ltood.runtime.inference import evaluating, first_ranks_buffers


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
        keep: The percentage of known images that the threshold accepts; by default 95.
        save_features: Whether to keep bank.npz. By default it is kept if it takes at most 1 GB.
        verbose: Print every table with its explanation.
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
        keep: float | None = None,
        save_features: bool | None = None,
        verbose: bool = False,
    ) -> None:
        require((every_n_epochs or 0) >= 0, "every_n_epochs cannot be negative")
        self.folder = RunFolder(output)
        self.options = ScoringOptions(parse_detectors(detectors), tune, keep, save_features)
        self.every_n_epochs = every_n_epochs
        self.verbose = verbose
        self.results: Results | None = None
        self._data = data
        self._classifier_of = classifier or (lambda module: module.classifier)
        self._history: list[dict[str, float]] = []  # of a module that is none of ltood's
        self._is_due = False

    def check(self, callbacks: list[Callback], splits: Splits, model: Classifier) -> None:
        """Refuse now what would otherwise fail after the training."""
        require(not self.folder.is_finished, f"{self.folder} already holds a finished run")
        require_evaluable(model, splits, self.options)
        require(not self.every_n_epochs or splits.val, "every_n_epochs evaluates on data.val, which is not set")
        for stopping in (callback for callback in callbacks if isinstance(callback, EarlyStopping)):
            is_ours = stopping.monitor.startswith("val/") and stopping.monitor.endswith("/auroc")
            require(
                not is_ours or (self.every_n_epochs == 1 and splits.ood_val),
                f"EarlyStopping looks for {stopping.monitor} after every epoch, so it needs every_n_epochs 1 "
                "and data.ood_val",
            )

    def _meet(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = self._data or getattr(trainer, "datamodule", None)
        require(isinstance(data, LongTailData), "OODEvaluation needs `data=LongTailData(...)`")
        assert data is not None
        self.model = self._classifier_of(pl_module)
        self.workers = data.workers_for(trainer.num_devices)
        if isinstance(pl_module, Learner):
            self.splits = self._splits_of(trainer, pl_module)
        else:  # `data.load()` has given the user's own loader the images that are not held out
            self.splits = data.splits_for(replace(self.model.data_request(), hold_out=True))
            self.model.preprocessing = self.splits.preprocessing or self.model.preprocessing
        self.check(callbacks_of(trainer), self.splits, self.model)

    def _splits_of(self, trainer: Trainer, learner: Learner) -> Splits:
        if self._data is None or self._data is getattr(trainer, "datamodule", None):
            return learner.splits
        return self._data.splits_for(self.model.data_request())

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._meet(trainer, pl_module)
        self._is_due = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        if not self.every_n_epochs or epoch % self.every_n_epochs:
            return
        with off_the_clock(trainer):
            point = validation_aurocs(Extractor(self.model, self.workers), self.splits, self.options.detectors)
            point = processes.from_first(point)
        if isinstance(pl_module, Learner):
            if "val/accuracy" in pl_module.recorder.this_epoch():  # its own validation has logged it
                del point["val/accuracy"]
            pl_module.recorder.add_point(point)
        self._history = with_point(self._history, point | {"epoch": epoch})
        pl_module.log_dict(point)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_due = False
        if isinstance(pl_module, Learner):
            pl_module.complete()
            pl_module.finished_classifier()
            self.model = self._classifier_of(pl_module)  # which may be another by now
            self.splits = self._splits_of(trainer, pl_module)  # which may have gained their folds
        else:
            self.model.provenance = self._provenance(trainer, pl_module)
        self._evaluate(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Evaluate a model that was finished with no step, as a frozen backbone's is. Lightning has moved it."""
        progress = pl_module.progress()[1] if isinstance(pl_module, Learner) else None
        if self._is_due and progress and progress["steps"] == progress["planned_steps"]:
            self.on_train_end(trainer, pl_module.to(trainer.strategy.root_device))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not processes.from_first(self.folder.is_finished):
            self._meet(trainer, pl_module)
            if self.model.provenance.method == "unknown":
                self.model.provenance = replace(self.model.provenance, method=type(pl_module).__name__)
            self._evaluate(trainer, pl_module)

    def _provenance(self, trainer: Trainer, pl_module: LightningModule) -> Provenance:
        """Return what is known of a model that a module of the user's has trained."""
        before, clock, planned = self.model.provenance, clock_of(trainer), trainer.estimated_stepping_batches
        has_stopped = trainer.should_stop and trainer.global_step < planned < float("inf")
        return replace(
            before,
            method=type(pl_module).__name__ if before.method == "unknown" else before.method,
            cost=whole_cost(clock.record(), before.source) if clock else before.cost,
            progress=Progress(steps=trainer.global_step, planned_steps=int(planned)) if has_stopped else None,
            held_out=self.splits.held_out,
            history=self._history,
        )

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with off_the_clock(trainer), locked(self.folder) if trainer.is_global_zero else nullcontext():
            if trainer.is_global_zero:  # the model is saved first, so that a failure afterwards costs no training
                require(not self.folder.is_finished, f"Another job has finished a run in {self.folder} meanwhile")
                if isinstance(pl_module, Learner):
                    write_torch(pl_module.final_checkpoint(), self.folder.model_file)
                elif self.model.architecture:
                    save_classifier(self.model, self.folder.model_file)
                require_class_orders(Extractor(self.model), self.splits)
            finish_model(self.model, self.splits, self.options, self.folder, self.workers)
            if trainer.is_global_zero:
                self.results = self.folder.results
                publish(self.folder, trainer.loggers, trainer.global_step, self.verbose)
            processes.from_first(None)
        if trainer.is_global_zero:
            require_no_failure(self.folder)


def validation_aurocs(extractor: Extractor, splits: Splits, detectors: dict[str, DetectorConfig]) -> dict[str, float]:
    """Return `val/accuracy`, and with `ood_val` each detector's AUROC. Only the first process gets them."""
    assert splits.val is not None
    with evaluating(extractor.model, extractor.device), first_ranks_buffers(extractor.model):
        val = extractor.embed(splits.val)
        outliers = [extractor.embed(images) for images in splits.ood_val.values()]
        train = extractor.embed(splits.train, logits=False) if outliers else None
        if val is None:
            return {}
        point = {"val/accuracy": 100 * float(np.mean(predictions(val) == val.labels))}
        if train is None:
            return point
        scorer = Scorer(train, *head_of(extractor.model), extractor, extractor.device)
        aurocs = {}
        for label, config in detectors.items():
            with caught({}, label):  # the final evaluation says why
                aurocs[label] = scorer.mean_auroc(scorer.fit(config), val, filter(None, outliers))
    if aurocs:
        point["val/auroc"] = aurocs[preferred(list(aurocs))]
    return point | {f"val/{label}/auroc": value for label, value in aurocs.items()}
