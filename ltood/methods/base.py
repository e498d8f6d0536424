"""The training loop that every method shares, so that their costs compare."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from ltood.data.augment import Augment
from ltood.data.images import ImageSet
from ltood.data.loaders import Batch, Needs
from ltood.data.longtail import frequency_rank
from ltood.data.module import LongTailData
from ltood.errors import InputError, require
from ltood.methods.optimizers import Optimizer
from ltood.models import checkpoints
from ltood.models.backbones import TORCHVISION, stock_preprocessing
from ltood.models.classifier import Architecture, Classifier
from ltood.preprocessing import Preprocessing


@dataclass(frozen=True)
class Stage:
    """A stretch of training with its own schedule and a fresh optimiser state."""

    share: float = 1.0  # of all steps
    needs: Needs = field(default_factory=Needs)
    lr_factor: float = 1.0
    constant_lr: bool = False
    trains: Literal["all", "norms_and_head", "head"] = "all"
    frozen_statistics: bool = False  # BatchNorm in eval mode


def stage_starts(shares: list[float], steps: int) -> list[int]:
    """The step at which each stage starts, then the end. Each keeps at least one step, however short the run."""
    require(min(shares) > 0, "Each stage needs a share of the steps above 0; see model.stage2_share")
    starts = [0]
    for i in range(1, len(shares)):
        latest = steps - (len(shares) - i)
        starts.append(max(min(round(steps * sum(shares[:i]) / sum(shares)), latest), starts[-1] + 1))
    return [*starts, steps]


class Method(LightningModule):
    """A subclass gives `loss`, and `stages` or `build` where it needs them."""

    name: ClassVar[str]
    head: ClassVar[str] = "linear"
    own_detector: ClassVar[str | None] = None
    uses_aux = False
    aux_pool: int | None = None
    log_prior: Tensor
    class_rank: Tensor  # 0 for the class with the most images

    def __init__(
        self,
        backbone: str = "resnet18",
        stem: Literal["cifar", "default"] | None = None,
        image_size: int | None = None,
        pretrained: bool = False,
        backbone_args: dict[str, Any] | None = None,
        optimizer: Optimizer = Optimizer(),  # noqa: B008
        augment: Augment = Augment(),  # noqa: B008
        early_size: int | None = None,
        early_share: float = 0.7,
        compile: Literal["cudagraphs", "default", "reduce-overhead", "max-autotune"] | None = None,
    ) -> None:
        """The network and the recipe.

        Args:
            backbone: Any timm model's name, or `narrow` or `wrn`.
            stem: `cifar` does not downsample. By default it is used for untrained ResNets up to 64 pixels.
            image_size: Pixels a side. By default 32, or what pretrained weights were trained at.
            pretrained: Start from timm's weights. Their cost is not known, so LES is then null.
            backbone_args: Passed on to the backbone.
            optimizer: The optimiser and schedule.
            augment: The augmentation.
            early_size: Train on images shrunk to this size at first, which is cheaper.
            early_share: Share of the steps at `early_size`.
            compile: A torch.compile mode for the backbone; or `cudagraphs`, for CUDA graphs with no new kernels.
        """
        super().__init__()
        backbone = backbone if backbone.startswith(TORCHVISION) else backbone.strip().lower()
        if pretrained:
            self.preprocessing = stock_preprocessing(backbone, image_size)
        else:
            size = image_size or 32
            self.preprocessing = Preprocessing(size, None if size <= 64 else round(size / 0.875))
        is_small_resnet = "resne" in backbone and self.preprocessing.size <= 64 and not pretrained
        self.stem = stem or ("cifar" if is_small_resnet else "default")
        require(early_size is None or 8 <= early_size <= self.preprocessing.size, "model.early_size is 8 to the size")
        require(0 <= early_share < 1, "model.early_share must be below 1, to end at the size that is evaluated")
        self.backbone, self.backbone_args, self.pretrained = backbone, backbone_args or {}, pretrained
        self.recipe, self.augment, self.compile_mode = optimizer, augment, compile
        self.early_size, self.early_share = early_size, early_share
        self.seed = torch.initial_seed()
        self.aux: ImageSet | None = None
        self.stage_index = -1
        self._loss_sum, self._loss_count = torch.zeros(()), 0

    # What a method may change.

    def loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def stages(self) -> list[Stage]:
        return [Stage()]

    def head_args(self, num_classes: int) -> dict[str, Any]:
        return {}

    def build(self, counts: np.ndarray) -> None:
        """Add what the method trains besides `self.classifier`."""

    def undecayed(self) -> list[Any]:
        return []

    @property
    def title(self) -> str:
        return self.name

    # What a method can use.

    def augmented(self, images: Tensor, batch: Batch, augment: Augment | None = None) -> Tensor:
        is_early = self.early_size and self.stage_index == 0 and self._progress < self.early_share
        with torch.autocast(self.device.type, enabled=False):
            size = self.early_size if is_early else None
            return (augment or self.augment).apply(images, cropped=batch.cropped, size=size)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Features of all views, and of the auxiliary images, from one pass with shared statistics."""
        parts = batch.views if batch.aux is None else [*batch.views, batch.aux]
        features = self.classifier.embed(self.augmented(torch.cat(parts), batch))
        known = len(batch.views) * len(batch.labels)
        return features[:known], None if batch.aux is None else features[known:]

    # The loop.

    def prepare(self, data: LongTailData) -> None:
        """Build the model for this data. The prior is the whole training set's, on every device."""
        if hasattr(self, "classifier"):
            return
        data.load()
        require(
            data.batch_size <= len(data.train),
            f"data.batch_size is {data.batch_size}, but the training set has only {len(data.train)} images",
        )
        if self.uses_aux:
            require(
                data.sources["aux"] is not None,
                f"{self.title} trains on auxiliary outliers: set data.aux, or use a method without them",
            )
            self.aux = data.aux.take(slice(self.aux_pool))
        count, head_args = data.num_classes, self.head_args(data.num_classes)
        architecture = Architecture(self.backbone, count, self.stem, self.backbone_args, self.head, head_args)
        self.classifier = Classifier.build(architecture, self.preprocessing, self.pretrained)
        record = self.classifier.provenance
        record.method, record.classes, record.seed = self.title, data.classes, self.seed
        record.own_detector = self.own_detector
        record.source = f"timm's pretrained {self.backbone}" if self.pretrained else None
        # A class with no image counts as one: at log 0 its logit would never be trained down.
        counts = torch.as_tensor(data.counts).clamp(min=1)
        self.register_buffer("log_prior", (counts / counts.sum()).log(), persistent=False)
        self.register_buffer("class_rank", torch.as_tensor(frequency_rank(data.counts)), persistent=False)
        self.build(data.counts)
        if self.compile_mode == "cudagraphs":
            self.classifier.backbone.compile(backend="cudagraphs")
        elif self.compile_mode:
            self.classifier.backbone.compile(mode=self.compile_mode)

    def setup(self, stage: str) -> None:
        self.prepare(self.trainer.datamodule)  # type: ignore[attr-defined]
        self.seed = self.trainer.strategy.broadcast(self.seed)  # unseeded ranks must still agree on the order

    def configure_optimizers(self) -> torch.optim.Optimizer:
        fused = self.device.type == "cuda" and not self.trainer.gradient_clip_val
        return self.recipe.build(self, self.classifier.backbone, self.undecayed(), fused)

    def on_train_start(self) -> None:
        steps = self.trainer.estimated_stepping_batches
        require(0 < steps < math.inf, "The schedule needs an end: set trainer.max_epochs or max_steps")
        self._stages = self.stages()
        self._starts = stage_starts([stage.share for stage in self._stages], int(steps))
        self._loss_sum = self._loss_sum.to(self.device)

    def _stage_at(self, step: int) -> int:
        return sum(step >= start for start in self._starts[1:-1])

    def needs(self, epoch: int, batch: int) -> Needs:
        every = self.trainer.accumulate_grad_batches
        step = epoch * math.ceil(self.trainer.num_training_batches / every) + batch // every
        return self._stages[self._stage_at(step)].needs

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # A checkpoint holds no random state, and validation must not disturb it: so each step has its own.
        place = [self.seed, self.current_epoch, batch_idx, self.global_rank]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        index = self._stage_at(self.global_step)
        stage, step = self._stages[index], self.global_step - self._starts[index]
        [optimizer] = self.trainer.optimizers
        if index != self.stage_index:
            self._enter(index)
            if step == 0:
                optimizer.state.clear()
        steps = self._starts[index + 1] - self._starts[index]
        self._progress = step / steps
        factor = stage.lr_factor * (1 if stage.constant_lr else self.recipe.factor(step, steps))
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor

    def _enter(self, index: int) -> None:
        self.stage_index, stage = index, self._stages[index]
        if stage.trains == "all":
            return
        self.requires_grad_(False)
        self.classifier.head.requires_grad_(True)
        for module in self.classifier.backbone.modules():
            is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm | nn.LayerNorm | nn.GroupNorm)
            if is_norm and stage.trains == "norms_and_head":
                module.requires_grad_(True)
        self.classifier.backbone.train(not stage.frozen_statistics)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self._loss_sum += loss.detach()  # read once an epoch: reading it here would wait for the device
        self._loss_count += 1
        return loss

    def mean_loss(self) -> float:
        """This epoch's so far, over all devices. Raises if training has diverged, on every device alike."""
        healthy = torch.stack([parameter.detach().sum() for parameter in self.parameters()]).sum() * 0
        loss = float(self.trainer.strategy.reduce(self._loss_sum / max(self._loss_count, 1) + healthy))
        if not math.isfinite(loss):
            raise InputError(
                f"The loss became NaN or infinite in epoch {self.current_epoch + 1}, so training stopped. "
                "Try a lower model.optimizer.lr, in a new output folder."
            )
        return loss

    def on_train_epoch_end(self) -> None:
        point = {"train/loss": self.mean_loss(), "train/lr": self.trainer.optimizers[0].param_groups[0]["lr"]}
        self._loss_sum, self._loss_count = torch.zeros_like(self._loss_sum), 0
        point["epoch"] = self.current_epoch + 1
        self.classifier.provenance.history.append(point)
        for logger in self.loggers:
            logger.log_metrics(point, self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["ltood"] = checkpoints.entry(self.classifier)
        checkpoint["epoch_loss"] = [self.mean_loss() * self._loss_count, self._loss_count]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, record = checkpoint["ltood"]["provenance"], self.classifier.provenance
        require(
            all(getattr(record, key) in (None, saved[key]) for key in ("train_fingerprint", "recipe")),
            "The training images or labels have changed since this run began; use a new output folder",
        )
        record.history = saved["history"]
        total, self._loss_count = checkpoint["epoch_loss"]
        self._loss_sum = torch.tensor(float(total))


class ExposedMethod(Method):
    """A method that trains on auxiliary outliers, unless it is told not to."""

    def __init__(self, use_aux: bool = True, aux_pool: int | None = None, **kwargs: Any) -> None:
        """Outlier exposure.

        Args:
            use_aux: False drops everything that touches auxiliary images.
            aux_pool: Use only the first so many of data.aux.
        """
        super().__init__(**kwargs)
        self.uses_aux, self.aux_pool = use_aux, aux_pool

    @property
    def title(self) -> str:
        return self.name if self.uses_aux else f"{self.name}_no_oe"
