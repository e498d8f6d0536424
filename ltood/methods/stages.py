"""A training's stages, and the two callbacks that every method brings along."""

import bisect
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from ltood.data.loading.loaders import Needs
from ltood.errors import require


@dataclass(frozen=True)
class Stage:
    """A stretch of training with its own learning-rate schedule and a fresh optimiser state.

    Attributes:
        share: Its share of all steps.
        needs: What each of its batches holds.
        lr_factor: Its peak learning rate over the config's.
        constant_lr: Whether the rate stays at that peak.
        trains: Which parameters it changes.
        frozen_statistics: Whether BatchNorm is in eval mode.
    """

    share: float = 1.0
    needs: Needs = field(default_factory=Needs)
    lr_factor: float = 1.0
    constant_lr: bool = False
    trains: Literal["all", "norms_and_head", "head"] = "all"
    frozen_statistics: bool = False


class Timetable:
    """Which steps belong to which stage. Each stage keeps at least one step, however short the run.

    >>> timetable = Timetable([Stage(0.9), Stage(0.1)], steps=20)
    >>> timetable.starts, timetable.index_at(18), timetable.place(19)
    ([0, 18], 1, (1, 2))
    """

    def __init__(self, stages: list[Stage], steps: int) -> None:
        shares = [stage.share for stage in stages]
        require(min(shares) > 0, "Each stage needs a share of the steps above 0; see model.stage2_share")
        self.stages = stages
        self.steps = steps
        self.starts = [0]
        for index in range(1, len(stages)):
            wanted = round(steps * sum(shares[:index]) / sum(shares))
            latest = steps - (len(stages) - index)
            self.starts.append(max(min(wanted, latest), self.starts[-1] + 1))

    def index_at(self, step: int) -> int:
        return bisect.bisect_right(self.starts, step) - 1

    def place(self, step: int) -> tuple[int, int]:
        """Return how many steps of its stage come before `step`, and how many that stage has."""
        index = self.index_at(step)
        end = [*self.starts, self.steps][index + 1]
        return step - self.starts[index], max(end - self.starts[index], 1)


class EnterStages(Callback):
    """When a stage starts, clears the optimiser's state and freezes what the stage does not train."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.current: int | None = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: object, batch_idx: int) -> None:
        timetable: Timetable = pl_module.timetable
        index = timetable.index_at(trainer.global_step)
        if index == self.current:
            return
        self.current = index
        if trainer.global_step == timetable.starts[index]:  # otherwise the run has resumed inside the stage
            for optimizer in trainer.optimizers:
                optimizer.state.clear()
            pl_module.begin_stage(index)
        stage = timetable.stages[index]
        classifier = pl_module.classifier
        if stage.trains == "all":
            return
        pl_module.requires_grad_(False)
        classifier.head.requires_grad_(True)
        for module in classifier.backbone.modules():
            is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm | nn.LayerNorm | nn.GroupNorm)
            if is_norm and stage.trains == "norms_and_head":
                module.requires_grad_(True)
        classifier.backbone.train(not stage.frozen_statistics)


class SeedEachStep(Callback):
    """Gives each step a random stream of its own, so that neither a resume nor a validation changes the weights."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: object, batch_idx: int) -> None:
        place = [pl_module.seed, trainer.current_epoch, batch_idx, trainer.global_rank]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)
