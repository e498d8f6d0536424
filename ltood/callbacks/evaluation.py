"""The callback that freezes the model, extracts its features once, and attaches the detectors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ltood.callbacks.cost import find_clock
from ltood.data.module import LongTailData
from ltood.detectors import DEFAULT, DetectorsConfig, NotApplicable, parse_detectors
from ltood.errors import require
from ltood.evaluation import processes, storage
from ltood.evaluation.bank import Bank, save_bank
from ltood.evaluation.extraction import Network, extract_bank, first_ranks_buffers, frozen, head_of
from ltood.evaluation.record import NO_TUNING_DATA, Evaluation, default_detector
from ltood.evaluation.scoring import Scorer
from ltood.models.checkpoints import save_classifier
from ltood.models.classifier import Classifier
from ltood.reporting.publish import publish


class OODEvaluation(Callback):
    """Evaluates when training ends, writes the run's folder, and logs to the trainer's loggers.

    Args:
        output: The run's folder.
        data: The images; by default the trainer's own `LongTailData`.
        classifier: Gives the `Classifier` of a LightningModule; by default its attribute `classifier`.
        detectors: Names, entries with parameters, or `all`.
        every_n_epochs: Also evaluate on `val` and `ood_val` this often, for curves.
        tune: Choose the detectors' open parameters on `val` and `ood_val`.
        keep: The percentage of ID images that the threshold accepts.
        save_features: Also write bank.npz.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        data: LongTailData | None = None,
        classifier: Callable[[Any], Classifier] | None = None,
        detectors: DetectorsConfig = DEFAULT,
        every_n_epochs: int | None = None,
        tune: bool = False,
        keep: float = 95,
        save_features: bool = False,
    ) -> None:
        require(0 < keep < 100, f"keep is the percentage of ID images to accept, so not {keep}")
        require((every_n_epochs or 0) >= 0, "every_n_epochs cannot be negative")
        self.output, self.detectors = Path(output), parse_detectors(detectors)
        self.every_n_epochs, self.tune, self.keep, self.save_features = every_n_epochs, tune, keep, save_features
        self._data, self._classifier = data, classifier or (lambda module: module.classifier)
        self.results: dict[str, Any] | None = None  # on the first process, once it has evaluated

    def _data_of(self, trainer: Trainer) -> LongTailData:
        data = self._data or getattr(trainer, "datamodule", None)
        require(isinstance(data, LongTailData), "OODEvaluation needs `data=LongTailData(...)`")
        assert data is not None
        return data

    def _needs_ood_val(self, data: LongTailData) -> bool:
        return self.tune or (self.save_features and any(data.ood_sources["ood_val"].values()))

    def check(self, model: Classifier, data: LongTailData, first: bool = True) -> None:
        """Refuse now what would otherwise fail after the training. Only the `first` process reads the images."""
        require(not (self.output / storage.RESULTS).exists(), f"{self.output} already holds a finished run")
        data.load(model.num_classes, model.provenance.classes)
        require(not self.tune or (data.val and data.ood_val), NO_TUNING_DATA)
        require(not self.every_n_epochs or data.val, "every_n_epochs evaluates on data.val, which is not set")
        for name in data.ood if self.save_features else []:
            require(name.partition("_")[0] != "val", f"In bank.npz, data.ood.{name} would read as ood_val; rename it")
        sets = [data.train, data.test, *([data.val] if data.val else []), *data.ood.values()]
        if self.every_n_epochs or self._needs_ood_val(data):
            sets += data.ood_val.values()
        for images in sets if first else []:
            data.check(images, model.preprocessing, for_training=images is data.train)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check(self._classifier(pl_module), self._data_of(trainer), trainer.is_global_zero)

    @contextmanager
    def _network(self, trainer: Trainer, model: Classifier) -> Iterator[Network]:
        clock = find_clock(trainer)
        with clock.paused() if clock else nullcontext(), frozen(model), first_ranks_buffers(model):
            yield Network(model, self._data_of(trainer).workers)
            processes.from_first(None)  # the others wait here, where no GPU watchdog times them out

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.every_n_epochs or (trainer.current_epoch + 1) % self.every_n_epochs:
            return
        model, data = self._classifier(pl_module), self._data_of(trainer)
        with self._network(trainer, model) as network:
            point = self._validate(network, data) | {"epoch": trainer.current_epoch + 1}
            if trainer.is_global_zero:
                model.provenance.history.append(point)
                for logger in trainer.loggers:
                    logger.log_metrics(point, trainer.global_step)

    def _validate(self, network: Network, data: LongTailData) -> dict[str, float]:
        assert data.val is not None
        val, outliers = network.embed(data.val), [network.embed(images) for images in data.ood_val.values()]
        train = network.embed(data.train, logits=False) if outliers else None
        if val is None or val.logits is None:
            return {}
        point = {"val/accuracy": 100 * float((val.logits.argmax(1).numpy() == val.labels).mean())}
        if train is None:
            return point
        scorer, found = Scorer(train, *head_of(network.model), network, network.model.mean.device), {}
        for label, config in self.detectors.items():
            with suppress(NotApplicable):  # the final evaluation says why
                found[label] = scorer.mean_auroc(scorer.fit(config), val, filter(None, outliers))
        point |= {"val/auroc": found[default_detector(found)]} if found else {}
        return point | {f"val/{label}/auroc": value for label, value in found.items()}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = self._classifier(pl_module)
        if clock := find_clock(trainer):
            model.provenance.charge(clock.record())
        if model.provenance.method == "unknown":
            model.provenance.method = type(pl_module).__name__
        self.evaluate(trainer, model)

    def evaluate(self, trainer: Trainer, model: Classifier) -> None:
        """Every process calls this. The model is saved first, so a failure here costs no training."""
        with self._network(trainer, model) as network:
            if trainer.is_global_zero and model.architecture:
                save_classifier(model, self.output / storage.MODEL)
            data = self._data_of(trainer)
            if bank := extract_bank(network, data, self._needs_ood_val(data)):
                self.evaluate_bank(bank, trainer, network)

    def evaluate_bank(self, bank: Bank, trainer: Trainer, network: Network | None = None) -> None:
        if self.save_features:
            save_bank(bank, self.output / "bank.npz")
        scorer = Scorer(bank.train, bank.weight, bank.bias, network, trainer.strategy.root_device)
        self.results = Evaluation(bank, scorer, self.output, self.tune, self.keep).run(self.detectors)
        publish(self.output, self.results, trainer.loggers, trainer.global_step)
