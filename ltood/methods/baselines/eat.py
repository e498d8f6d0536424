"""EAT (Wei et al., 2024): three heads with abstention columns, and tail images pasted onto others."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.data.loading.augment import random_boxes
from ltood.data.loading.loaders import Batch
from ltood.methods.base import ExposedMethod
from ltood.methods.losses import draw_from, full_precision, masked_mean
from ltood.methods.stages import Stage

WEIGHT = 0.05  # of the pasted images and of the outliers
ABSTENTION_COUNT = 10_000  # what each abstention column counts as in the second stage's prior


def _summed_over_heads(logits: Tensor, columns: Tensor) -> Tensor:
    """Return the cross-entropy (N,) of logits (N, heads, columns) with targets (N,) or (N, heads)."""
    targets = columns.reshape(len(logits), -1).expand(logits.shape[:2])
    return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none").sum(1)


@full_precision
def eat_loss(
    logits: Tensor, labels: Tensor, pasted: Tensor, pasted_labels: Tensor, usable: Tensor, aux: Tensor, abstain: int
) -> Tensor:
    """Return the loss of the first stage. `usable` masks the pasted images; `aux` may have no rows."""
    loss = _summed_over_heads(logits, labels + abstain).mean()
    loss = loss + WEIGHT * masked_mean(_summed_over_heads(pasted, pasted_labels + abstain), usable)
    if len(aux):
        loss = loss + WEIGHT * _summed_over_heads(aux, aux[:, :, :abstain].argmax(2)).mean()
    return loss


@full_precision
def eat_balancing_loss(logits: Tensor, targets: Tensor, log_prior: Tensor) -> Tensor:
    """Return the loss of the second stage: logit adjustment over the last columns, as many as the prior has."""
    return _summed_over_heads(logits[:, :, -len(log_prior) :] + log_prior, targets).mean()


def paste(backgrounds: Tensor, foregrounds: Tensor) -> Tensor:
    sides = torch.rand(len(backgrounds), device=backgrounds.device).sqrt()
    return torch.where(random_boxes(backgrounds, sides), foregrounds, backgrounds)


class EAT(ExposedMethod):
    name = "eat"
    head = "abstaining"
    own_detector = "native"
    revision = 2  # 1 predicted from the mean logits, and divided the classes of large images as those of small ones
    stage2_prior: Tensor

    def __init__(
        self, abstain: int | None = None, stage2_share: float = 10 / 190, stage2_lr_factor: float = 0.5, **kwargs: Any
    ) -> None:
        """Abstention classes and context-rich tail augmentation.

        Args:
            abstain: Abstention columns a head; by default 3 for up to 10 classes, else 30.
            stage2_share: Share of the steps that tune the heads with logit adjustment.
            stage2_lr_factor: Their learning rate, over the first stage's.
        """
        super().__init__(**kwargs)
        self.abstain = abstain
        self.stage2 = Stage(stage2_share, lr_factor=stage2_lr_factor, trains="head")

    def head_args(self, num_classes: int) -> dict[str, object]:
        return {"abstain": self.abstain or (3 if num_classes <= 10 else 30), "voting": True}

    def build(self, counts: np.ndarray) -> None:
        # On large images the source halves the classes, and leaves the abstention columns out of the second stage.
        is_small = self.preprocessing.size <= 64
        head_end, tail_start = (0.4, 0.6) if is_small or self.revision == 1 else (0.5, 0.5)
        self.head_end = head_end * len(counts)
        self.tail_start = tail_start * len(counts)
        self.head_share = counts[self.class_rank.cpu().numpy() < self.head_end].sum() / counts.sum()
        extra = [ABSTENTION_COUNT] * cast(int, self.classifier.head.abstain) if is_small else []
        sizes = torch.tensor([*extra, *counts.clip(min=1)], dtype=torch.float32)
        self.register_buffer("stage2_prior", (sizes / sizes.sum()).log(), persistent=False)

    def stages(self) -> list[Stage]:
        return [Stage(1 - self.stage2.share, self.exposed(views=2, outliers=1)), self.stage2]

    def loss(self, batch: Batch) -> Tensor:
        head = self.classifier.head
        if self.stage_index == 1:
            offset = len(self.stage2_prior) - len(self.log_prior)
            return eat_balancing_loss(head(self.embed(batch)[0]), batch.labels + offset, self.stage2_prior)
        labels = batch.labels.repeat(2)
        x = self.augmented(torch.cat(batch.views if batch.aux is None else [*batch.views, batch.aux]), batch)
        known = x[: len(labels)]
        aux = x[len(labels) :]
        rank = self.class_rank[labels]
        is_head = rank < self.head_end
        is_tail = rank >= self.tail_start
        # As many pairs as an average batch gives, so that the shapes never depend on the data.
        behind = draw_from(is_head, max(round(self.head_share * len(labels)), 1))
        front = draw_from(is_tail, len(behind) + len(aux))
        usable = is_tail[front] & F.pad(is_head[behind], (0, len(aux)), value=True)
        pasted = paste(torch.cat([known[behind], aux]), known[front])
        logits = head(self.classifier.embed(torch.cat([x, pasted]))).split([len(known), len(aux), len(pasted)])
        return eat_loss(logits[0], labels, logits[2], labels[front], usable, logits[1], cast(int, head.abstain))
