"""Scores after a small step of the input along a gradient."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.detectors.base import ImageDetector
from ltood.detectors.errors import need
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.logits import max_softmax
from ltood.errors import require


@contextmanager
def with_gradients(images: Tensor) -> Iterator[Tensor]:
    """uint8 images as floats in [0, 1] that take gradients."""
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
    def score_images(self, model: Any, images: Tensor) -> Tensor:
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

    def learn_images(self, model: Any, batches: Iterable[Tensor], labels: Tensor) -> None:
        need(hasattr(model.head, "cosines"), "it needs a model that was trained with the godin method")

    @torch.no_grad()
    def score_images(self, model: Any, images: Tensor) -> Tensor:
        def top_cosine(x: Tensor) -> Tensor:
            return model.head.cosines(model.embed(x)).amax(1)

        return -top_cosine(ascend(top_cosine, images, self.eps)).double()
