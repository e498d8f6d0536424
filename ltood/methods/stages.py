"""A training's stages, and the two callbacks that every method brings along."""

import bisect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, cast, get_args

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from ltood.data.loading.loaders import Needs
from ltood.errors import require, unknown
from ltood.methods.engine.optimizers import OptimizerConfig, Schedule

if TYPE_CHECKING:
    from ltood.methods.base import Method

Part = Literal["all", "norms_and_head", "head"]
_NORMS = nn.modules.batchnorm._BatchNorm | nn.LayerNorm | nn.GroupNorm


@dataclass(frozen=True)
class Stage:
    """A stretch of training with its own learning-rate schedule and a fresh optimiser state.

    Attributes:
        share: Its share of all steps.
        needs: What each of its batches holds, and whether they are drawn by image or by class.
        lr_factor: Its peak learning rate over the config's.
        schedule: Its own schedule, with no warm-up. By default it has the config's.
        trains: `all`; `head`, which is all but the backbone; `norms_and_head`, which adds the backbone's
            normalisation layers; or a list of the method's attributes, such as `classifier.head.scale`.
        frozen_statistics: Whether the backbone is in eval mode, so that BatchNorm's statistics stay as they are.
    """

    share: float = 1.0
    needs: Needs = field(default_factory=Needs)
    lr_factor: float = 1.0
    schedule: Schedule | None = None
    trains: Part | Sequence[str] = "all"
    frozen_statistics: bool = False

    def __post_init__(self) -> None:
        require(self.share > 0, "Each stage needs a share of the steps above 0; see model.stage2_share")
        if self.schedule and self.schedule not in get_args(Schedule):
            raise unknown("schedule", self.schedule, get_args(Schedule))
        is_known = not isinstance(self.trains, str) or self.trains in get_args(Part)
        require(is_known, f"A stage trains {', '.join(get_args(Part))} or a list of names, and not '{self.trains}'")

    def resting(self, method: "Method") -> list[nn.Parameter]:
        """Return the method's parameters that this stage does not train."""
        if self.trains == "all":
            return []
        if isinstance(self.trains, str):
            layers = method.classifier.backbone.modules()
            resting = (layer for layer in layers if self.trains == "head" or not isinstance(layer, _NORMS))
            return [parameter for layer in resting for parameter in layer.parameters(recurse=False)]
        named, trained = dict(method.named_parameters(remove_duplicate=False)), set()
        for part in self.trains:
            if not (inside := {named[name] for name in named if f"{name}.".startswith(f"{part}.")}):
                raise unknown("part for a stage to train", part, named, show_all=False)
            trained |= inside
        return [parameter for parameter in method.parameters() if parameter not in trained]


class Timetable:
    """Which steps belong to which stage. Each stage keeps at least one step, however short the run.

    The first `skipped` stages have no steps, and the others share all of them.

    >>> timetable = Timetable([Stage(0.9), Stage(0.1)], steps=20)
    >>> timetable.starts, timetable.index_at(18), timetable.place(19)
    ([0, 18], 1, (1, 2))
    """

    def __init__(self, stages: list[Stage], steps: int, skipped: int = 0) -> None:
        shares = [stage.share for stage in stages[skipped:]]
        self.stages = stages
        self.steps = steps
        self.starts = [0] * (skipped + 1)
        for index in range(1, len(shares)):
            wanted = round(steps * sum(shares[:index]) / sum(shares))
            latest = steps - (len(shares) - index)
            self.starts.append(max(min(wanted, latest), self.starts[-1] + 1))

    def index_at(self, step: int) -> int:
        return bisect.bisect_right(self.starts, step) - 1

    def stage_at(self, step: int) -> Stage:
        return self.stages[self.index_at(step)]

    def rate(self, config: OptimizerConfig, step: int) -> float:
        """Return the share of the config's learning rate that a step has."""
        stage = self.stage_at(step)
        config = replace(config, schedule=stage.schedule, warmup=0) if stage.schedule else config
        return stage.lr_factor * config.factor(*self.place(step))

    def place(self, step: int) -> tuple[int, int]:
        """Return how many steps of its stage come before `step`, and how many that stage has."""
        index = self.index_at(step)
        end = [*self.starts, self.steps][index + 1]
        return step - self.starts[index], max(end - self.starts[index], 1)


class EnterStages(Callback):
    """When a stage starts, undoes what the last one froze, and freezes what this one does not train."""

    def __init__(self) -> None:
        self.current: int | None = None
        self.undo = ExitStack()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        method = cast("Method", pl_module)
        if method.stage_index == self.current or method.timetable is None:
            return
        self.undo.close()
        self.current = method.stage_index
        if trainer.global_step == method.timetable.starts[self.current]:  # or else it has resumed inside the stage
            trainer.optimizers[0].state.clear()
            method.begin_stage(self.current)
        stage = method.timetable.stages[self.current]
        for parameter in stage.resting(method):
            self.undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for layer in method.classifier.backbone.modules() if stage.frozen_statistics else ():
            self.undo.callback(setattr, layer, "training", layer.training)
            layer.training = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.undo.close()
        self.current = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


class SeedEachStep(Callback):
    """Gives each step a random stream of its own, so that neither a resume nor a validation changes the weights."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        place = [cast("Method", pl_module).seed, trainer.current_epoch, batch_idx, trainer.global_rank]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)
