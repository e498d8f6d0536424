"""A frozen pretrained backbone with a PC-ERM head: extract the features, and then fit the head to them."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from lightning.pytorch import Trainer

from ltood.data.images import ImageSet
from ltood.data.preprocessing import Preprocessing
from ltood.data.splitting.folds import assign_folds
from ltood.data.splitting.longtail import place_in_class
from ltood.data.splitting.splits import Splits
from ltood.errors import require
from ltood.features.embedded import Embedded
from ltood.features.extractor import Extractor
from ltood.features.label_noise import judge_labels
from ltood.features.probing import fit_top
from ltood.methods.engine.learner import Learner
from ltood.methods.engine.trainer_settings import clock_of
from ltood.models.backbones import Arguments
from ltood.models.classifier import Architecture, Classifier
from ltood.provenance import Probe, Progress
from ltood.runtime.inference import evaluating
from ltood.runtime.progress import note

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
LARGEST_USUAL_SIZE = 384
SIZE_OF_LARGER_MODELS = 224  # DINOv2 names 518 pixels, which takes seven times as long
SMALL_SIZE = 112  # is tried on images that are no larger
TRIAL_IMAGES = 400  # that are embedded at both sizes, in a set of at least twice as many
TOLERATED_LOSS = 0.01  # of the mean probability of the right class, for a quarter of the time


class Frozen(Learner):
    """It has no loss, stages or optimiser, and takes no steps. A Trainer only gives it the devices and the clock."""

    name = "frozen"
    revision = 2  # 1 had a plain head on the last layer
    probe: Probe

    def __init__(
        self,
        backbone: str = DEFAULT_BACKBONE,
        image_size: int | None = None,
        tau: float = 1.0,
        decay: float = 0.003,
        feature_length: float = 25.0,
        pretrained: bool = True,
        backbone_args: Arguments | None = None,
        whiten: bool | None = None,
        arithmetic: Literal["int8", "float32"] | None = None,
    ) -> None:
        """A linear head on a frozen backbone.

        Args:
            backbone: Any pretrained timm or transformers model.
            image_size: Pixels a side. By default the weights' own size, or 224 if that is over 384. With DINOv2, a
                large set of tiny images gets 112 if a trial finds that as good.
            tau: Weight of the log prior in the loss; 0 is plain ERM.
            decay: Weight of the head's squared weights in the loss.
            feature_length: Every feature vector is scaled to this length, so that `decay` suits any backbone.
            pretrained: False leaves the backbone as it is built, for a plug-in that loads its own weights.
            backbone_args: Passed on to the backbone.
            whiten: False gives a plain linear probe: the last layer's features as they are, and every label trusted.
            arithmetic: The backbone's. By default it is `int8` for the default backbone on a CPU.
        """
        super().__init__(backbone, None, image_size, pretrained, backbone_args)
        self.save_hyperparameters(logger=False)
        require(decay > 0 and feature_length > 0, "model.decay and model.feature_length must be positive")
        self.whiten = self.head == "linear" if whiten is None else whiten  # the folds cannot run a head of your own
        require(self.head == "linear" or not self.whiten, "model.whiten is for the linear head")
        self.probe = {"tau": tau, "decay": decay, "length": feature_length}
        self.arithmetic = arithmetic
        self._is_on_cpu = not torch.cuda.is_available()
        self._is_fitted = False

    def preprocessing_at(self, size: int | None) -> Preprocessing:
        """Resize the whole image to a square, so that a wide or tall one keeps its edges."""
        stock = super().preprocessing_at(size)
        if size is None and stock.size > LARGEST_USUAL_SIZE:
            stock = super().preprocessing_at(SIZE_OF_LARGER_MODELS)
        return replace(stock, resize=None, squash=True)

    def check_trainer(self, trainer: Trainer, batch_size: int) -> None:
        super().check_trainer(trainer, batch_size)
        self._is_on_cpu = trainer.strategy.root_device.type == "cpu"

    @property
    def _usual_arithmetic(self) -> str:
        is_measured = self.backbone == DEFAULT_BACKBONE and not self.backbone_args
        return "int8" if is_measured and self._is_on_cpu else "float32"

    def usual_options(self) -> dict[str, object]:
        return super().usual_options() | {"whiten": self.head == "linear"}

    def architecture(self, num_classes: int, size: int) -> Architecture:
        usual, arithmetic = super().architecture(num_classes, size), self.arithmetic or self._usual_arithmetic
        return replace(usual, feature_length=self.probe["length"], whitened=self.whiten, arithmetic=arithmetic)

    def progress(self) -> tuple[str, Progress | None]:
        return self.title, Progress(steps=1, planned_steps=1) if self._is_fitted else None

    def on_fit_start(self) -> None:
        """Do all the work. Every device gets all the features, so they all fit the same head."""
        data, clock = self.trainer.datamodule, clock_of(self.trainer)  # type: ignore[attr-defined]
        with clock.running() if clock else nullcontext():
            train = self.embed_training_set(data.workers_for(self.trainer.num_devices))
            set_top(self.classifier, train, self.probe)
        self.splits = replace(self.splits, folds=folds_of(train))
        assert self.classifier.architecture is not None
        self.hparams.update(image_size=self.preprocessing.size, arithmetic=self.classifier.architecture.arithmetic)
        self.recorder.start(steps=1)
        self.recorder.cached_images = train.cached
        self._is_fitted = True

    def embed_training_set(self, workers: int) -> Embedded:
        """Return the training images' outputs, after going over to the small size if that does as well."""
        if self._may_shrink(self.splits):
            preprocessing = replace(self.preprocessing, size=SMALL_SIZE)
            small = Classifier.build(self.architecture(self.splits.num_classes, SMALL_SIZE), preprocessing, True)
            small.provenance = self.classifier.provenance
            small.to(self.classifier.mean.device)
            sample = _trial_sample(self.splits.train)
            large_merit, small_merit = (
                _merit(embedded_by(model, sample, workers)) for model in (self.classifier, small)
            )
            trial = f"{small_merit:.1%} at {SMALL_SIZE} pixels and {large_merit:.1%} at {self.preprocessing.size}"
            if small_merit >= large_merit - TOLERATED_LOSS:
                self.classifier = small
            note(f"The images are tiny. A trial gave the right class {trial}, so they get {self.preprocessing.size}.")
        return embedded_by(self.classifier, self.splits.train, workers)

    def _may_shrink(self, splits: Splits) -> bool:
        if self.image_size or not (self.pretrained and self.whiten and "dinov2" in self.backbone):
            return False
        if len(splits.train) < 2 * TRIAL_IMAGES:
            return False
        sample = splits.train.spread(100)
        sides = (max(header.width, header.height) for header in sample.each(sample.store.inspect, "Measuring"))
        return bool(np.quantile(list(sides), 0.9) <= SMALL_SIZE)

    def configure_optimizers(self) -> None:
        """There is none."""

    def training_step(self) -> None:
        """Lightning requires this method, and never calls it: there are no batches."""


