"""AdaptOD's training half (Miao et al., 2024): the head of a trained model is tuned on normalised energies."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.data.loading.loaders import Batch
from ltood.methods.base import ExposedMethod
from ltood.methods.losses import adjusted_cross_entropy, full_precision
from ltood.methods.stages import Stage


@full_precision
def dual_normalised_energy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the second stage's loss. `logits` has a row for each label, then one for each auxiliary image."""
    count = len(labels)
    classes = logits.shape[1]
    known, aux = logits.softmax(0).tensor_split([count])
    loss = F.cross_entropy(logits[:count], labels)
    loss = loss + (1 - known.sum(0)).relu().square().mean() + (classes / count - known.sum(1)).relu().square().mean()
    return loss + aux.sum(0).square().mean() + aux.sum(1).square().mean() if len(aux) else loss


class AdaptOD(ExposedMethod):
    name = "adaptod"
    revision = 2  # 1 had plain energy as its own score

    def __init__(self, stage2_share: float = 20 / 220, stage2_lr_factor: float = 0.01, **kwargs: Any) -> None:
        """PC-ERM gives the starting model, for which the source has no recipe; its cost is included.

        Args:
            stage2_share: Share of the steps that tune the head.
            stage2_lr_factor: Their constant learning rate, over the first stage's peak.
        """
        super().__init__(**kwargs)
        needs = self.exposed(views=1, outliers=2)
        self.stage2 = Stage(
            stage2_share, needs, stage2_lr_factor, schedule="constant", trains="head", frozen_statistics=True
        )

    def build(self, counts: np.ndarray) -> None:
        self.own_detector = "class_energy" if self.revision > 1 else "energy"

    def stages(self) -> list[Stage]:
        return [Stage(1 - self.stage2.share), self.stage2]

    def loss(self, batch: Batch) -> Tensor:
        features, aux = self.embed(batch)
        logits = self.classifier.head(features if aux is None else torch.cat([features, aux]))
        if self.stage_index == 0:
            return adjusted_cross_entropy(logits, batch.labels, self.log_prior)
        return dual_normalised_energy_loss(logits, batch.labels)
