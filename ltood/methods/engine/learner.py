"""The LightningModule around a `Classifier`: it builds the network, meets the data, measures it and saves it."""

import math
import os
from dataclasses import asdict, is_dataclass, replace
from typing import ClassVar, Literal, cast

import lightning
import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanMetric

from ltood.checkpoints import own
from ltood.checkpoints.own import Checkpoint, Description
from ltood.data.duplicates.identity import order_id
from ltood.data.loading.loaders import EvalBatch
from ltood.data.module import Feed, LongTailData
from ltood.data.preprocessing import Preprocessing
from ltood.data.splitting.make import Request
from ltood.data.splitting.splits import Splits
from ltood.errors import require, unknown
from ltood.methods.engine.recording import Recorder
from ltood.methods.engine.trainer_settings import require_float32_weights
from ltood.models.backbones import Arguments, canonical_name, stock_preprocessing
from ltood.models.classifier import Architecture, Classifier, Output, request_of
from ltood.models.heads import HEADS
from ltood.provenance import Probe, Progress
from ltood.runtime.inference import true_float32


class Learner(LightningModule):
    """Whatever makes a classifier from a run's splits: a `Method`, which trains in steps, or `Frozen`.

    The network is built when it first meets its data or a checkpoint, which say how many classes there are.
    """

    name: ClassVar[str]
    head: ClassVar[str] = "linear"  # one of ltood's heads, or the lower-case name of a class under `register_head`
    own_detector: str | None = None  # the score that the method's authors use
    # A release that changes what a method trains or predicts raises this, so that its runs are no seeds of earlier
    # ones. A checkpoint brings its own, and the method then does what it did in that release.
    revision = 1
    probe: Probe | None = None  # how the head is fitted, if that is done on a fixed backbone

    classifier: Classifier
    splits: Splits

    def __init__(
        self,
        backbone: str,
        stem: Literal["cifar", "default"] | None,
        image_size: int | None,
        pretrained: bool,
        backbone_args: Arguments | None,
    ) -> None:
        super().__init__()
        self.backbone = canonical_name(backbone)
        self.stem = stem
        self.image_size = image_size
        self.pretrained = pretrained
        self.backbone_args = backbone_args or {}
        self.seed = torch.initial_seed()
        self.recorder = Recorder(self)
        self.val_metrics = nn.ModuleDict({"loss": MeanMetric("disable"), "accuracy": MeanMetric("disable")})
        self._prepared_for: LongTailData | None = None  # the data whose splits it holds for a training

    def save_options(self) -> None:
        """Keep the constructors' arguments as plain values, so that a checkpoint holds no pickled object."""
        for key, value in self.hparams.items():
            if is_dataclass(value) and not isinstance(value, type):
                self.hparams[key] = asdict(value)
            elif isinstance(value, os.PathLike):
                self.hparams[key] = os.fspath(value)

    # The network.

    @property
    def title(self) -> str:
        """What tables call it."""
        return getattr(self, "name", type(self).__name__.lower())

    @property
    def preprocessing(self) -> Preprocessing:
        return self.classifier.preprocessing

    def preprocessing_at(self, size: int | None) -> Preprocessing:
        """Return how images become the network's input, at that size or by default."""
        if self.pretrained:
            return stock_preprocessing(self.backbone, size)
        size = size or 32
        return Preprocessing(size, None if size <= 64 else round(size / 0.875))

    def architecture(self, num_classes: int, size: int) -> Architecture:
        """Describe the network to build."""
        if self.head not in HEADS:
            raise unknown("head", self.head, HEADS)
        stem = self.stem or self._usual_stem(size)
        return Architecture(self.backbone, num_classes, stem, self.backbone_args, self.head)

    def _usual_stem(self, size: int) -> str:
        return "cifar" if "resne" in self.backbone.lower() and size <= 64 and not self.pretrained else "default"

    def usual_options(self) -> dict[str, object]:
        """Return the values that some options take when they are unset. Spelling one out makes no other run."""
        size = self.preprocessing_at(None).size
        return {"image_size": size, "stem": self._usual_stem(self.image_size or size)}

    def adopt(self, classifier: Classifier, counts: np.ndarray) -> None:
        """Take a network that has just been built, for classes of these sizes."""
        self.classifier = classifier

    def forward(self, images: Tensor) -> Output:
        """Return the classifier's outputs for uint8 images (N, 3, S, S)."""
        return self.classifier(images)

    # Meeting the data.

    def training_request(self, data: LongTailData, resumed: Description | None = None) -> Request:
        """Return what a training asks of the data. One that is resumed asks for the images that it began on."""
        if resumed:
            return request_of(resumed.provenance, resumed.architecture.num_classes, resumed.preprocessing, True)
        if hasattr(self, "classifier"):
            return replace(self.classifier.data_request(), hold_out=self.probe is None)
        preprocessing = self.preprocessing_at(self.image_size)
        return Request(preprocessing=preprocessing, hold_out=self.probe is None, drops_junk=self.probe is not None)

    def prepare(self, data: LongTailData, resumed: Description | None = None) -> None:
        """Check the images for a training, and build the network for them unless a checkpoint has."""
        if resumed or self._prepared_for is not data:
            self.meet(data.splits_for(self.training_request(data, resumed)), data.batch_size)
            self._prepared_for = data

    def meet(self, splits: Splits, batch_size: int) -> None:
        """Take the splits to train on."""
        self.splits = splits
        if not hasattr(self, "classifier"):
            assert splits.preprocessing is not None
            architecture = self.architecture(splits.num_classes, splits.preprocessing.size)
            classifier = Classifier.build(architecture, splits.preprocessing, self.pretrained)
            assert classifier.architecture is not None
            classifier.architecture.code = classifier.own_code()
            self.adopt(classifier, splits.counts)
            self.classifier.provenance = self.recorder.provenance()

    def check_trainer(self, trainer: Trainer, batch_size: int) -> None:
        """Refuse a Trainer that this cannot be fitted with."""
        require_float32_weights(trainer)

    def before_steps(self) -> None:
        """Do what needs the devices and decides what the loaders serve."""

    def complete(self) -> None:
        """Do what is left after the last step, before the model is saved and evaluated. It may be called again."""

    def on_train_end(self) -> None:
        self.complete()

    def feed(self) -> Feed:
        """Return what the loaders are to serve."""
        return Feed(self.splits)

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if stage == "predict" and data is None and hasattr(self, "classifier"):
            return
        require(isinstance(data, LongTailData), f"{type(self).__name__} needs `datamodule=ltood.LongTailData(...)`")
        assert data is not None
        self.seed = self.trainer.strategy.broadcast(self.seed)  # unseeded ranks must still agree on the order
        if stage == "fit":
            self.check_trainer(self.trainer, data.batch_size)
            self.prepare(data)
            self.before_steps()
        else:
            require_float32_weights(self.trainer)
            self._meet_to_measure(data)
        data.feed = self.feed()

    def _meet_to_measure(self, data: LongTailData) -> None:
        if not hasattr(self, "classifier"):  # the weights are still to come, from `ckpt_path`
            self.meet(data.splits_for(Learner.training_request(self, data)), 0)
        elif self._prepared_for is not data:
            self.splits, self._prepared_for = data.splits_for(self.classifier.data_request()), None

    # Validation and testing.

    def validation_step(self, batch: EvalBatch, batch_idx: int) -> None:
        self._measure(batch, "val")

    def test_step(self, batch: EvalBatch, batch_idx: int) -> None:
        self._measure(batch, "test")

    def predict_step(self, batch: EvalBatch | Tensor, batch_idx: int) -> Tensor:
        """Return the logits. For decisions with a detector and a threshold, use `ltood.Predictor`."""
        with true_float32(self.device):
            return self(batch.images if isinstance(batch, EvalBatch) else batch).logits

    def _measure(self, batch: EvalBatch, role: str) -> None:
        metrics = cast(dict[str, MeanMetric], self.val_metrics)
        if len(batch.labels):
            with true_float32(self.device), torch.compiler.set_stance("force_eager"):
                logits = self.classifier.class_logits(batch.images)
            metrics["loss"].update(F.cross_entropy(logits, batch.labels, reduction="none"))
            metrics["accuracy"].update(100.0 * (logits.argmax(1) == batch.labels))
        for name, metric in metrics.items():
            metric.update(torch.empty(0, device=self.device))  # or it would warn on a process that got no images
            self.log(f"{role}/{name}", metric, batch_size=1, metric_attribute=f"val_metrics.{name}")

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            logged = self.trainer.callback_metrics
            point = {key: float(logged.get(key, math.nan)) for key in ("val/loss", "val/accuracy")}
            if all(map(math.isfinite, point.values())):
                self.recorder.add_point(point)

    # Checkpoints.

    def progress(self) -> tuple[str, Progress | None]:
        """Return what tables call the model as it is now, and how far its training has come."""
        return self.title, None

    def finished_classifier(self) -> Classifier:
        """Return the classifier, with its provenance brought up to date if this has trained it."""
        if self.trainer.state.fn == "fit":
            self.classifier.provenance = self.recorder.provenance()
        return self.classifier

    def on_fit_end(self) -> None:
        self.finished_classifier()

    def _entries(self) -> Checkpoint:
        """Return what a checkpoint needs besides the weights, for `load_classifier` and `load_from_checkpoint`."""
        return {
            "ltood": own.entry(self.finished_classifier()),
            "hyper_parameters": dict(self.hparams),
            "pytorch-lightning_version": lightning.__version__,
        }

    def final_checkpoint(self) -> Checkpoint:
        """Return a run's `model.ckpt`: the weights, with no optimiser."""
        return self._entries() | {"state_dict": {key: value.cpu() for key, value in self.state_dict().items()}}

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint |= self._entries()
        if self.trainer.state.fn == "fit":
            checkpoint["data_order"] = self._data_order()

    def _data_order(self) -> list[str]:
        return [order_id(images) for images in (self.splits.train, self.splits.aux) if images]

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        require("ltood" in checkpoint, "This is no checkpoint of an ltood method; try `ltood.load_classifier`")
        saved = own.description_in(checkpoint)
        is_new = not hasattr(self, "classifier")  # as in load_from_checkpoint
        revision = (saved.provenance.settings or {}).get("model.revision", 1)
        if is_new or revision != self.revision:
            self.revision = revision
            counts = saved.provenance.class_counts or [1] * saved.architecture.num_classes
            self.adopt(own.build_described(saved), np.array(counts))
        if is_new:
            self.recorder.starts_trained = True
            return
        own.require_same_code(saved.architecture.code, self.classifier.own_code())
        data: LongTailData = self.trainer.datamodule  # type: ignore[attr-defined]
        if self.trainer.state.fn == "fit":
            self.seed = self.seed if saved.provenance.seed is None else saved.provenance.seed
            self.recorder.resume(saved.provenance)
            self.prepare(data, resumed=saved)
            is_same = checkpoint.get("data_order") in (None, self._data_order())
            require(is_same, "The training images or outliers have changed since this run began; use a new folder")
        else:
            require(
                saved.provenance.classes in (None, self.splits.classes),
                "The checkpoint numbers its classes in another way than this data; use `load_from_checkpoint`",
            )
            self.classifier.provenance, self._prepared_for = saved.provenance, None
            self._meet_to_measure(data)
        data.feed = self.feed()
