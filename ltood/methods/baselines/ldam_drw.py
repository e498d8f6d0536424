"""LDAM-DRW (Cao et al., 2019): a wider margin for a rarer class, and class weights late in the training."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.methods import Batch, Method, full_precision

BETA = 0.9999  # a class of n images counts as (1 - BETA**n) / (1 - BETA)


@full_precision
def ldam_loss(logits: Tensor, labels: Tensor, margins: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted cross-entropy, with each image's own logit lowered by its class's margin."""
    return F.cross_entropy(logits.scatter_add(1, labels[:, None], -margins[labels, None]), labels, weights)


class LDAMDRW(Method):
    name = "ldam_drw"
    head = "scaled_cosine"
    margins: Tensor
    weights: Tensor

    def __init__(self, max_margin: float = 0.5, reweight_from: float = 0.8, **kwargs: Any) -> None:
        """Label-distribution-aware margins with deferred reweighting.

        Args:
            max_margin: The margin of the rarest class, on the cosine.
            reweight_from: Share of the steps after which the classes are weighted.
        """
        super().__init__(**kwargs)
        self.max_margin = max_margin
        self.reweight_from = reweight_from

    def build(self, counts: np.ndarray) -> None:
        sizes = counts.clip(min=1)
        margins = cast(float, self.classifier.head.scale) * self.max_margin * (counts[counts > 0].min() / sizes) ** 0.25
        self.register_buffer("margins", torch.tensor(margins).float(), persistent=False)
        self.register_buffer("weights", torch.tensor((1 - BETA) / (1 - BETA**sizes)).float(), persistent=False)

    def loss(self, batch: Batch) -> Tensor:
        weights = torch.where(self.share_done >= self.reweight_from, self.weights, 1)
        return ldam_loss(self.classifier.head(self.embed(batch)[0]), batch.labels, self.margins, weights)
