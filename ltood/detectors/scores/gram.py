"""Deviations of Gram matrices from each class's range (Sastry and Oore, 2020), in OpenOOD's form."""

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ltood.detectors.base import ImageDetector
from ltood.detectors.errors import need
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.logits import max_softmax
from ltood.errors import require

HOLD_OUT = 10  # every tenth image of a class sets the layers' scales instead of the bounds


def gram_rows(maps: Tensor, orders: int) -> Tensor:
    """(N, orders * C): the signed r-th root of the row sums of `F^r (F^r)^T`, without forming it."""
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
    """Reads the output of every convolution and ReLU module."""

    name = "gram"
    orders: int = 5

    def check(self) -> None:
        require(1 <= self.orders <= 10, "orders runs from 1 to 10")

    def _run(self, model: Any, images: Tensor) -> tuple[list[Tensor], Tensor]:
        layers: list[Tensor] = []

        def record(module: nn.Module, inputs: Any, output: Tensor) -> None:
            if output.ndim == 4:
                layers.append(gram_rows(output, self.orders))

        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, nn.Conv2d | nn.ReLU):
                    hooks.enter_context(module.register_forward_hook(record))
            logits = model(images).logits
        need(len(layers) > 1, "it needs a convolutional network")
        return layers, logits

    def learn_images(self, model: Any, batches: Iterable[Tensor], labels: Tensor) -> None:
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
        """(N, layers), against the likeliest class that has training images."""
        predicted = logits.masked_fill(self.low[:, 0].isinf(), -torch.inf).argmax(1)
        low, high = self.low[predicted], self.high[predicted]
        below = (low - rows).relu() / (low + 1e-6).abs().clamp(min=1e-12)
        above = (rows - high).relu() / (high + 1e-6).abs().clamp(min=1e-12)
        return torch.stack([p.sum(1) for p in (below + above).split(self.sizes.tolist(), 1)], 1).double()

    @torch.no_grad()
    def score_images(self, model: Any, images: Tensor) -> Tensor:
        layers, logits = self._run(model, images)
        return self._deviations(torch.cat(layers, 1), logits) @ self.layer_weights / max_softmax(logits)