def _trial_sample(train: ImageSet) -> ImageSet:
    """Return `TRIAL_IMAGES` images, as many of each class as can be, and of many classes only the first 40."""
    places = place_in_class(train.labels)
    is_late = np.isin(train.labels, np.unique(train.labels)[TRIAL_IMAGES // 10 :])
    return train.take(np.sort(np.lexsort((places, is_late))[:TRIAL_IMAGES]))


def _merit(sample: Embedded) -> float:
    return float(judge_labels(sample.outputs["unwhitened"], torch.as_tensor(sample.labels)).probability.mean())


def embedded_by(model: Classifier, images: ImageSet, workers: int) -> Embedded:
    """Return a model's outputs for some images, on every process."""
    with evaluating(model, model.mean.device):
        embedded = Extractor(model, workers).embed(images, logits=False, everywhere=True)
    assert embedded is not None
    return embedded


def folds_of(train: Embedded) -> np.ndarray:
    """Deal the training images into folds, by what the backbone itself gives."""
    return assign_folds(train.backbone_output.numpy(), train.labels, train.groups)


def set_top(model: Classifier, train: Embedded, probe: Probe) -> None:
    """Fit a model's whitening and head to its outputs for the training images."""
    with evaluating(model, device := model.mean.device):
        top = fit_top(train, model.num_classes, probe, device)
        before = model.further_outputs(sample := train.features[:8].to(device))
        model.head.linear.load_state_dict({"weight": top.weight, "bias": top.bias})
        if model.whitening and top.whitening:
            model.whitening.load_state_dict(top.whitening.state_dict())
        require(  # or a held-out image's output would come from a fit to that image
            all(torch.equal(before[name], after) for name, after in model.further_outputs(sample).items()),
            "On a frozen backbone a head's `outputs` cannot depend on its linear layer; read the logits instead",
        )
