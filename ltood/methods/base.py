"""What all methods share, so that their costs compare: an ordinary LightningModule around a `Classifier`."""

import math
import os
from collections.abc import Hashable
from dataclasses import asdict, is_dataclass, replace
from typing import Any, ClassVar, Literal

import lightning
import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanMetric

from ltood.checkpoints import own
from ltood.data.duplicates import identity
from ltood.data.loading.augment import Augment
from ltood.data.loading.loaders import Batch, EvalBatch, Needs
from ltood.data.module import LongTailData, Request
from ltood.data.preprocessing import Preprocessing
from ltood.data.splitting.longtail import frequency_rank
from ltood.data.splitting.splits import Splits
from ltood.errors import InputError, require
from ltood.methods.engine import format1
from ltood.methods.engine.cuda_graphs import Replay, uses_graphs
from ltood.methods.engine.muon import Muon
from ltood.methods.engine.optimizers import OptimizerConfig
from ltood.methods.engine.trainer_settings import require_fixed_steps, require_float32_weights, settings_in_python
from ltood.methods.stages import EnterStages, SeedEachStep, Stage, Timetable
from ltood.models.backbones import canonical_name, stock_preprocessing
from ltood.models.classifier import Architecture, Classifier, Output
from ltood.models.probe import log_prior_of
from ltood.provenance import Clock, Provenance, exposure_of
from ltood.runtime.inference import true_float32
from ltood.settings import recipe_of


