"""Small adapters in a frozen transformer, trained with PC-ERM, and then `frozen`'s head on their features.

The adapters never see one fold of the images, so that fold gives an honest threshold. The head is fitted to all
images, so no rare class loses any. If that fold is classified better without adapters, the run keeps `frozen`'s model.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import functional as F

from ltood.data.images import ImageSet
from ltood.data.loading.loaders import Batch
from ltood.data.module import Feed
from ltood.data.preprocessing import Preprocessing
from ltood.data.splitting.folds import ALWAYS_TRAINED
from ltood.data.splitting.longtail import place_in_class
from ltood.errors import require
from ltood.features.embedded import Embedded
from ltood.features.probing import fit_top
from ltood.methods.base import Method
from ltood.methods.engine.trainer_settings import clock_of
from ltood.methods.frozen import DEFAULT_BACKBONE, SMALL_SIZE, Frozen, embedded_by, folds_of, set_top
from ltood.methods.losses import adjusted_cross_entropy
from ltood.models.classifier import Architecture, Classifier
from ltood.models.probe import log_prior_of
from ltood.provenance import Probe
from ltood.runtime.inference import evaluating
from ltood.runtime.progress import note

FOR_THE_START = 8  # images of each class, whose mean is where the head starts


class Adapt(Method):
    """While it trains, its head is a cosine classifier on the last layer alone. `complete` then replaces that."""

    name = "adapt"
    probe: Probe

    def __init__(
        self,
        backbone: str = DEFAULT_BACKBONE,
        pretrained: bool = True,
        width: int = 16,
        tau: float = 1.0,
        least_epoch: int = 2400,
        arithmetic: Literal["int8", "float32"] | None = None,
        **kwargs: Any,
    ) -> None:
        """Adapters beside each block's attention and MLP.

        Args:
            backbone: One of timm's pretrained vision transformers.
            pretrained: False leaves the backbone as it is built.
            width: The adapters' inner width.
            tau: Weight of the log prior in the loss; 0 is plain ERM.
            least_epoch: An epoch goes through a small set as often as it takes to draw about so many images.
            arithmetic: That of `frozen`'s model, if the run keeps it. Adapters always run in float32.
        """
        super().__init__(backbone=backbone, pretrained=pretrained, **kwargs)
        require(width >= 1 and least_epoch >= 0, "model.width must be positive, and model.least_epoch not negative")
        require(not (self.mirror or self.start_from), "adapt takes neither model.mirror nor model.start_from")
        self.width = width
        self.least_epoch = least_epoch
        # In a tuple, so that it is no part of this module, and no checkpoint holds it.
        network = {"pretrained": pretrained, "backbone_args": self.backbone_args, "arithmetic": arithmetic}
        self._rival = (Frozen(backbone, self.image_size, tau, **network),)  # type: ignore[arg-type]
        self.probe = {**self.rival.probe, "adapted": True}
        self._is_complete = False

    @property
    def rival(self) -> Frozen:
        """What `frozen` would be on the same data."""
        return self._rival[0]

    def preprocessing_at(self, size: int | None) -> Preprocessing:
        return self.rival.preprocessing_at(size or (SMALL_SIZE if "dinov2" in self.backbone else None))

    def architecture(self, num_classes: int, size: int) -> Architecture:
        usual = super().architecture(num_classes, size)
        return replace(usual, feature_length=self.probe["length"], whitened=True, adapters=self.width)

    def build(self, counts: np.ndarray) -> None:
        self.classifier.head.linear.bias.requires_grad_(False).zero_()

    def check_trainer(self, trainer: Trainer, batch_size: int) -> None:
        super().check_trainer(trainer, batch_size)
        self.rival.check_trainer(trainer, batch_size)

    @property
    def _workers(self) -> int:
        return self.trainer.datamodule.workers_for(self.trainer.num_devices)  # type: ignore[attr-defined]

    def _rivals_outputs(self) -> Embedded:
        """Return what the backbone gives without adapters. Asking again costs little, as features are cached."""
        rival, device = self.rival, self.trainer.strategy.root_device
        if not hasattr(rival, "classifier"):
            bits = self.preprocessing.bits
            preprocessing = replace(rival.preprocessing_at(self.image_size), bits=bits)
            with torch.random.fork_rng([]):
                torch.manual_seed(self.seed)  # for a backbone that is not pretrained
                rival.meet(replace(self.splits, preprocessing=preprocessing), 0)
        rival.classifier.to(device)
        return rival.embed_training_set(self._workers)

    def before_steps(self) -> None:
        """Keep the fold with the most classes from the adapters, unless there is a `val`, or a resumed run has."""
        if self.splits.val or self.splits.folds is not None:
            return
        clock = clock_of(self.trainer)
        with clock.running() if clock else nullcontext():
            train = self._rivals_outputs()
        folds = folds_of(train)
        numbers = np.setdiff1d(folds, [ALWAYS_TRAINED])
        require(len(numbers), "data.train has too few different images to hold some out; add data.val")
        held = max(numbers, key=lambda fold: len(np.unique(train.labels[folds == fold])))
        self.splits = replace(self.splits, folds=np.where(folds == held, 0, ALWAYS_TRAINED))
        self.recorder.cached_images = train.cached

    @property
    def _is_learnt(self) -> np.ndarray:
        """A mask of the training images that the adapters see."""
        folds = self.splits.folds
        return np.ones(len(self.splits.train), dtype=bool) if folds is None else folds == ALWAYS_TRAINED

    def _epoch(self) -> ImageSet:
        """Return an epoch's images. A class's share goes by the root of its size, so that few steps reach rare ones."""
        rows = np.flatnonzero(self._is_learnt)
        labels = self.splits.train.labels[rows]
        sizes = np.bincount(labels)[labels]
        repeats = np.sqrt(sizes.max() / sizes)
        repeats *= max(self.least_epoch / repeats.sum(), 1)
        return self.splits.train.take(np.repeat(rows, repeats.round().astype(int)))

    def feed(self) -> Feed:
        return replace(super().feed(), splits=replace(self.splits, train=self._epoch()))

    def on_fit_start(self) -> None:
        """Adjust the logits by the classes' shares in an epoch, which are not those in the training set."""
        super().on_fit_start()
        self.log_prior.copy_(log_prior_of(torch.as_tensor(self._epoch().labels), self.splits.num_classes))

    def begin_stage(self, index: int) -> None:
        """Let the head see the last layer alone, and start it at the class means."""
        model, learnt = self.classifier, self.splits.train.take(self._is_learnt)
        sample = embedded_by(model, learnt.take(place_in_class(learnt.labels) < FOR_THE_START), self._workers)
        assert model.whitening is not None
        with evaluating(model, self.device):
            model.whitening.matrix[:, model.backbone.num_features :] = 0
            features = model.whitening(sample.backbone_output)
            sums = features.new_zeros(model.num_classes, features.shape[1])
            model.head.linear.weight.copy_(F.normalize(sums.index_add_(0, torch.as_tensor(sample.labels), features)))

    def loss(self, batch: Batch) -> Tensor:
        logits = F.linear(self.embed(batch)[0], F.normalize(self.classifier.head.linear.weight))
        return adjusted_cross_entropy(logits, batch.labels, self.log_prior, self.probe["tau"])

    def complete(self) -> None:
        """Fit the final head, with the adapters or without them, whichever classifies the held-out images better."""
        if self._is_complete:
            return
        self._is_complete, clock = True, clock_of(self.trainer)
        with clock.running() if clock else nullcontext():
            train, plain = embedded_by(self.classifier, self.splits.train, self._workers), self._rivals_outputs()
            ours, theirs = self._merit(self.classifier, train), self._merit(self.rival.classifier, plain)
            found = f"The held-out images' Brier score is {ours:.3f} with the adapters and {theirs:.3f} without them"
            if theirs <= ours:
                note(f"{found}, so this run keeps the model of `frozen`.")
                self.classifier, self.probe, train = self.rival.classifier, self.rival.probe, plain
                self.splits = replace(self.splits, folds=folds_of(plain))
            else:
                note(f"{found}, so the adapters stay.")
            set_top(self.classifier, train, self.probe)

    def _merit(self, model: Classifier, train: Embedded) -> float:
        """Return the Brier score of the held-out images, with every class counting alike. Lower is better."""
        val, is_learnt = self.splits.val, self._is_learnt
        held = embedded_by(model, val, self._workers) if val else train.take(~is_learnt)
        top = fit_top(train.take(is_learnt), model.num_classes, self.probe, self.device)
        errors = top.logits(top.seen(held).features).softmax(1).cpu().numpy()
        errors[np.arange(len(held)), held.labels] -= 1
        return float(np.average(np.square(errors).sum(1), weights=1 / np.bincount(held.labels)[held.labels]))
