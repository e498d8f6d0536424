"""Scores from the activations of the network's inner layers."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ltood.detectors.base import ImageDetector
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.logits import max_softmax
from ltood.detectors.scores.perturbation import with_gradients
from ltood.detectors.training import need
from ltood.errors import require

if TYPE_CHECKING:
    from ltood.models.classifier import Classifier

HOLD_OUT = 10  # every tenth image of a class sets `gram`'s layer weights instead of its bounds
BINS = 50  # of a channel's states in `nac`
SMALLEST_STATE = 1e-6


def gram_rows(maps: Tensor, orders: int) -> Tensor:
    """Return the signed r-th roots (N, orders * C) of the row sums of `F^r (F^r)^T`, without forming that matrix."""
    rows = []
    group = max((1 << 18) // maps[0].numel(), 1) if maps.is_cpu else len(maps)  # stay in cache
    for part in maps.permute(0, 2, 3, 1).flatten(1, 2).split(group):
        scale = part.abs().amax((1, 2), keepdim=True).clamp(min=1e-12)  # or the powers overflow
        base = part / scale
        base = base * (base.abs() > 1e-7)  # or they turn denormal, which is very slow
        sums = []
        for power in accumulate([base] * orders, torch.mul):
            sums.append((power.sum(2)[:, None] @ power)[:, 0])
        total = torch.stack(sums, 1)
        roots = 1 / torch.arange(1, orders + 1, device=maps.device)[:, None]
        rows.append((total.sign() * total.abs() ** roots * scale.square()).flatten(1))
    return torch.cat(rows)


@register_detector
class Gram(ImageDetector):
    """Deviations of Gram matrices from each class's range (Sastry and Oore, 2020), in OpenOOD's form.

    It reads the output of every convolution and ReLU module.
    """

    name = "gram"
    orders: int = 5

    def check(self) -> None:
        require(1 <= self.orders <= 10, "orders runs from 1 to 10")

    def _run(self, model: "Classifier", images: Tensor) -> tuple[list[Tensor], Tensor]:
        layers: list[Tensor] = []

        def record(module: nn.Module, inputs: object, output: Tensor) -> None:
            if output.ndim == 4:
                layers.append(gram_rows(output, self.orders))

        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, nn.Conv2d | nn.ReLU):
                    hooks.enter_context(module.register_forward_hook(record))
            logits = model(images).logits
        need(len(layers) > 1, "it needs a convolutional network")
        return layers, logits

    def learn_images(self, model: "Classifier", batches: Iterable[Tensor], labels: Tensor) -> None:
        held_out = torch.zeros(len(labels), dtype=torch.bool)
        for label in labels.unique():
            held_out[(labels == label).nonzero()[HOLD_OUT - 1 :: HOLD_OUT, 0].cpu()] = True
        need(held_out.any(), f"it holds out every {HOLD_OUT}th image of a class, and no class has that many")
        held = []
        done = 0
        for images in batches:
            layers, logits = self._run(model, images)
            rows = torch.cat(layers, 1)
            here = slice(done, done + len(images))
            if not done:
                self.sizes = torch.tensor([layer.shape[1] for layer in layers])
                self.low = rows.new_full((logits.shape[1], rows.shape[1]), torch.inf)
                self.high = -self.low
            done += len(images)
            out = held_out[here].to(rows.device)
            owner = labels[here].to(rows.device)[~out, None].expand(-1, rows.shape[1])
            self.low.scatter_reduce_(0, owner, rows[~out], "amin")
            self.high.scatter_reduce_(0, owner, rows[~out], "amax")
            held.append((rows[out].cpu(), logits[out].cpu()))
        device = self.low.device
        deviations = torch.cat([self._deviations(r.to(device), z.to(device)) for r, z in held]).mean(0)
        self.layer_weights = torch.where(deviations > 0, 1 / deviations, 0)

    def _deviations(self, rows: Tensor, logits: Tensor) -> Tensor:
        """Return each layer's deviation (N, layers) from the range of the likeliest class that has training images."""
        predicted = logits.masked_fill(self.low[:, 0].isinf(), -torch.inf).argmax(1)
        low, high = self.low[predicted], self.high[predicted]
        below = (low - rows).relu() / (low + 1e-6).abs().clamp(min=1e-12)
        above = (rows - high).relu() / (high + 1e-6).abs().clamp(min=1e-12)
        return torch.stack([p.sum(1) for p in (below + above).split(self.sizes.tolist(), 1)], 1).double()

    @torch.no_grad()
    def score_images(self, model: "Classifier", images: Tensor) -> Tensor:
        layers, logits = self._run(model, images)
        return self._deviations(torch.cat(layers, 1), logits) @ self.layer_weights / max_softmax(logits)


@register_detector
class NAC(ImageDetector):
    """Neuron activation coverage (Liu et al., 2024), in pytorch-ood's form.

    It is minus the sum over layers of the mean over channels of `min(count / enough, 1)`.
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

    def learn_images(self, model: "Classifier", batches: Iterable[Tensor], labels: Tensor) -> None:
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

    def _products(self, model: "Classifier", images: Tensor) -> list[Tensor]:
        """Return, for each layer, the mean over positions of activation times gradient: (N, channels)."""
        activations: dict[str, Tensor] = {}

        def record(layer: str, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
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
        """Return the bin of each image's state in each channel. Bins narrow geometrically towards 0 and 1."""
        states = torch.cat([alpha * layer for alpha, layer in zip(self.alphas, products, strict=True)], 1).sigmoid()
        lower = torch.logspace(math.log10(SMALLEST_STATE), math.log10(0.5), BINS // 2 + 1, device=states.device)
        return torch.bucketize(states, torch.cat([lower[1:], 1 - lower[1:-1].flip(0)]))

    @torch.no_grad()
    def score_images(self, model: "Classifier", images: Tensor) -> Tensor:
        products = self._products(model, images)
        coverage = (self.counts.gather(0, self._bins(products)).double() / self.enough).clamp(max=1)
        by_layer = coverage.split([layer.shape[1] for layer in products], 1)
        return -torch.stack([layer.mean(1) for layer in by_layer]).sum(0)


def _typical_size(products: Tensor) -> Tensor:
    need(products.any(), "one of its layers has no gradient")
    return products[products != 0].abs().median()
