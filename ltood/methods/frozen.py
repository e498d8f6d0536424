"""A frozen pretrained backbone with a PC-ERM head: extract the features, and then fit the head to them."""

from contextlib import nullcontext
from dataclasses import replace

import torch

from ltood.data.preprocessing import Preprocessing
from ltood.data.splitting.folds import assign_folds
from ltood.errors import require
from ltood.features.extractor import Extractor
from ltood.methods.engine.learner import Learner
from ltood.methods.engine.trainer_settings import clock_of
from ltood.models.backbones import Arguments
from ltood.models.classifier import Architecture
from ltood.models.probe import fit_probe
from ltood.provenance import Progress
from ltood.runtime.inference import evaluating

LARGEST_USUAL_SIZE = 384
SIZE_OF_LARGER_MODELS = 224  # DINOv2 names 518 pixels, which takes seven times as long


class Frozen(Learner):
    """It has no loss, stages or optimiser, and takes no steps. A Trainer only gives it the devices and the clock."""

    name = "frozen"
    probe: dict[str, float]

    def __init__(
        self,
        backbone: str = "vit_small_patch14_dinov2.lvd142m",
        image_size: int | None = None,
        tau: float = 1.0,
        decay: float = 1e-3,
        feature_length: float = 25.0,
        pretrained: bool = True,
        backbone_args: Arguments | None = None,
    ) -> None:
        """A linear head on a frozen backbone.

        Args:
            backbone: Any pretrained timm or transformers model.
            image_size: Pixels a side. By default the weights' own size, or 224 if that is over 384.
            tau: Weight of the log prior in the loss; 0 is plain ERM.
            decay: Weight of the head's squared weights in the loss.
            feature_length: Every feature vector is scaled to this length, so that `decay` suits any backbone.
            pretrained: False leaves the backbone as it is built, for a plug-in that loads its own weights.
            backbone_args: Passed on to the backbone.
        """
        super().__init__(backbone, None, image_size, pretrained, backbone_args)
        self.save_hyperparameters(logger=False)
        require(decay > 0 and feature_length > 0, "model.decay and model.feature_length must be positive")
        self.probe = {"tau": tau, "decay": decay}
        self.feature_length = feature_length
        self._is_fitted = False

    def preprocessing_at(self, size: int | None) -> Preprocessing:
        """Resize the whole image to a square, so that a wide or tall one keeps its edges."""
        stock = super().preprocessing_at(size)
        if size is None and stock.size > LARGEST_USUAL_SIZE:
            stock = super().preprocessing_at(SIZE_OF_LARGER_MODELS)
        return replace(stock, resize=None, squash=True)

    def architecture(self, num_classes: int, size: int) -> Architecture:
        return replace(super().architecture(num_classes, size), feature_length=self.feature_length)

    def progress(self) -> tuple[str, Progress | None]:
        return self.title, Progress(steps=1, planned_steps=1) if self._is_fitted else None

    def on_fit_start(self) -> None:
        """Do all the work. Every device gets all the features, so they all fit the same head."""
        self.recorder.start(steps=1)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        extractor = Extractor(self.classifier, data.workers_for(self.trainer.num_devices))
        clock = clock_of(self.trainer)
        with clock.running() if clock else nullcontext(), evaluating(self.classifier, self.device):
            train = extractor.embed(self.splits.train, logits=False, everywhere=True)
            assert train is not None
            labels = torch.as_tensor(train.labels, device=self.device)
            tau, decay = self.probe["tau"], self.probe["decay"]
            weight, bias = fit_probe(train.features.to(self.device), labels, self.splits.num_classes, tau, decay)
            before = self.classifier.further_outputs(sample := train.features[:8].to(self.device))
            self.classifier.head.linear.load_state_dict({"weight": weight, "bias": bias})
            require(  # or a held-out image's output would come from a fit to that image
                all(
                    torch.equal(before[name], after) for name, after in self.classifier.further_outputs(sample).items()
                ),
                "On a frozen backbone a head's `outputs` cannot depend on its linear layer; read the logits instead",
            )
        self.splits = replace(self.splits, folds=assign_folds(train.features.numpy(), train.labels, train.groups))
        self.recorder.cached_images = train.cached
        self._is_fitted = True

    def configure_optimizers(self) -> None:
        """There is none."""

    def training_step(self) -> None:
        """Lightning requires this method, and never calls it: there are no batches."""
