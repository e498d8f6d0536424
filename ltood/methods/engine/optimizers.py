"""A config's `model.optimizer`: the optimiser and its learning-rate schedule."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from ltood.errors import require
from ltood.methods.engine.muon import Group, Muon

Schedule = Literal["cosine", "linear", "step", "constant"]


@dataclass
class OptimizerConfig:
    """The optimiser, and a schedule that stretches over however many steps there are.

    Args:
        name: `muon` orthogonalises the backbone's matrices and runs SGD on the rest. `sgd` has Nesterov
            momentum, and `heavy_ball` is SGD with plain momentum. `adam` has coupled weight decay, and `adamw` and
            `muon` decoupled.
        lr: Peak learning rate.
        weight_decay: Weight decay.
        momentum: Of `sgd`, `heavy_ball` and `muon`.
        schedule: After the warm-up. `step` divides by 10 at each of the `milestones`.
        warmup: Share of the steps with a linear rise.
        least_warmup_steps: A rise has at least so many steps, or half of all. A steeper one wrecks a short run.
        final_lr: Where `cosine` and `linear` end.
        rest_lr: With `muon`, SGD's learning rate for the head, biases and norms. Ten times the default suits a
            ResNet on CIFAR, but makes the head of a network with long features diverge.
        rest_weight_decay: With `muon`, their weight decay.
        milestones: Shares of the steps; by default 0.6 and 0.8. One that is given twice divides by 100.
    """

    name: Literal["muon", "sgd", "heavy_ball", "adam", "adamw"] = "muon"
    lr: float = 0.03
    weight_decay: float = 0.25
    momentum: float = 0.9
    schedule: Schedule = "cosine"
    warmup: float = 0.03
    least_warmup_steps: int = 40
    final_lr: float = 0.0
    rest_lr: float = 0.02
    rest_weight_decay: float = 1e-3
    milestones: list[float] | None = None

    def __post_init__(self) -> None:
        require(self.lr > 0 and self.weight_decay >= 0, "optimizer.lr is positive, and weight_decay not negative")
        require(0 <= self.warmup < 1 and 0 <= self.momentum < 1, "optimizer.warmup and momentum are in [0, 1)")
        require(all(0 < share < 1 for share in self.milestones or ()), "optimizer.milestones are shares, in (0, 1)")

    def factor(self, step: int, steps: int) -> float:
        """Return the share of the peak learning rate at `step`, counted from 0."""
        rise = round(self.warmup * steps)
        if self.warmup:
            rise = max(rise, min(self.least_warmup_steps, steps // 2))
        if step < rise:
            return (step + 1) / rise
        done = (step - rise) / max(steps - rise, 1)
        if self.schedule == "constant":
            return 1.0
        if self.schedule == "step":
            return 0.1 ** len([share for share in self.milestones or (0.6, 0.8) if step >= share * steps])
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return left + (1 - left) * self.final_lr / self.lr

    def build(
        self, module: nn.Module, backbone: nn.Module, undecayed: list[nn.Parameter], fused: bool, bf16: bool = False
    ) -> torch.optim.Optimizer:
        """Make the optimiser. `fused` asks for torch's fused kernels, and `bf16` for Muon's products in that type."""
        layers = (m for m in backbone.modules() if isinstance(m, nn.Conv2d | nn.Linear))
        matrices = {id(layer.weight) for layer in layers} if self.name == "muon" else set()
        spared = {id(parameter) for parameter in undecayed}
        parameters = [p for p in module.parameters() if id(p) not in spared]
        main = {"lr": self.lr, "weight_decay": self.weight_decay, "muon": self.name == "muon"}
        rest = {"lr": self.rest_lr, "weight_decay": self.rest_weight_decay, "muon": False} if matrices else main
        groups: list[Group] = [
            {**main, "params": [p for p in parameters if id(p) in matrices]},
            {**rest, "params": [p for p in parameters if id(p) not in matrices]},
            {**rest, "params": undecayed, "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        if self.name == "muon":
            return Muon(groups, self.momentum, torch.bfloat16 if bf16 else torch.float32)
        if self.name in ("sgd", "heavy_ball"):
            nesterov = self.name == "sgd" and self.momentum > 0
            return torch.optim.SGD(groups, momentum=self.momentum, nesterov=nesterov, fused=fused or None)
        return (torch.optim.Adam if self.name == "adam" else torch.optim.AdamW)(groups, fused=fused or None)


def migrate_format1_rates(scheduler: LambdaLR, step: int) -> None:
    """Start the scheduler at `step` if its optimiser's state is of format 1, which kept only each group's peak rate."""
    for index, group in enumerate(scheduler.optimizer.param_groups):
        if "peak_lr" in group:
            scheduler.base_lrs[index] = group["initial_lr"] = group.pop("peak_lr")
            group["lr"] = group["initial_lr"] * scheduler.lr_lambdas[index](step)
            scheduler.last_epoch = step
