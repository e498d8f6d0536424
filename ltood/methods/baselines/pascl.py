"""PASCL (Wang et al., 2022): outlier exposure, a contrastive term for the tail, then a rebalancing stage."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ltood.data.loading.loaders import Batch
from ltood.methods.baselines.oe import OE
from ltood.methods.losses import EXCLUDED, adjusted_cross_entropy, full_precision, masked_mean
from ltood.methods.stages import Stage
from ltood.models.classifier import Architecture, Classifier


@full_precision
def partial_contrast(projected: Tensor, labels: Tensor, is_tail: Tensor, temperature: float) -> Tensor:
    """Tail images attract their class and repel other tail images and outliers; head images take no part.

    `projected` has a row for each label, then one for each auxiliary image.
    """
    p = F.normalize(projected)
    count = len(labels)
    takes_part = F.pad(is_tail, (0, len(p) - count), value=True)
    others = ~torch.eye(count, len(p), dtype=torch.bool, device=p.device)
    log_p = (p[:count] @ p.T / temperature).masked_fill(~(takes_part & others), EXCLUDED).log_softmax(1)
    positives = (labels[:, None] == labels) & others[:, :count]
    each = torch.where(positives, log_p[:, :count], 0).sum(1) / positives.sum(1).clamp(min=1)
    return masked_mean(-each, is_tail)


class PASCL(OE):
    name = "pascl"
    revision = 2  # 1 kept no first stage, and took its score from the final model

    def __init__(
        self,
        contrast_weight: float | None = None,
        temperature: float | None = None,
        stage2_share: float = 10 / 210,
        stage2_lr_factor: float = 0.5,
        **kwargs: Any,
    ) -> None:
        """Partial and asymmetric supervised contrastive learning.

        Args:
            contrast_weight: By default 0.02 on CIFAR-100's size (100 classes of small images), else 0.1.
            temperature: By default 0.2 there, else 0.07.
            stage2_share: Share of the steps that tune the norms and the head with logit adjustment.
            stage2_lr_factor: Their learning rate, over the first stage's.
        """
        super().__init__(**kwargs)
        self.given_weight = contrast_weight
        self.given_temperature = temperature
        self.stage2 = Stage(stage2_share, lr_factor=stage2_lr_factor, trains="norms_and_head")

    def architecture(self, num_classes: int, size: int) -> Architecture:
        return replace(super().architecture(num_classes, size), first_stage=True)

    def build(self, counts: np.ndarray) -> None:
        self.own_detector = "native" if self.classifier.first_stage else "msp"
        is_like_cifar100 = len(counts) == 100 and self.preprocessing.size <= 64
        weight, temperature = (0.02, 0.2) if is_like_cifar100 else (0.1, 0.07)
        self.contrast_weight = weight if self.given_weight is None else self.given_weight
        self.temperature = temperature if self.given_temperature is None else self.given_temperature
        width = self.classifier.head.width
        self.projection = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128))

    def stages(self) -> list[Stage]:
        return [Stage(1 - self.stage2.share, self.exposed(views=2, outliers=1)), self.stage2]

    def begin_stage(self, index: int) -> None:
        self._keep_first_stage()

    def on_train_batch_end(self, *_: object) -> None:
        if self.trainer.is_last_batch:  # an evaluation may follow
            self._keep_first_stage()

    def finished_classifier(self) -> Classifier:
        if self.trainer.state.fn == "fit":
            self._keep_first_stage()
        return super().finished_classifier()

    def _keep_first_stage(self) -> None:
        """Copy the network to the one that gives the score, unless the second stage has changed it."""
        model = self.classifier
        if model.first_stage and self.timetable and self.timetable.index_at(self.global_step - 1) <= 0:
            model.first_stage.backbone.load_state_dict(model.backbone.state_dict())
            model.first_stage.head.load_state_dict(model.head.state_dict())

    def loss(self, batch: Batch) -> Tensor:
        features, aux = self.embed(batch)
        if self.stage_index == 1:
            return adjusted_cross_entropy(self.classifier.head(features), batch.labels, self.log_prior)
        labels = batch.labels.repeat(2)
        is_tail = self.class_rank[labels] >= round(0.6 * len(self.class_rank))
        projected = self.projection(features if aux is None else torch.cat([features, aux]))
        contrast = partial_contrast(projected, labels, is_tail, self.temperature)
        return self.exposure_loss(features, labels, aux) + self.contrast_weight * contrast
