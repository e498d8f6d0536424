"""A method's own part: its loss, its stages and its optimiser. All methods share the rest, so their costs compare."""

import math
from collections.abc import Hashable
from dataclasses import asdict, replace
from typing import Any, Literal, cast

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from ltood.checkpoints.own import Checkpoint, Description
from ltood.data.loading.augment import Augment
from ltood.data.loading.loaders import Batch, Needs
from ltood.data.module import Feed, LongTailData
from ltood.data.splitting.longtail import frequency_rank
from ltood.data.splitting.make import Request
from ltood.data.splitting.splits import Splits
from ltood.errors import require
from ltood.methods.engine import cuda_graphs
from ltood.methods.engine.earlier_run import EarlierRun
from ltood.methods.engine.epoch_loss import EpochLoss
from ltood.methods.engine.learner import Learner
from ltood.methods.engine.optimizers import OptimizerConfig, migrate_format1_rates
from ltood.methods.engine.trainer_settings import require_fixed_steps
from ltood.methods.stages import EnterStages, SeedEachStep, Stage, Timetable
from ltood.models.backbones import Arguments
from ltood.models.classifier import Architecture, Classifier
from ltood.models.probe import log_prior_of
from ltood.provenance import Progress, Provenance


class Method(Learner):
    """A way to train a classifier. A subclass gives a `name` and a `loss`, and `stages` or `build` if it needs them.

    It logs `train/loss`, `train/lr`, `val/loss` and `val/accuracy` each epoch, and `train/step_loss` along the way.

    >>> class Plain(Method):
    ...     name = "plain"
    ...
    ...     def loss(self, batch):
    ...         features, _ = self.embed(batch)
    ...         return nn.functional.cross_entropy(self.classifier.head(features), batch.labels)
    >>> method = Plain(backbone="narrow", image_size=8)
    >>> method.prepare(LongTailData(train="digits:train", test="digits:test"))
    >>> method(torch.zeros(2, 3, 8, 8)).logits.shape
    torch.Size([2, 7])
    """

    uses_aux = False
    aux_pool: int | None = None

    log_prior: Tensor  # (K,), of the whole training set on every device
    class_rank: Tensor  # (K,), 0 for the class with the most images
    share_done: Tensor  # the share of all steps that come before this one

    def __init__(
        self,
        backbone: str = "resnet18",
        stem: Literal["cifar", "default"] | None = None,
        image_size: int | None = None,
        pretrained: bool = False,
        backbone_args: Arguments | None = None,
        optimizer: OptimizerConfig = OptimizerConfig(),  # noqa: B008
        augment: Augment = Augment(),  # noqa: B008
        early_size: int | None = None,
        early_share: float = 0.7,
        compile: Literal["cudagraphs", "default", "reduce-overhead", "max-autotune"] | None = None,
        cuda_graph: bool | None = None,
        mirror: bool | None = None,
        zero_init: bool | None = None,
        start_from: str | None = None,
    ) -> None:
        """The network and how it is trained.

        Args:
            backbone: The name of a timm or transformers model, of one of ltood's networks, or of a plug-in's.
            stem: `cifar` does not downsample. By default it is used for timm's untrained ResNets up to 64 pixels.
            image_size: Pixels a side. By default 32, or what pretrained weights were trained at.
            pretrained: Start from published weights. Their cost is not known, so LES is then null.
            backbone_args: Passed on to the backbone.
            optimizer: The optimiser and schedule.
            augment: The augmentation.
            early_size: Train on images shrunk to this size at first, which is cheaper.
            early_share: Share of the steps at `early_size`.
            compile: A torch.compile mode for the backbone; or `cudagraphs`, for CUDA graphs with no new kernels.
            cuda_graph: Replay each step as a CUDA graph. By default ltood's own methods and ResNets do, on one GPU.
            mirror: Predict the class from an image and its mirror. Detectors and LES still see the image alone.
            zero_init: False starts at 1 the BatchNorm scales that timm starts at 0, as the baselines' authors do.
            start_from: An earlier run on the same training images, where `{seed}` stands for this run's seed. Its
                weights are taken, its cost is added, and it replaces the first stage of a method that has several.
        """
        super().__init__(backbone, stem, image_size, pretrained, backbone_args)
        self.save_hyperparameters(logger=False)
        self.save_options()
        require(0 <= early_share < 1, "model.early_share must be below 1, to end at the size that is evaluated")
        # They are copied, so that no two methods share one. A checkpoint holds them as mappings.
        self.optimizer_config = OptimizerConfig(**optimizer) if isinstance(optimizer, dict) else replace(optimizer)
        self.augment = Augment(**augment) if isinstance(augment, dict) else replace(augment)
        self.early_size = early_size
        self.early_share = early_share
        self.compile_mode = compile
        self.cuda_graph = cuda_graph
        self.mirror = bool(mirror) and self.augment.flip  # without flips, a mirror image may be of another class
        self.zero_init = zero_init
        self.start_from = start_from
        self._start: EarlierRun | None = None  # from the request for its images until its weights are taken
        self.timetable: Timetable | None = None
        self.replayed_loss: cuda_graphs.ReplayedLoss | None = None
        self.epoch_loss = EpochLoss(self)
        self.register_buffer("share_done", torch.zeros(()), persistent=False)

    # What a method may change.

    def loss(self, batch: Batch) -> Tensor:
        """Return the loss of one batch."""
        raise NotImplementedError

    def stages(self) -> list[Stage]:
        """Return the stages of the training, in their order."""
        return [Stage()]

    def last_stage_start(self, timetable: Timetable) -> int:
        """Return the step before which a training has not run the method, and is named after its first stage."""
        return timetable.starts[-1]

    def phase(self) -> Hashable:
        """Return all that the Python of `loss` reads and that changes with the step. Each has its own CUDA graph."""
        return self.stage_index, self.is_in_last_stage, self._shrunk_size()

    def head_args(self, num_classes: int) -> dict[str, object]:
        """Return the head's further arguments."""
        return {}

    def build(self, counts: np.ndarray) -> None:
        """Add what the method trains besides `self.classifier`. `counts` are the classes' sizes."""

    def begin_stage(self, index: int) -> None:
        """Do what is due once, before the first step of a stage."""

    def undecayed(self) -> list[nn.Parameter]:
        """Return the parameters that get no weight decay."""
        return []

    # What a method can use.

    @property
    def stage_index(self) -> int:
        return self.timetable.index_at(self.global_step) if self.timetable else 0

    @property
    def is_in_last_stage(self) -> bool:
        return self.timetable is not None and self.global_step >= self.last_stage_start(self.timetable)

    def augmented(self, images: Tensor, batch: Batch, augment: Augment | None = None) -> Tensor:
        """Return uint8 images of this batch as augmented floats in [0, 1], at the size that this step trains at."""
        with torch.autocast(self.device.type, enabled=False):
            return (augment or self.augment).apply(images, cropped=batch.cropped, size=self._shrunk_size())

    def _shrunk_size(self) -> int | None:
        if not (self.early_size and self.timetable and self.stage_index == 0):
            return None
        done, steps = self.timetable.place(self.global_step)
        return self.early_size if done / steps < self.early_share else None

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return the features of all views, and of the auxiliary images, from one pass with shared statistics."""
        parts = batch.views if batch.aux is None else [*batch.views, batch.aux]
        features = self.classifier.embed(self.augmented(torch.cat(parts), batch))
        known = len(batch.views) * len(batch.labels)
        return features[:known], None if batch.aux is None else features[known:]

    # What it tells the `Learner`.

    def architecture(self, num_classes: int, size: int) -> Architecture:
        usual = super().architecture(num_classes, size)
        return replace(usual, head_args=self.head_args(num_classes), mirror=self.mirror)

    def usual_options(self) -> dict[str, object]:
        usual = super().usual_options() | {"mirror": False, "zero_init": True}
        return usual if torch.cuda.is_available() else usual | {"cuda_graph": False}

    def adopt(self, classifier: Classifier, counts: np.ndarray) -> None:
        super().adopt(classifier, counts)
        self._set_counts(counts)
        for layer in classifier.backbone.modules() if self.zero_init is False else ():
            if isinstance(layer, nn.BatchNorm2d) and layer.affine and not layer.weight.any():
                nn.init.ones_(layer.weight)
        if self._start:
            self.recorder.earlier = self._start.hand_over(classifier, self.splits, self.image_size)
            self._start = None
        classifier.head.calibrate(counts)
        self.build(counts)
        if self.compile_mode == "cudagraphs":
            classifier.backbone.compile(backend="cudagraphs")
        elif self.compile_mode:
            classifier.backbone.compile(mode=self.compile_mode)

    def _set_counts(self, counts: np.ndarray) -> None:
        self.counts = counts
        device = self.classifier.mean.device  # Lightning sets `self.device` before it moves anything
        labels = torch.repeat_interleave(torch.as_tensor(counts))
        self.register_buffer("log_prior", log_prior_of(labels, len(counts)).to(device), persistent=False)
        self.register_buffer("class_rank", torch.as_tensor(frequency_rank(counts)).to(device), persistent=False)

    def training_request(self, data: LongTailData, resumed: Description | None = None) -> Request:
        self.require_outliers(data)
        if self.start_from and not resumed and not hasattr(self, "classifier"):
            self._start = EarlierRun(str(self.start_from).replace("{seed}", str(self.seed)))
        request = self._start.request() if self._start else super().training_request(data, resumed)
        return replace(request, trained_outliers=None, aux=slice(self.aux_pool) if self.uses_aux else None)

    def require_outliers(self, data: LongTailData) -> None:
        """Refuse data without auxiliary outliers, if the method trains on them."""
        require(
            not self.uses_aux or data.sources.given["aux"] is not None,
            f"{self.title} trains on auxiliary outliers: set data.aux, or use a method without them",
        )

    def meet(self, splits: Splits, batch_size: int) -> None:
        size = splits.preprocessing.size if splits.preprocessing else 0
        require(self.early_size is None or 8 <= self.early_size <= size, f"model.early_size must be 8 to {size}")
        require(
            batch_size <= len(splits.train),
            f"data.batch_size is {batch_size}, but the training set has only {len(splits.train)} images",
        )
        super().meet(splits, batch_size)
        self._set_counts(splits.counts)
        for stage in self.stages():
            stage.resting(self)  # which refuses a wrong name before the training

    def check_trainer(self, trainer: Trainer, batch_size: int) -> None:
        super().check_trainer(trainer, batch_size)
        require_fixed_steps(trainer)
        cuda_graphs.require_possible_graphs(self, trainer)
        devices = trainer.num_devices * trainer.num_nodes
        require(
            batch_size % devices == 0 and batch_size >= 2 * devices,
            f"data.batch_size is {batch_size} over all devices, which {devices} cannot share equally, 2 or more each",
        )

    def feed(self) -> Feed:
        return Feed(self.splits, self.seed, self._needs, self.augment.min_area)

    @property
    def _skipped_stages(self) -> int:
        return 1 if self.start_from and len(self.stages()) > 1 else 0

    def _needs(self, epoch: int, batch: int) -> Needs:
        if self.timetable is None or (epoch, batch) == (0, 0):
            return self.stages()[self._skipped_stages].needs
        every = self.trainer.accumulate_grad_batches
        step = epoch * math.ceil(self.trainer.num_training_batches / every) + batch // every
        return self.timetable.stage_at(step).needs

    def progress(self) -> tuple[str, Progress | None]:
        if self.timetable is None:
            return self.title, None
        start = self.last_stage_start(self.timetable)
        before_last_stage = start > 0 and self.global_step <= start
        title = f"{self.title}_stage1" if before_last_stage else self.title
        return title, Progress(steps=self.global_step, planned_steps=self.timetable.steps)

    # Training.

    def configure_callbacks(self) -> list[Callback]:
        return [SeedEachStep(), EnterStages(), cuda_graphs.ReplaySteps()]

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        self.timetable = None
        steps = self.trainer.estimated_stepping_batches
        require(0 < steps < math.inf, "The schedule needs an end: set trainer.max_epochs or max_steps")
        timetable = self.timetable = Timetable(self.stages(), int(steps), self._skipped_stages)
        self.hparams.update(optimizer=asdict(self.optimizer_config), augment=asdict(self.augment), mirror=self.mirror)
        self.recorder.start(timetable.steps)
        config = self.optimizer_config
        fused = self.device.type == "cuda" and not self.trainer.gradient_clip_val
        bf16 = self.trainer.precision == "bf16-mixed"
        optimizer = config.build(self, self.classifier.backbone, self.undecayed(), fused, bf16)
        scheduler = LambdaLR(optimizer, lambda step: timetable.rate(config, step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_fit_start(self) -> None:
        converted = [module for module in self.modules() if type(module) is nn.SyncBatchNorm]
        require(
            all(isinstance(child, nn.Identity) for module in converted for child in module.children()),
            "sync_batchnorm=True has deleted this backbone's activations, which lie inside its BatchNorm layers. "
            "Give the Trainer `plugins=[ltood.SyncBatchNorm()]` instead, on a new model.",
        )

    def on_train_start(self) -> None:
        migrate_format1_rates(cast(LambdaLR, self.lr_schedulers()), self.global_step)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        assert self.timetable is not None
        self.share_done.fill_(self.global_step / self.timetable.steps)  # in place, so that a CUDA graph sees it
        loss = (self.replayed_loss or self.loss)(batch)
        self.log("train/step_loss", loss, batch_size=len(batch.labels))
        self.epoch_loss.add(loss)
        return loss

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        if self.replayed_loss:
            self.replayed_loss.backward()
        else:
            super().backward(loss, *args, **kwargs)

    def on_train_epoch_end(self) -> None:
        if point := self.epoch_loss.end_epoch():
            self.log_dict(point)
            self.recorder.add_point(point)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.trainer.state.fn == "fit":
            checkpoint["epoch_loss"] = self.epoch_loss.state()
            checkpoint["earlier_run"] = self.recorder.earlier and asdict(self.recorder.earlier)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_load_checkpoint(checkpoint)
        if hasattr(self, "splits") and self.trainer.state.fn == "fit":
            self.epoch_loss.restore(*checkpoint.get("epoch_loss", (0, 0)))
            self.recorder.earlier = (earlier := checkpoint.get("earlier_run")) and Provenance(**earlier)


class ExposedMethod(Method):
    """A method that trains on auxiliary outliers, unless it is told not to."""

    def __init__(self, use_aux: bool = True, aux_pool: int | None = None, **kwargs: Any) -> None:
        """Outlier exposure.

        Args:
            use_aux: False drops everything that touches auxiliary images.
            aux_pool: Use only the first so many of data.aux.
        """
        super().__init__(**kwargs)
        self.uses_aux = use_aux
        self.aux_pool = aux_pool

    @property
    def title(self) -> str:
        return super().title if self.uses_aux else f"{super().title}_no_oe"

    def exposed(self, views: int, outliers: int) -> Needs:
        """Return a need for so many views of each image, and for so many outliers unless `use_aux` is false."""
        return Needs(views, outliers if self.uses_aux else 0)
