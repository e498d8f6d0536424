"""GLMC (Du et al., 2023): mixup and CutMix of one pair must agree, while a reweighted head takes over."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ltood.methods import Batch, Method, Needs, Stage, random_boxes

PROJECTED = 128


class GLMC(Method):
    name = "glmc"
    weights: Tensor

    def __init__(self, label_weighting: float = 1.2, contrast_weight: float = 4.0, **kwargs: Any) -> None:
        """Global and local mixture consistency with cumulative learning.

        Args:
            label_weighting: A class of n images has a weight in proportion to 1 / n to this power.
            contrast_weight: Weight of the consistency term.
        """
        super().__init__(**kwargs)
        self.label_weighting = label_weighting
        self.contrast_weight = contrast_weight

    def build(self, counts: np.ndarray) -> None:
        self.plain_head = nn.Linear(self.classifier.head.width, len(counts))
        self.projection = nn.Linear(self.classifier.head.width, PROJECTED)
        self.prediction = nn.Linear(PROJECTED, PROJECTED)
        weights = (counts > 0) / counts.clip(min=1) ** self.label_weighting
        self.register_buffer("weights", torch.tensor(weights / weights[counts > 0].mean()).float(), persistent=False)

    def stages(self) -> list[Stage]:
        return [Stage(needs=Needs(views=2))]

    def loss(self, batch: Batch) -> Tensor:
        first, second = self.augmented(torch.cat(batch.views), batch).chunk(2)
        share = torch.rand((), device=self.device)  # what each image takes from the one before it
        boxes = random_boxes(second, share.sqrt().expand(len(second)))
        mixed = self.classifier.embed(first.lerp(first.roll(1, 0), share))
        cut = self.classifier.embed(torch.where(boxes, second.roll(1, 0), second))
        targets = (batch.labels[:, None] == torch.arange(len(self.weights), device=self.device)).float()
        return self.pair_loss(mixed, cut, targets.lerp(targets.roll(1, 0), share))

    def pair_loss(self, mixed: Tensor, cut: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of the features of both mixtures, which have the same targets (N, K)."""
        loss = torch.zeros((), device=self.device)
        for own, other in ((mixed, cut), (cut, mixed)):
            plain = F.cross_entropy(self.plain_head(own), targets)
            weighted = F.cross_entropy(self.classifier.head(own), targets * self.weights)
            agreement = F.cosine_similarity(self.prediction(self.projection(own)), self.projection(other).detach())
            loss = loss + plain.lerp(weighted, self.share_done**2) - self.contrast_weight * agreement.mean()
        return loss
