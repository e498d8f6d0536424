"""MiSLAS (Zhong et al., 2021): mixup, and then a rescaled head on balanced batches with label-aware smoothing."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.methods import Batch, Method, Needs, Stage, full_precision


@full_precision
def smoothed_loss(logits: Tensor, labels: Tensor, smoothing: Tensor) -> Tensor:
    """Return the cross-entropy with each class's own label smoothing."""
    plain = F.cross_entropy(logits, labels, reduction="none")
    return plain.lerp(-logits.log_softmax(1).mean(1), smoothing[labels]).mean()


class MiSLAS(Method):
    name = "mislas"
    head = "class_scaled"
    smoothing: Tensor

    def __init__(
        self,
        smooth_head: float = 0.4,
        smooth_tail: float = 0.1,
        shift_statistics: bool = True,
        stage2_share: float = 10 / 210,
        stage2_lr_factor: float = 0.2,
        **kwargs: Any,
    ) -> None:
        """Mixup shifted label-aware smoothing. The defaults are the authors' for CIFAR-100-LT.

        Args:
            smooth_head: The label smoothing of the largest class.
            smooth_tail: That of the smallest.
            shift_statistics: Whether BatchNorm's statistics follow the balanced batches.
            stage2_share: Share of the steps that tune the head.
            stage2_lr_factor: The linear layer's learning rate in them, over the first stage's and the scales'.
        """
        super().__init__(**kwargs)
        self.smooth_head = smooth_head
        self.smooth_tail = smooth_tail
        self.stage2 = Stage(
            stage2_share, Needs(by_class=True), stage2_lr_factor, "cosine", "head", not shift_statistics
        )

    def build(self, counts: np.ndarray) -> None:
        rise = np.sin(np.pi / 2 * (counts - counts.min()) / max(np.ptp(counts), 1))
        smoothing = self.smooth_tail + (self.smooth_head - self.smooth_tail) * rise
        self.register_buffer("smoothing", torch.tensor(smoothing).float(), persistent=False)

    def stages(self) -> list[Stage]:
        return [Stage(1 - self.stage2.share), self.stage2]

    def loss(self, batch: Batch) -> Tensor:
        head, labels = self.classifier.head, batch.labels
        images = self.augmented(batch.views[0], batch)
        if self.stage_index == 1:
            scale = cast(Tensor, head.scale)
            scale = scale.detach().lerp(scale, 1 / self.stage2.lr_factor)  # only its gradient is changed
            return smoothed_loss(scale * head.linear(self.classifier.embed(images)), labels, self.smoothing)
        share = torch.rand((), device=self.device)
        logits = head.linear(self.classifier.embed(images.lerp(images.roll(1, 0), share)))
        return F.cross_entropy(logits, labels).lerp(F.cross_entropy(logits, labels.roll(1)), share)
