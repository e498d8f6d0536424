"""A frozen pretrained backbone with a PC-ERM head: one pass over the images, and no augmentation."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ltood.data.loading.loaders import Needs
from ltood.data.preprocessing import Preprocessing
from ltood.data.splitting.splits import Splits
from ltood.errors import require
from ltood.features.network import Network
from ltood.methods.base import Method
from ltood.methods.stages import Stage
from ltood.models.backbones import stock_preprocessing
from ltood.models.classifier import Architecture
from ltood.models.probe import probe_loss, probe_optimizer
from ltood.provenance import Provenance
from ltood.runtime.inference import evaluating

LARGEST_USUAL_SIZE = 384
SIZE_OF_LARGER_MODELS = 224  # DINOv2 names 518 pixels, which takes seven times as long


class Frozen(Method):
    """The training is one L-BFGS step on all the features, which come through the feature cache."""

    name = "frozen"
    holds_out = False  # the head is cheap to fit again, so evaluation cross-validates it instead

    def __init__(
        self,
        backbone: str = "vit_small_patch14_dinov2.lvd142m",
        image_size: int | None = None,
        tau: float = 1.0,
        decay: float = 1e-3,
        feature_length: float = 25.0,
        pretrained: bool = True,
        backbone_args: dict[str, Any] | None = None,
    ) -> None:
        """A linear head on a frozen backbone.

        Args:
            backbone: Any pretrained timm or transformers model.
            image_size: Pixels a side. By default the weights' own size, or 224 if that is over 384.
            tau: Weight of the log prior in the loss; 0 is plain ERM.
            decay: Weight of the head's squared weights in the loss.
            feature_length: Every feature vector is scaled to this length, so that `decay` suits any backbone.
            pretrained: False leaves the backbone as it is built, for a plug-in that loads its own weights.
            backbone_args: Passed on to the backbone.
        """
        super().__init__(backbone, image_size=image_size, pretrained=pretrained, backbone_args=backbone_args)
        own = ("backbone", "image_size", "tau", "decay", "feature_length", "pretrained", "backbone_args")
        for inherited in self.hparams.keys() - own:
            del self.hparams[inherited]
        require(decay > 0 and feature_length > 0, "model.decay and model.feature_length must be positive")
        self.tau = tau
        self.decay = decay
        self.feature_length = feature_length
        self._cached_images = 0

    def stages(self) -> list[Stage]:
        return [Stage(needs=Needs(views=0))]

    def input_preprocessing(self) -> Preprocessing:
        """The whole image is resized to a square, so that a wide or tall one keeps its edges."""
        stock = super().input_preprocessing()
        if self.image_size is None and stock.size > LARGEST_USUAL_SIZE:
            stock = stock_preprocessing(self.backbone, SIZE_OF_LARGER_MODELS)
        return replace(stock, resize=None, squash=True)

    def architecture(self, num_classes: int, size: int) -> Architecture:
        return replace(super().architecture(num_classes, size), feature_length=self.feature_length)

    def first_provenance(self, splits: Splits) -> Provenance:
        provenance = super().first_provenance(splits)
        source = provenance.source or f"the backbone {self.backbone}"
        return replace(provenance, source=source, probe={"tau": self.tau, "decay": self.decay})

    def current_provenance(self) -> Provenance:
        provenance = super().current_provenance()
        if provenance.cost and self._cached_images:
            return provenance.charged({**provenance.cost, "cached_images": self._cached_images})
        return provenance

    def build(self, counts: np.ndarray) -> None:
        self.classifier.backbone.requires_grad_(False)
        for parameter in self.classifier.head.parameters():
            nn.init.zeros_(parameter)

    def configure_optimizers(self) -> Any:
        self.plan()
        return probe_optimizer(self.classifier.head.parameters())

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer: Any = self.trainer
        network = Network(self.classifier, trainer.datamodule.workers_for(trainer.num_devices), caches=True)
        with evaluating(self.classifier, self.device):
            train = network.embed(self.splits.train, logits=False, everywhere=True)
        assert train is not None
        self._features = train.features.to(self.device)
        self._labels = torch.as_tensor(train.labels, device=self.device)
        self._cached_images = train.cached

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """L-BFGS calls this many times in a step. Every device has all the features, so they all agree."""
        head = self.classifier.head.linear
        offsets = self.tau * self.log_prior
        loss = probe_loss(head, self._features, self._labels, offsets, self.decay)
        self._loss_sum = loss.detach()
        self._loss_count = 1
        return loss
