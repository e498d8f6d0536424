"""RotMix, ltood's own method: PC-ERM with rotated images as further classes, and with CutMix.

The rotations follow Lee et al. (2020), "Self-supervised label augmentation via input transformations", and CutMix is
Yun et al.'s (2019).
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ltood.data.loading.augment import random_boxes
from ltood.data.loading.loaders import Batch
from ltood.errors import require
from ltood.methods.losses import adjusted_cross_entropy
from ltood.methods.pc_erm import PCERM
from ltood.models.heads import TURNS


def cut_and_mix(images: Tensor, targets: Tensor, chance: float) -> tuple[Tensor, Tensor]:
    """With that chance, an image takes a box of the one before it, and that share of its target (N, K)."""
    draw = torch.rand(2, len(images), device=images.device)
    boxes = random_boxes(images, draw[0].sqrt() * (draw[1] < chance))
    shares = boxes.flatten(1).mean(1, keepdim=True, dtype=targets.dtype)
    return torch.where(boxes, images.roll(1, 0), images), targets.lerp(targets.roll(1, 0), shares)


def rotate(images: Tensor, targets: Tensor, chance: float) -> tuple[Tensor, Tensor]:
    """With that chance, an image gets 1 to 3 quarter turns. Its target moves to that block of (N, 4 K)."""
    count, device = len(images), images.device
    turns = torch.randint(1, TURNS, (count, 1, 1, 1), device=device)
    turns = turns * (torch.rand(turns.shape, device=device) < chance)
    images = torch.where(turns % 2 == 1, images.rot90(1, (2, 3)), images)
    images = torch.where(turns >= 2, images.flip(2, 3), images)
    blocks = turns.view(count, 1, 1) == torch.arange(TURNS, device=device)[:, None]
    return images, (blocks * targets[:, None]).flatten(1)


class RotMix(PCERM):
    name = "rotmix"
    head = "rotated"

    def __init__(self, rotated: float = 0.15, mixed: float = 0.25, mix_until: float = 0.9, **kwargs: Any) -> None:
        """Rotation classes and CutMix, under logit adjustment.

        Args:
            rotated: Share of the images that are rotated by 90, 180 or 270 degrees.
            mixed: Share of the images that get a box of another one.
            mix_until: Share of the steps after which no image is mixed.
        """
        super().__init__(**kwargs)
        for option, share in (("rotated", rotated), ("mixed", mixed), ("mix_until", mix_until)):
            require(0 <= share <= 1, f"model.{option} is a share, from 0 to 1")
        require(rotated < 1, "model.rotated must be below 1, or the classes themselves are never seen")
        self.rotated = rotated
        self.mixed = mixed
        self.mix_until = mix_until

    @property
    def title(self) -> str:
        return self.name

    @property
    def is_mixing(self) -> bool:
        is_early = self.timetable is None or self.global_step < self.mix_until * self.timetable.steps
        return self.mixed > 0 and is_early

    def phase(self) -> Hashable:
        return super().phase(), self.is_mixing

    def loss(self, batch: Batch) -> Tensor:
        images = self.augmented(batch.views[0], batch)
        targets = (batch.labels[:, None] == torch.arange(len(self.log_prior), device=self.device)).float()
        if self.is_mixing:
            images, targets = cut_and_mix(images, targets, self.mixed)
        images, targets = rotate(images, targets, self.rotated)
        logits = self.classifier.head(self.classifier.embed(images))
        return adjusted_cross_entropy(logits, targets, self.log_prior.repeat(TURNS), self.tau, self.label_smoothing)
