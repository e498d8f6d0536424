"""Neuron activation coverage (Liu et al., 2024), in pytorch-ood's form."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ltood.detectors.base import ImageDetector
from ltood.detectors.errors import need
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.perturbation import with_gradients
from ltood.errors import require

BINS = 50
SMALLEST_STATE = 1e-6


@register_detector
class NAC(ImageDetector):
    """Minus the sum over layers of the mean over channels of `min(count / enough, 1)`.

    A channel's state is `sigmoid(alpha * mean over positions of (activation * gradient of KL(uniform, p)))`, and
    `count` is the number of training images whose state is in the same of 50 bins. `layers` names modules of the
    backbone, with "" for its features; by default they are the mid-level layer and the features.

    With too small an `alpha` all states share the two middle bins, and the score is reversed. So, left out, it is
    `steepness` over the median size of each layer's non-zero products.
    """

    name = "nac"
    sweep = {"steepness": (8.0, 16.0, 32.0), "enough": (5, 50)}
    replaces = {"alpha": "steepness"}
    alpha: float | None = None
    steepness: float = 16.0
    enough: int = 5
    layers: list[str] | None = None

    def check(self) -> None:
        require(self.alpha is None or self.alpha > 0, "alpha must be positive")
        require(self.steepness > 0 and self.enough >= 1, "steepness and enough must be positive")
        is_list = isinstance(self.layers, list | tuple) and self.layers
        require(self.layers is None or is_list, "layers must be a list of the names of the backbone's modules")

    def learn_images(self, model: Any, batches: Iterable[Tensor], labels: Tensor) -> None:
        self.derived["layers"] = list(self.layers or ([model.midlevel, ""] if model.midlevel else [""]))
        known = dict(model.backbone.named_modules())
        for layer in self.derived["layers"]:
            need(layer in known, f"the backbone has no layer '{layer}'")
        products = [self._products(model, images) for images in batches]
        sizes = torch.stack([_typical_size(torch.cat(layer)) for layer in zip(*products, strict=True)])
        self.alphas = torch.full_like(sizes, self.alpha) if self.alpha else self.steepness / sizes
        self.counts = sizes.new_zeros(BINS, sum(layer.shape[1] for layer in products[0]), dtype=torch.long)
        for bins in map(self._bins, products):
            self.counts.scatter_add_(0, bins, torch.ones_like(bins))

    def _products(self, model: Any, images: Tensor) -> list[Tensor]:
        """For each layer, the mean over positions of activation times gradient: (N, channels)."""
        activations: dict[str, Tensor] = {}

        def record(layer: str, module: nn.Module, inputs: Any, output: Any) -> None:
            activations[layer] = output[0] if isinstance(output, tuple) else output

        with with_gradients(images) as x, ExitStack() as hooks:
            for layer in self.derived["layers"]:
                hooks.enter_context(model.backbone.get_submodule(layer).register_forward_hook(partial(record, layer)))
            divergence = -model(x).logits.log_softmax(1).mean(1).sum()
            need(activations.keys() == set(self.derived["layers"]), "one of its layers is never run by the network")
            gradients = torch.autograd.grad(divergence, list(activations.values()))

        channels_last = getattr(model.backbone, "output_fmt", "NCHW") == "NHWC"
        products = []
        for activation, gradient in zip(activations.values(), gradients, strict=True):
            product = activation.detach() * gradient
            if product.ndim == 4 and not channels_last:
                product = product.movedim(1, -1)
            products.append(product.reshape(len(images), -1, product.shape[-1]).mean(1))
        return products

    def _bins(self, products: list[Tensor]) -> Tensor:
        """(N, the channels of all layers). The bins narrow geometrically towards the states 0 and 1."""
        states = torch.cat([alpha * layer for alpha, layer in zip(self.alphas, products, strict=True)], 1).sigmoid()
        lower = torch.logspace(math.log10(SMALLEST_STATE), math.log10(0.5), BINS // 2 + 1, device=states.device)
        return torch.bucketize(states, torch.cat([lower[1:], 1 - lower[1:-1].flip(0)]))

    @torch.no_grad()
    def score_images(self, model: Any, images: Tensor) -> Tensor:
        products = self._products(model, images)
        coverage = (self.counts.gather(0, self._bins(products)).double() / self.enough).clamp(max=1)
        by_layer = coverage.split([layer.shape[1] for layer in products], 1)
        return -torch.stack([layer.mean(1) for layer in by_layer]).sum(0)


def _typical_size(products: Tensor) -> Tensor:
    need(products.any(), "one of its layers has no gradient")
    return products[products != 0].abs().median()
