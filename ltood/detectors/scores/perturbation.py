"""Scores after a small step of the input along a gradient."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.detectors.base import ImageDetector
from ltood.detectors.linalg import energy
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.logits import max_softmax
from ltood.detectors.training import NotApplicable, need
from ltood.errors import require

if TYPE_CHECKING:
    from ltood.models.classifier import Classifier

REFERENCE_IMAGES = 2000  # at most this many training images give `adascale` the distribution of Q
PIXEL_SHARE = 0.05
STEP = 0.5  # in the normalised input


@contextmanager
def with_gradients(images: Tensor) -> Iterator[Tensor]:
    """Give uint8 images as floats in [0, 1] that take gradients."""
    # Lightning evaluates in inference mode, where enable_grad alone does not help.
    with torch.inference_mode(False), torch.enable_grad():
        yield (images.clone().float() / 255).requires_grad_()


def ascend(objective: Callable[[Tensor], Tensor], images: Tensor, eps: float) -> Tensor:
    """Move pixels in [0, 1] by `eps`, which is `eps / std` after normalisation. Nothing is clipped."""
    with with_gradients(images) as x:
        if eps == 0:
            return x.detach()
        [gradient] = torch.autograd.grad(objective(x).sum(), x)
    return x.detach() + eps * gradient.sign()


@register_detector
class ODIN(ImageDetector):
    """`msp` at a high temperature, after a step towards the predicted class (Liang et al., 2018)."""

    name = "odin"
    sweep = {"temperature": (1.0, 10.0, 100.0, 1000.0), "eps": (0.0014, 0.0028)}
    temperature: float = 1000.0
    eps: float = 0.0014

    def check(self) -> None:
        require(self.temperature > 0 and self.eps >= 0, "temperature is positive, and eps not negative")

    @torch.no_grad()
    def score_images(self, model: "Classifier", images: Tensor) -> Tensor:
        def confidence(x: Tensor) -> Tensor:
            logits = model(x).logits.double() / self.temperature
            return -F.cross_entropy(logits, logits.argmax(1), reduction="none")

        return -max_softmax(model(ascend(confidence, images, self.eps)).logits.double() / self.temperature)


@register_detector
class GODIN(ImageDetector):
    """The top cosine of a Generalized ODIN head, after a step that raises it (Hsu et al., 2020)."""

    name = "godin"
    sweep = {"eps": (0.0, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)}
    eps: float = 0.0025

    def check(self) -> None:
        require(self.eps >= 0, "eps cannot be negative")

    def learn_images(self, model: "Classifier", batches: Iterable[Tensor], labels: Tensor) -> None:
        need(hasattr(model.head, "cosines"), "it needs a model that was trained with the godin method")

    @torch.no_grad()
    def score_images(self, model: "Classifier", images: Tensor) -> Tensor:
        def top_cosine(x: Tensor) -> Tensor:
            return model.head.cosines(model.embed(x)).amax(1)  # type: ignore[operator]

        return -top_cosine(ascend(top_cosine, images, self.eps)).double()


@register_detector
class AdaScale(ImageDetector):
    """AdaSCALE-A: `scale` with a percentile of each image's own (Regmi, 2025), in OpenOOD's form.

    It is the energy of `h exp(r)`, with `r` the sum of `relu(h)` over the sum of its entries above a percentile.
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

    def learn_images(self, model: "Classifier", batches: Iterable[Tensor], labels: Tensor) -> None:
        weight, bias = model.head.affine()
        if weight is None or bias is None:
            raise NotApplicable("it needs a linear head (weight and bias)")
        self.head_weight = weight.detach().clone()
        self.head_bias = bias.detach().clone()
        stride = math.ceil(len(labels) / REFERENCE_IMAGES)
        found = [self._run(model, images[::stride])[1] for images in batches]
        self.reference = torch.cat(found).sort().values

    def _run(self, model: "Classifier", images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and Q."""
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
    def score_images(self, model: "Classifier", images: Tensor) -> Tensor:
        h, q = self._run(model, images)
        rank = torch.searchsorted(self.reference, q, right=True).double() / len(self.reference)
        percentile = self.high - rank * (self.high - self.low)
        kept = (h.shape[1] - (h.shape[1] * percentile / 100).round().long()).clamp(min=1)
        sums = h.relu().sort(descending=True).values.double().cumsum(1)
        top = sums.gather(1, kept[:, None] - 1)
        factor = torch.where(top > 0, sums[:, -1:] / top, 1).exp()
        return energy((h @ self.head_weight.T) * factor + self.head_bias)
