"""Muon (Jordan et al., 2024) on weight matrices and filters, with Nesterov SGD on the rest.

torch's Muon refuses filters, and both it and timm's always orthogonalise in bf16, which is many times slower than
float32 on most CPUs. They also take one matrix at a time, and a GPU then waits for each of hundreds of small launches.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ltood.methods.engine.cuda_graphs import Replay

STEPS = 4
Group = dict[str, Any]  # torch's parameter group


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each (B, R, C) matrix towards 1, by Newton-Schulz steps. It is quickest if R <= C.

    In float32 all steps run on the small Gram matrix, so the long side is multiplied only twice. That would magnify
    the rounding of bf16, which therefore gets a new Gram matrix for each step.
    """
    at_once = 1 if x.dtype == torch.bfloat16 else STEPS
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)
    for _ in range(STEPS // at_once):
        x = _multiplier(x.bmm(x.mT), at_once).bmm(x)
    return x


def _multiplier(gram: Tensor, steps: int) -> Tensor:
    """Return what so many steps multiply `x` by, from `x x^T`."""
    factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
    factor.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factor if steps == 1 else _multiplier(factor.bmm(gram).bmm(factor), steps - 1).bmm(factor)


class _Stacks:
    """Room for the parameters' updates, as stacks of matrices that are orthogonalised together.

    `places` holds a view into a stack for each parameter, with that parameter's shape. In bf16 a product costs less
    than its launch, so matrices with the same shorter side share a stack. The narrower ones are padded with columns
    of zeros, which change nothing and stay zero. In float32 that would cost more than it saves.
    """

    def __init__(self, params: list[Tensor], dtype: torch.dtype) -> None:
        self.params = params
        sides = [sorted((len(p), p[0].numel())) for p in params]
        groups = defaultdict(list)
        for index, (short, long) in enumerate(sides):
            groups[short, None if dtype == torch.bfloat16 else long].append(index)
        self.stacks = []
        places = {}
        for (short, _), members in groups.items():
            stack = params[0].new_zeros(len(members), short, max(sides[index][1] for index in members), dtype=dtype)
            self.stacks.append(stack)
            for index, padded in zip(members, stack, strict=True):
                places[index] = _shaped_like(params[index], padded[:, : sides[index][1]])
        self.places = [places[index] for index in range(len(params))]

    def are_for(self, params: list[Tensor]) -> bool:
        return list(map(id, params)) == list(map(id, self.params)) and params[0].device == self.stacks[0].device

    def orthogonalised(self, updates: list[Tensor], rate: Tensor) -> list[Tensor]:
        torch._foreach_copy_(self.places, updates)
        for stack in self.stacks:
            torch.mul(orthogonalise(stack), rate, out=stack)
        return self.places


def _shaped_like(param: Tensor, matrix: Tensor) -> Tensor:
    """Return a view of a matrix whose rows, or else whose columns, are the filters in channels-last order."""
    filters = matrix if len(matrix) == len(param) else matrix.T
    return filters.unflatten(1, param.movedim(1, -1).shape[1:]).movedim(-1, 1)


class Muon(torch.optim.Optimizer):
    """Groups with `muon=True` get decoupled decay, and updates that are orthogonalised in `dtype`; others get SGD."""

    dtype = torch.float32
    replay: Replay | None = None  # set it to run each step as a CUDA graph
    _stacks: _Stacks | None = None

    def __init__(self, groups: list[Group], momentum: float = 0.9, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(groups, {"momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups: list[Group] = []
        for group in self.param_groups:
            if trained := [p for p in group["params"] if p.grad is not None]:
                groups.append(group | {"params": trained})
        params = [p for group in groups for p in group["params"]]
        if not params:
            return loss
        for p in params:
            if not self.state[p]:
                self.state[p]["momentum_buffer"] = torch.zeros_like(p)

        def update(*tensors: Tensor) -> None:
            grads = iter(tensors[len(groups) :])
            for group, rate in zip(groups, tensors, strict=False):
                self._update(group, rate, [next(grads) for _ in group["params"]])

        device = params[0].device
        inputs = [torch.full((), group["lr"], device=device) for group in groups] + [p.grad for p in params]
        with torch.autocast(device.type, enabled=False):
            if self.replay:
                places = [(p.data_ptr(), self.state[p]["momentum_buffer"].data_ptr()) for p in params]
                self.replay(update, (places, [(g["momentum"], g["weight_decay"]) for g in groups]), inputs)
            else:
                update(*inputs)
        return loss

    def _update(self, group: Group, rate: Tensor, grads: list[Tensor]) -> None:
        params = group["params"]
        buffers = [self.state[p]["momentum_buffer"] for p in params]
        if not group["muon"]:
            grads = list(torch._foreach_add(grads, params, alpha=group["weight_decay"]))
        torch._foreach_mul_(buffers, group["momentum"])
        torch._foreach_add_(buffers, grads)
        updates = list(torch._foreach_add(grads, buffers, alpha=group["momentum"]))
        if group["muon"]:
            if self._stacks is None or not self._stacks.are_for(params):
                self._stacks = _Stacks(params, self.dtype)
            updates = self._stacks.orthogonalised(updates, rate)
            torch._foreach_mul_(params, 1 - rate * group["weight_decay"])
        else:
            torch._foreach_mul_(updates, rate)
        torch._foreach_sub_(params, updates)
