"""COCL (Miao et al., 2024): an outlier class, prototypes for the tail, and a margin for the head."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ltood.data.loading.loaders import Batch
from ltood.methods.base import ExposedMethod
from ltood.methods.losses import draw_from, full_precision, masked_mean
from ltood.methods.stages import Stage

TEMPERATURE = 0.07


def _unit_halves(x: Tensor) -> Tensor:
    return torch.cat([F.normalize(half) for half in x.chunk(2, dim=1)], 1)


@full_precision
def tail_prototype_loss(features: Tensor, tail_index: Tensor, prototypes: Tensor, aux: Tensor | None) -> Tensor:
    """A tail image picks its prototype out of all prototypes and outliers. Other images have a negative index."""
    keys = prototypes if aux is None else torch.cat([prototypes, aux])
    logits = _unit_halves(features) @ _unit_halves(keys).T / TEMPERATURE
    return masked_mean(F.cross_entropy(logits, tail_index.clamp(min=0), reduction="none"), tail_index >= 0)


@full_precision
def head_margin_loss(aux: Tensor, negatives: Tensor, usable: Tensor) -> Tensor:
    """Each outlier is nearer, by 1, to the farthest other outlier than to its head image in `negatives`."""
    farthest = aux.index_select(0, torch.cdist(aux.detach(), aux.detach()).argmax(1))
    return masked_mean(F.triplet_margin_loss(aux, farthest, negatives, reduction="none"), usable)


class COCL(ExposedMethod):
    name = "cocl"
    head = "outlier_class"
    own_detector = "native"
    revision = 2  # 1 had no calibration

    def __init__(
        self, aux_weight: float = 0.05, tail_weight: float = 0.05, head_weight: float = 0.1, **kwargs: Any
    ) -> None:
        """Calibrated outlier class learning.

        Args:
            aux_weight: Weight of the outlier class's cross-entropy.
            tail_weight: Weight of the prototype term.
            head_weight: Weight of the margin term.
        """
        super().__init__(**kwargs)
        self.aux_weight = aux_weight
        self.tail_weight = tail_weight
        self.head_weight = head_weight

    def head_args(self, num_classes: int) -> dict[str, object]:
        return {"calibrated": True}

    def build(self, counts: np.ndarray) -> None:
        width = self.classifier.head.width
        self.first_tail = round(0.6 * len(counts))
        self.prototypes = nn.Parameter((torch.rand(len(counts) - self.first_tail, width) * 2 - 1) / width**0.5)

    def stages(self) -> list[Stage]:
        return [Stage(needs=self.exposed(views=1, outliers=2))]

    def loss(self, batch: Batch) -> Tensor:
        features, aux = self.embed(batch)
        head = self.classifier.head
        rank = self.class_rank[batch.labels]
        loss = F.cross_entropy(head(features), batch.labels)
        loss = loss + self.tail_weight * tail_prototype_loss(features, rank - self.first_tail, self.prototypes, aux)
        if aux is None:
            return loss
        is_head = rank <= round(0.4 * head.classes)
        chosen = draw_from(is_head, len(aux))
        loss = loss + self.aux_weight * F.cross_entropy(head(aux), rank.new_full((len(aux),), head.classes))
        return loss + self.head_weight * head_margin_loss(aux, features.index_select(0, chosen), is_head[chosen])
