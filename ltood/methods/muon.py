"""Muon (Jordan et al., 2024) on weight matrices and filters, with Nesterov SGD on the rest.

torch's Muon refuses filters, and both it and timm's orthogonalise in bf16, which is many times
slower than float32 on most CPUs.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def orthogonalise(matrices: Tensor, steps: int = 4) -> Tensor:
    """Push the singular values of each (B, R, C) matrix towards 1, by Newton-Schulz steps.

    The steps run on the small Gram matrix, so the long side is multiplied only twice.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    gram = x @ x.mT
    total = None
    for step in range(steps):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        total = factor if total is None else factor @ total
        if step < steps - 1:
            gram = factor @ gram @ factor
    x = x if total is None else total @ x
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Groups with `muon=True` get orthogonalised updates and decoupled decay; others get SGD."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float = 0.9) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                with torch.autocast(params[0].device.type, enabled=False):
                    self._update(params, group)
        return loss

    def _update(self, params: list[Any], group: dict[str, Any]) -> None:
        for p in params:
            if not self.state[p]:
                self.state[p]["momentum_buffer"] = torch.zeros_like(p)
        buffers = [self.state[p]["momentum_buffer"] for p in params]
        grads: Any = [p.grad for p in params]
        if not group["muon"]:
            grads = torch._foreach_add(grads, params, alpha=group["weight_decay"])
        torch._foreach_mul_(buffers, group["momentum"])
        torch._foreach_add_(buffers, grads)
        updates = list(torch._foreach_add(grads, buffers, alpha=group["momentum"]))
        if group["muon"]:
            updates = _orthogonalise_all(updates)
            torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(params, updates, alpha=-group["lr"])


def _orthogonalise_all(updates: list[Tensor]) -> list[Tensor]:
    """One batched call per shape. Filters are flattened in channels-last order, without a copy."""
    rows = [update.movedim(1, -1) for update in updates]
    by_shape = defaultdict(list)
    for i, row in enumerate(rows):
        by_shape[row.shape].append(i)
    for shape, members in by_shape.items():
        done = orthogonalise(torch.stack([rows[i] for i in members]).flatten(2))
        for i, matrix in zip(members, done, strict=True):
            rows[i] = matrix.reshape(shape)
    return [row.movedim(-1, 1) for row in rows]
