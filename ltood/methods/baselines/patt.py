"""PATT (He et al., 2025): contrast with a von Mises-Fisher model of each class, and feature calibration."""

import math
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.data.loading.augment import Augment
from ltood.data.loading.loaders import Batch
from ltood.methods.base import ExposedMethod
from ltood.methods.losses import adjusted_cross_entropy, full_precision, uniformity
from ltood.methods.stages import Stage, Timetable
from ltood.models.heads import CalibratedHead, in_float64
from ltood.runtime import processes

TEMPERATURE = 0.1
MAX_KAPPA = 1e5
CALIBRATION_SHARE = 0.05  # the calibration is gathered over this last part of the steps


def log_bessel_ratio(kappa_squared: Tensor, order: float) -> Tensor:
    """Return `log I_order(kappa) - order log(kappa)` by Debye's uniform expansion, which needs no SciPy."""
    s = (1 + kappa_squared / order**2).sqrt()
    t = 1 / s
    series = 1 + (3 * t - 5 * t**3) / (24 * order) + (81 * t**2 - 462 * t**4 + 385 * t**6) / (1152 * order**2)
    return order * (s - (order * (1 + s)).log()) - 0.5 * (2 * math.pi * order * s).log() + series.log()


@full_precision
def isac_loss(features: Tensor, labels: Tensor, class_means: Tensor, log_prior: Tensor) -> Tensor:
    """Return the implicit semantic augmentation contrast, in float64, as it subtracts two numbers near 1e5."""
    f, means, width = in_float64(features) / TEMPERATURE, in_float64(class_means), features.shape[1]
    radius = means.norm(dim=1)
    kappa = width * radius / (1 - radius**2)
    kappa = torch.where((kappa > MAX_KAPPA) | (kappa < 0), MAX_KAPPA, kappa)
    moved = kappa**2 + 2 * kappa * (f @ F.normalize(means).T) + f.square().sum(1, keepdim=True)
    logits = log_bessel_ratio(moved.clamp(min=0), width / 2 - 1) - log_bessel_ratio(kappa**2, width / 2 - 1)
    loss = adjusted_cross_entropy(logits, labels.to(f.device), log_prior.to(f.device))
    return loss.to(features.dtype).to(features.device)


def calibration(weight: Tensor, log_prior: Tensor, known: Tensor, aux: Tensor) -> Tensor:
    """Return each feature's weight in [0, 2]. `known` and `aux` are (K, d + 1): feature sums by class, then counts."""
    scaled = weight / log_prior.exp()[:, None]
    seen = known[:, -1:]
    importance = (known[:, :-1] / seen.clamp(min=1) * scaled).sum(0) / (seen > 0).sum()  # every class alike
    importance = importance - (aux[:, :-1] * scaled).sum(0) / aux[:, -1].sum().clamp(min=1)
    return 2 * (importance - importance.min()) / (importance.max() - importance.min()).clamp(min=1e-12)


class PATT(ExposedMethod):
    name = "patt"
    head = "calibrated"
    own_detector = "native"
    revision = 2  # 1 calibrated only the score, and shifted and cut the first view at any size
    sums: Tensor

    def __init__(self, logit_weight: float = 0.5, aux_weight: float = 0.1, epsilon: float = 0.9, **kwargs: Any) -> None:
        """Prioritising attention to the tail.

        Args:
            logit_weight: Weight of the classifier's logit-adjusted loss.
            aux_weight: Weight of the outlier term.
            epsilon: Temperature of the classifier's logits.
        """
        super().__init__(**kwargs)
        self.logit_weight = logit_weight
        self.aux_weight = aux_weight
        self.epsilon = epsilon
        self.contrast_views = replace(self.augment, crop="resized")

    def head_args(self, num_classes: int) -> dict[str, object]:
        return {"in_logits": True}

    def build(self, counts: np.ndarray) -> None:
        view = Augment("pad" if self.revision == 1 else "none", flip=self.augment.flip, trivial=0.4)
        has_cutout = self.preprocessing.size <= 64 or self.revision == 1
        self.first_view = replace(view, cutout=0.5) if has_cutout else replace(view, jitter=1.0)
        # Of the contrastive views since the start; then, for the calibration, of first views and of outliers.
        self.register_buffer("sums", torch.zeros(3, len(counts), self.classifier.head.width + 1))

    def stages(self) -> list[Stage]:
        return [Stage(needs=self.exposed(views=3, outliers=2))]

    def last_stage_start(self, timetable: Timetable) -> int:
        """The calibration is PATT's second half, though it shares its steps with the training."""
        return math.ceil(timetable.steps - max(CALIBRATION_SHARE * timetable.steps, 1))

    def loss(self, batch: Batch) -> Tensor:
        head = self.classifier.head
        labels = batch.labels
        count = len(batch.labels)
        parts = [
            self.augmented(batch.views[0], batch, self.first_view),
            self.augmented(torch.cat(batch.views[1:]), batch, self.contrast_views),
            *([] if batch.aux is None else [self.augmented(batch.aux, batch)]),
        ]
        first, contrasted, aux = self.classifier.embed(torch.cat(parts)).tensor_split([count, 3 * count])
        aux_logits = head(aux)
        self._gather([(contrasted, labels.repeat(2)), (first, labels), (aux, aux_logits.argmax(1))])
        means = self.sums[0, :, :-1] / self.sums[0, :, -1:].clamp(min=1)
        loss = isac_loss(contrasted, labels.repeat(2), means, self.log_prior)
        loss = loss + self.logit_weight * adjusted_cross_entropy(head(first) / self.epsilon, labels, self.log_prior)
        return loss + self.aux_weight * uniformity(aux_logits) if len(aux) else loss

    @torch.no_grad()
    def _gather(self, groups: list[tuple[Tensor, Tensor]]) -> None:
        new = torch.zeros_like(self.sums)
        for total, (features, labels) in zip(new, groups if self.is_in_last_stage else groups[:1], strict=False):
            total.index_add_(0, labels, F.pad(features.float(), (0, 1), value=1))
        if processes.rank_and_size()[1] > 1:
            torch.distributed.all_reduce(new)  # Lightning's `reduce` has a barrier, which would stall the host
        self.sums += new
        if self.is_in_last_stage:
            head = cast(CalibratedHead, self.classifier.head)
            head.calibration.copy_(calibration(head.linear.weight, self.log_prior, self.sums[1], self.sums[2]))
