"""AdaSCALE-A: `scale` with a percentile of each image's own (Regmi, 2025), in OpenOOD's form."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ltood.detectors.base import ImageDetector
from ltood.detectors.errors import need
from ltood.detectors.linalg import energy
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.perturbation import with_gradients
from ltood.errors import require

REFERENCE_IMAGES = 2000  # at most this many training images give the distribution of Q
PIXEL_SHARE = 0.05
STEP = 0.5  # in the normalised input


@register_detector
class AdaScale(ImageDetector):
    """The energy of `h exp(r)`, with `r` the sum of `relu(h)` over the sum of its entries above a percentile.

    The 5% of the input with the smallest gradient of the top logit is moved along it, which gives the features `h'`.
    `Q` is the sum of `relu(h')` at the top 5% of `h`, plus `shift_weight` times that of `|h - h'|` at the top 1%. The
    percentile falls from `high` to `low` as `Q` rises through its distribution on known images. Those are training
    images here, where OpenOOD takes validation images, as ltood keeps these for the threshold.
    """

    name = "adascale"
    sweep = {"low": (60, 75), "high": (85, 95)}
    low: float = 75
    high: float = 85
    shift_weight: float = 10

    def check(self) -> None:
        require(0 <= self.low <= self.high <= 100, "low cannot be above high, and both run from 0 to 100")

    def learn_images(self, model: Any, batches: Iterable[Tensor], labels: Tensor) -> None:
        weight, bias = model.head.affine()
        need(weight is not None, "it needs a linear head (weight and bias)")
        self.head_weight = weight.detach().clone()
        self.head_bias = bias.detach().clone()
        stride = math.ceil(len(labels) / REFERENCE_IMAGES)
        found = [self._run(model, images[::stride])[1] for images in batches]
        self.reference = torch.cat(found).sort().values

    def _run(self, model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        """The features and Q."""
        with with_gradients(images) as x:
            output = model(x)
            [gradient] = torch.autograd.grad(output.logits.amax(1).sum(), x)
        h = output.features.detach()
        flat = gradient.flatten(1)
        quiet = flat.abs().topk(int(PIXEL_SHARE * flat.shape[1]), largest=False).indices
        step = torch.zeros_like(flat).scatter(1, quiet, flat.gather(1, quiet).sign()).reshape(x.shape)
        moved = model.embed(x.detach() + STEP * model.std * step)
        top = h.topk(max(h.shape[1] // 20, 1)).indices
        shift = (h - moved).abs().gather(1, top[:, : max(h.shape[1] // 100, 1)])
        return h, moved.relu().gather(1, top).sum(1) + self.shift_weight * shift.sum(1)

    @torch.no_grad()
    def score_images(self, model: Any, images: Tensor) -> Tensor:
        h, q = self._run(model, images)
        rank = torch.searchsorted(self.reference, q, right=True).double() / len(self.reference)
        percentile = self.high - rank * (self.high - self.low)
        kept = (h.shape[1] - (h.shape[1] * percentile / 100).round().long()).clamp(min=1)
        sums = h.relu().sort(descending=True).values.double().cumsum(1)
        top = sums.gather(1, kept[:, None] - 1)
        factor = torch.where(top > 0, sums[:, -1:] / top, 1).exp()
        return energy((h @ self.head_weight.T) * factor + self.head_bias)
