"""BCL (Zhu et al., 2022): logit adjustment, and a contrastive term in which every class weighs the same."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ltood.methods import Batch, Method, Needs, Stage, adjusted_cross_entropy, full_precision


@full_precision
def balanced_contrast(projected: Tensor, labels: Tensor, centres: Tensor, temperature: float) -> Tensor:
    """Return a supervised contrastive loss, with each class's centre as one more member and each class averaged."""
    keys = F.normalize(torch.cat([projected, centres]))
    key_labels = torch.cat([labels, torch.arange(len(centres), device=labels.device)])
    others = ~torch.eye(len(labels), len(keys), dtype=torch.bool, device=labels.device)
    is_same = labels[:, None] == key_labels
    positives = is_same & others
    members = 1 + is_same.sum(0) - positives.long()  # of each key's class, less the anchor itself
    logits = keys[: len(labels)] @ keys.T / temperature
    total = (logits - members.log()).masked_fill(~others, -torch.inf).logsumexp(1)
    return (total - (logits * positives).sum(1) / positives.sum(1)).mean()


def _projection(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 128))


class BCL(Method):
    name = "bcl"
    head = "scaled_cosine"

    def __init__(
        self, logit_weight: float = 2.0, contrast_weight: float = 0.6, temperature: float = 0.1, **kwargs: Any
    ) -> None:
        """Balanced contrastive learning.

        Args:
            logit_weight: Weight of the classifier's logit-adjusted loss.
            contrast_weight: Weight of the contrastive term.
            temperature: Its temperature.
        """
        super().__init__(**kwargs)
        self.logit_weight = logit_weight
        self.contrast_weight = contrast_weight
        self.temperature = temperature
        self.contrast_views = replace(self.augment, crop="resized", trivial=0, jitter=0.8, greyscale=0.2, cutout=0)

    def build(self, counts: np.ndarray) -> None:
        self.project_features = _projection(self.classifier.head.width)
        self.project_weights = _projection(self.classifier.head.width)

    def stages(self) -> list[Stage]:
        return [Stage(needs=Needs(views=3))]

    def loss(self, batch: Batch) -> Tensor:
        head, labels, count = self.classifier.head, batch.labels, len(batch.labels)
        views = self.augmented(torch.cat(batch.views[1:]), batch, self.contrast_views)
        features = self.classifier.embed(torch.cat([self.augmented(batch.views[0], batch), views]))
        projected, centres = self.project_features(features)[count:], self.project_weights(head.linear.weight)
        loss = self.logit_weight * adjusted_cross_entropy(head(features[:count]), labels, self.log_prior)
        return loss + self.contrast_weight * balanced_contrast(projected, labels.repeat(2), centres, self.temperature)