class Method(LightningModule):
    """A way to train a classifier. A subclass gives a `name` and a `loss`, and `stages` or `build` if it needs them.

    The network is built when the method first meets its data or a checkpoint, which say how many classes there are.
    It logs `train/loss`, `train/lr`, `val/loss` and `val/accuracy` each epoch, and `train/step_loss` along the way.

    >>> class Plain(Method):
    ...     name = "plain"
    ...
    ...     def loss(self, batch):
    ...         features, _ = self.embed(batch)
    ...         return F.cross_entropy(self.classifier.head(features), batch.labels)
    >>> method = Plain(backbone="narrow", image_size=8)
    >>> method.prepare(LongTailData(train="digits:train", test="digits:test"))
    >>> method(torch.zeros(2, 3, 8, 8)).logits.shape
    torch.Size([2, 7])
    """

    name: ClassVar[str]
    head: ClassVar[str] = "linear"  # a key of `HEADS`
    own_detector: ClassVar[str | None] = None  # the score that the method's authors use
    holds_out: ClassVar[bool] = True  # whether it needs a `val` from the training images, if there is no other set
    uses_aux = False
    aux_pool: int | None = None

    classifier: Classifier
    splits: Splits
    log_prior: Tensor  # (K,), of the whole training set on every device
    class_rank: Tensor  # (K,), 0 for the class with the most images

    def __init__(
        self,
        backbone: str = "resnet18",
        stem: Literal["cifar", "default"] | None = None,
        image_size: int | None = None,
        pretrained: bool = False,
        backbone_args: dict[str, Any] | None = None,
        optimizer: OptimizerConfig = OptimizerConfig(),  # noqa: B008
        augment: Augment = Augment(),  # noqa: B008
        early_size: int | None = None,
        early_share: float = 0.7,
        compile: Literal["cudagraphs", "default", "reduce-overhead", "max-autotune"] | None = None,
        cuda_graph: bool | None = None,
        mirror: bool | None = None,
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
        """
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.hparams.update({key: _plain(value) for key, value in self.hparams.items()})
        require(0 <= early_share < 1, "model.early_share must be below 1, to end at the size that is evaluated")
        self.backbone = canonical_name(backbone)
        self.stem = stem
        self.image_size = image_size
        self.pretrained = pretrained
        self.backbone_args = backbone_args or {}
        # A checkpoint holds these two as mappings.
        self.optimizer_config = OptimizerConfig(**optimizer) if isinstance(optimizer, dict) else optimizer
        self.augment = Augment(**augment) if isinstance(augment, dict) else augment
        self.early_size = early_size
        self.early_share = early_share
        self.compile_mode = compile
        self.cuda_graph = cuda_graph
        self.mirror = bool(mirror) and self.augment.flip  # without flips, a mirror image may be of another class
        self.seed = torch.initial_seed()
        self.timetable: Timetable | None = None
        self.val_metrics = nn.ModuleDict({"loss": MeanMetric("disable"), "accuracy": MeanMetric("disable")})
        self.config_settings: dict[str, Any] | None = None  # `ltood train` gives those of its config
        self._prepared_for: LongTailData | None = None
        self._resumed_format1 = False
        self._loss_sum = torch.zeros(())
        self._loss_count = 0
        self._replay: Replay | None = None
        self._gradients: list[tuple[Tensor, Tensor | None]] = []  # each parameter's, from the step that was replayed

    # What a method may change.

    def loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def stages(self) -> list[Stage]:
        return [Stage()]

    def last_stage_start(self, timetable: Timetable) -> int:
        """A training that ends before this step has not run the method, and is named after its first stage."""
        return timetable.starts[-1]

    def phase(self) -> Hashable:
        """All that the Python of `loss` reads and that changes from step to step. Each phase has its own CUDA graph."""
        return self.stage_index, self.is_in_last_stage, self._shrunk_size()

    def head_args(self, num_classes: int) -> dict[str, Any]:
        return {}

    def build(self, counts: np.ndarray) -> None:
        """Add what the method trains besides `self.classifier`. `counts` are the classes' sizes."""

    def undecayed(self) -> list[Any]:
        """The parameters that get no weight decay."""
        return []

    @property
    def title(self) -> str:
        """What tables call it."""
        return getattr(self, "name", type(self).__name__.lower())

    def input_preprocessing(self) -> Preprocessing:
        if self.pretrained:
            return stock_preprocessing(self.backbone, self.image_size)
        size = self.image_size or 32
        return Preprocessing(size, None if size <= 64 else round(size / 0.875))

    def architecture(self, num_classes: int, size: int) -> Architecture:
        is_small_resnet = "resne" in self.backbone.lower() and size <= 64 and not self.pretrained
        stem = self.stem or ("cifar" if is_small_resnet else "default")
        head_args = self.head_args(num_classes)
        return Architecture(
            self.backbone, num_classes, stem, self.backbone_args, self.head, head_args, mirror=self.mirror
        )

    # What a method can use.

    @property
    def preprocessing(self) -> Preprocessing:
        return self.classifier.preprocessing

    @property
    def stage_index(self) -> int:
        return self.timetable.index_at(self.global_step) if self.timetable else 0

    @property
    def is_in_last_stage(self) -> bool:
        return self.timetable is not None and self.global_step >= self.last_stage_start(self.timetable)

    def forward(self, images: Tensor) -> Output:
        """The classifier's outputs for uint8 images (N, 3, S, S)."""
        return self.classifier(images)

    def augmented(self, images: Tensor, batch: Batch, augment: Augment | None = None) -> Tensor:
        """uint8 images of this batch as augmented floats in [0, 1], at the size that this step trains at."""
        with torch.autocast(self.device.type, enabled=False):
            return (augment or self.augment).apply(images, cropped=batch.cropped, size=self._shrunk_size())

    def _shrunk_size(self) -> int | None:
        if not (self.early_size and self.timetable and self.stage_index == 0):
            return None
        done, steps = self.timetable.place(self.global_step)
        return self.early_size if done / steps < self.early_share else None

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Features of all views, and of the auxiliary images, from one pass with shared statistics."""
        parts = batch.views if batch.aux is None else [*batch.views, batch.aux]
        features = self.classifier.embed(self.augmented(torch.cat(parts), batch))
        known = len(batch.views) * len(batch.labels)
        return features[:known], None if batch.aux is None else features[known:]

    # Meeting the data.

    def request(self, data: LongTailData, training: bool, bits: int | None = None) -> Request:
        aux = slice(self.aux_pool) if training and self.uses_aux else None
        require(
            aux is None or data.sources["aux"] is not None,
            f"{self.title} trains on auxiliary outliers: set data.aux, or use a method without them",
        )
        if not hasattr(self, "classifier"):
            return Request(None, None, replace(self.input_preprocessing(), bits=bits), aux, self.holds_out)
        model = self.classifier
        holds_out = self.holds_out if training else model.provenance.held_out
        return Request(model.num_classes, model.provenance.classes, self.preprocessing, aux, holds_out)

    def prepare(self, data: LongTailData, training: bool = True, bits: int | None = None) -> None:
        """Check the images, and build the network for them unless a checkpoint has. `setup` calls this."""
        lacks_aux = training and self.uses_aux and self._prepared_for is data and self.splits.aux is None
        if self._prepared_for is not data or lacks_aux:
            self.prepare_on(data.splits_for(self.request(data, training, bits)), data.batch_size, training)
            self._prepared_for = data

    def prepare_on(self, splits: Splits, batch_size: int, training: bool) -> None:
        preprocessing = splits.preprocessing
        assert preprocessing is not None
        size = preprocessing.size
        require(self.early_size is None or 8 <= self.early_size <= size, f"model.early_size must be 8 to {size}")
        require(
            not (training and self.needs(0, 0).views) or batch_size <= len(splits.train),
            f"data.batch_size is {batch_size}, but the training set has only {len(splits.train)} images",
        )
        if not hasattr(self, "classifier"):
            classifier = Classifier.build(self.architecture(splits.num_classes, size), preprocessing, self.pretrained)
            classifier.provenance = self.first_provenance(splits)
            self._adopt(classifier, splits.counts)
        elif training:
            self._set_counts(splits.counts)
        self.splits = splits

    def first_provenance(self, splits: Splits) -> Provenance:
        aux = splits.aux
        return Provenance(
            method=self.title,
            source=f"the pretrained {self.backbone}" if self.pretrained else None,
            classes=splits.classes,
            own_detector=self.own_detector,
            seed=self.seed,
            train_fingerprint=identity.training_fingerprint(splits.train),
            held_out=splits.held_out,
            exposure=None if aux is None else exposure_of(aux.digests, splits.left_out.get("aux", {})),
        )

    def _adopt(self, classifier: Classifier, counts: np.ndarray) -> None:
        self.classifier = classifier
        self._set_counts(counts)
        self.build(counts)
        if self.compile_mode == "cudagraphs":
            classifier.backbone.compile(backend="cudagraphs")
        elif self.compile_mode:
            classifier.backbone.compile(mode=self.compile_mode)

    def _set_counts(self, counts: np.ndarray) -> None:
        self.counts = counts
        labels = torch.repeat_interleave(torch.as_tensor(counts))
        self.register_buffer("log_prior", log_prior_of(labels, len(counts)), persistent=False)
        self.register_buffer("class_rank", torch.as_tensor(frequency_rank(counts)), persistent=False)

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if stage == "predict" and data is None and hasattr(self, "classifier"):
            return
        require(isinstance(data, LongTailData), f"{type(self).__name__} needs `datamodule=ltood.LongTailData(...)`")
        assert data is not None
        require_float32_weights(self.trainer.precision)
        require_fixed_steps(getattr(self.trainer, "callbacks", []))
        self.seed = self.trainer.strategy.broadcast(self.seed)  # unseeded ranks must still agree on the order
        self.prepare(data, training=stage == "fit")

    def on_fit_start(self) -> None:
        converted = [module for module in self.modules() if type(module) is nn.SyncBatchNorm]
        require(
            all(isinstance(child, nn.Identity) for module in converted for child in module.children()),
            "sync_batchnorm=True has deleted this backbone's activations, which lie inside its BatchNorm layers. "
            "Give the Trainer `plugins=[ltood.SyncBatchNorm()]` instead, on a new model.",
        )

    # What the loaders ask.

    @property
    def min_area(self) -> float:
        return self.augment.min_area

    def needs(self, epoch: int, batch: int) -> Needs:
        if self.timetable is None or (epoch, batch) == (0, 0):
            return self.stages()[0].needs
        every = self.trainer.accumulate_grad_batches
        step = epoch * math.ceil(self.trainer.num_training_batches / every) + batch // every
        return self.timetable.stages[self.timetable.index_at(step)].needs

    # Training.

    def configure_callbacks(self) -> list[Callback]:
        return [SeedEachStep(), EnterStages()]

    def plan(self) -> Timetable:
        self.timetable = None
        steps = self.trainer.estimated_stepping_batches
        require(0 < steps < math.inf, "The schedule needs an end: set trainer.max_epochs or max_steps")
        self.timetable = Timetable(self.stages(), int(steps))
        return self.timetable

    def configure_optimizers(self) -> Any:
        timetable = self.plan()
        config = self.optimizer_config
        is_cuda = self.device.type == "cuda"
        fused = is_cuda and not self.trainer.gradient_clip_val
        bf16 = self.trainer.precision == "bf16-mixed"
        optimizer = config.build(self, self.classifier.backbone, self.undecayed(), fused, bf16)

        def factor(step: int) -> float:
            stage = timetable.stages[timetable.index_at(step)]
            return stage.lr_factor * (1 if stage.constant_lr else config.factor(*timetable.place(step)))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        self._record_settings()
        self._loss_sum = self._loss_sum.to(self.device)
        if self._resumed_format1:
            format1.restart_scheduler(self.lr_schedulers(), self.global_step)
        self._replay = Replay() if uses_graphs(self, self.trainer) else None
        self._gradients = []
        if self._replay and isinstance(optimizer := self.trainer.optimizers[0], Muon):  # torch's own are fused
            optimizer.replay = Replay()

    def teardown(self, stage: str) -> None:
        self._replay, self._gradients = None, []

    def _record_settings(self) -> None:
        """What makes other runs seeds of this one. A limit on the steps that is never reached is no part of that."""
        assert self.timetable is not None
        settings = dict(self.config_settings or settings_in_python(self))
        settings["model.backbone"] = self.backbone
        if settings.get("trainer.max_steps", 0) > self.timetable.steps:
            del settings["trainer.max_steps"]
        if self.splits.aux:
            settings["data.aux"] = identity.training_fingerprint(self.splits.aux)[:8]
        self.classifier.provenance = replace(self.classifier.provenance, settings=settings, recipe=recipe_of(settings))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self._replayed_loss(batch) if self._replay else self.loss(batch)
        self.log("train/step_loss", loss, batch_size=len(batch.labels))
        # The epoch's mean is kept here, so that it survives a resume. Reading it now would wait for the device.
        self._loss_sum += loss.detach()
        self._loss_count += 1
        self._last_lr = self.trainer.optimizers[0].param_groups[0]["lr"]
        return loss

    def _replayed_loss(self, batch: Batch) -> Tensor:
        """The graph holds the backward pass too, so `backward` has only to hand out its gradients."""
        assert self._replay
        views = len(batch.views)

        def both_passes(labels: Tensor, *images: Tensor) -> Any:
            self.zero_grad()
            loss = self.loss(Batch(list(images[:views]), labels, (*images, None)[views], batch.cropped))
            with torch.autocast(self.device.type, enabled=False):
                loss.backward()
            return loss.detach(), [(parameter, parameter.grad) for parameter in self.parameters()]

        inputs = [batch.labels, *batch.views, *([] if batch.aux is None else [batch.aux])]
        loss, self._gradients = self._replay(both_passes, self.phase(), inputs)
        return loss.clone()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self._gradients:
            super().backward(loss, *args, **kwargs)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient

    def mean_loss(self) -> float:
        """This epoch's so far, over all devices. Raises if training has diverged, on every device alike."""
        weights_are_finite = torch.stack([parameter.detach().sum() for parameter in self.parameters()]).isfinite().all()
        own = torch.where(weights_are_finite, self._loss_sum.to(self.device) / max(self._loss_count, 1), torch.nan)
        loss = float(self.trainer.strategy.reduce(own))
        if not math.isfinite(loss):
            raise InputError(
                f"The loss became NaN or infinite in epoch {self.current_epoch + 1}, so training stopped. "
                "Try a lower model.optimizer.lr, in a new output folder."
            )
        return loss

    def on_train_epoch_end(self) -> None:
        if not self._loss_count:  # resumed from a checkpoint at this epoch's very end
            return
        lr = getattr(self, "_last_lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        point = {"train/loss": self.mean_loss(), "train/lr": lr}
        self.log_dict(point)
        self.classifier.provenance = self.classifier.provenance.with_point(point | {"epoch": self.current_epoch + 1})
        self._loss_sum = torch.zeros_like(self._loss_sum)
        self._loss_count = 0

    # Validation and testing.

    def validation_step(self, batch: EvalBatch, batch_idx: int) -> None:
        self._measure(batch, "val")

    def test_step(self, batch: EvalBatch, batch_idx: int) -> None:
        self._measure(batch, "test")

    def predict_step(self, batch: EvalBatch | Tensor, batch_idx: int) -> Tensor:
        """The logits. For decisions with a detector and a threshold, use `ltood.Predictor`."""
        with true_float32(self.device):
            return self(batch.images if isinstance(batch, EvalBatch) else batch).logits

    def _measure(self, batch: EvalBatch, role: str) -> None:
        metrics: Any = self.val_metrics
        if len(batch.labels):
            with true_float32(self.device), torch.compiler.set_stance("force_eager"):
                logits = self.classifier.head.logits(self.classifier.embed(batch.images))
            metrics["loss"].update(F.cross_entropy(logits, batch.labels, reduction="none"))
            metrics["accuracy"].update(100.0 * (logits.argmax(1) == batch.labels))
        for name, metric in metrics.items():
            metric.update(torch.empty(0, device=self.device))  # or it would warn on a process that got no images
            self.log(f"{role}/{name}", metric, batch_size=1, metric_attribute=f"val_metrics.{name}")

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            point = {
                key: float(self.trainer.callback_metrics.get(key, math.nan)) for key in ("val/loss", "val/accuracy")
            }
            if all(map(math.isfinite, point.values())):
                point["epoch"] = self.current_epoch + 1
                self.classifier.provenance = self.classifier.provenance.with_point(point)

    # Checkpoints.

    def current_provenance(self) -> Provenance:
        """With the cost so far, and how far the training has come."""
        provenance = self.classifier.provenance
        if self.timetable is None or self.trainer.state.fn != "fit":
            return provenance
        start = self.last_stage_start(self.timetable)
        provenance = replace(
            provenance,
            method=f"{self.title}_stage1" if 0 < start >= self.global_step else self.title,
            progress={"steps": self.global_step, "planned_steps": self.timetable.steps},
        )
        clocks = [callback for callback in getattr(self.trainer, "callbacks", []) if isinstance(callback, Clock)]
        return provenance.charged(clocks[0].record()) if clocks else provenance

    def rebuilding_entries(self) -> dict[str, Any]:
        """What a checkpoint needs besides the weights, for `load_classifier` and `load_from_checkpoint`."""
        return {
            "ltood": own.entry(self.classifier),
            "class_counts": self.counts.tolist(),
            "hyper_parameters": dict(self.hparams),
            "pytorch-lightning_version": lightning.__version__,
        }

    def final_checkpoint(self) -> dict[str, Any]:
        """A run's `model.ckpt`: the weights, with no optimiser."""
        return self.rebuilding_entries() | {
            "state_dict": {key: value.cpu() for key, value in self.state_dict().items()}
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.classifier.provenance = self.current_provenance()
        checkpoint |= self.rebuilding_entries()
        if self.trainer.state.fn == "fit":
            checkpoint["epoch_loss"] = [self.mean_loss() * self._loss_count, self._loss_count]
            checkpoint["data_order"] = self._data_order()

    def _data_order(self) -> list[str]:
        return [identity.order_id(images) for images in (self.splits.train, self.splits.aux) if images]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require("ltood" in checkpoint, "This is no checkpoint of an ltood method; try `ltood.load_classifier`")
        if not hasattr(self, "classifier"):  # as in load_from_checkpoint
            saved = own.classifier_from_entry(checkpoint["ltood"])
            self._adopt(saved, np.array(checkpoint.get("class_counts", [1] * saved.num_classes)))
            return
        provenance = Provenance(**checkpoint["ltood"]["provenance"])
        if self.trainer.state.fn != "fit":
            require(
                provenance.classes in (None, self.splits.classes),
                "The checkpoint numbers its classes in another way than this data; use `load_from_checkpoint`",
            )
            self.classifier.provenance = provenance
            return
        self._resumed_format1 = checkpoint["ltood"]["format"] == 1
        if self._resumed_format1:
            is_same_data = provenance.train_fingerprint in (None, self.splits.train.fingerprint())
        else:
            is_same_data = checkpoint.get("data_order") in (None, self._data_order())
        require(
            is_same_data, "The training images or labels have changed since this run began; use a new output folder"
        )
        self.seed = self.seed if provenance.seed is None else provenance.seed
        self.classifier.provenance = replace(self.classifier.provenance, history=provenance.history, seed=self.seed)
        total, self._loss_count = checkpoint.get("epoch_loss", (0, 0))
        self._loss_sum = torch.tensor(float(total))


def _plain(value: Any) -> Any:
    """A hyperparameter as a value that a checkpoint can hold without pickled objects."""
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
