"""The Classifier: preprocessing, a backbone and a head, so that nobody can normalise it wrongly."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ltood.errors import require
from ltood.models.backbones import create_backbone, feature_width, midlevel_module
from ltood.models.heads import HEADS, LinearHead
from ltood.models.provenance import Provenance
from ltood.preprocessing import Preprocessing


class Output(NamedTuple):
    features: Tensor  # (N, d): the head's input
    logits: Tensor  # (N, K): plain, with no prior added
    midlevel: Tensor | None = None  # each channel's mean and deviation in the last stage but one
    outlier_score: Tensor | None = None  # from a head that has its own; larger is more OOD

    def extras(self) -> dict[str, Tensor | None]:
        """What `Detector.score` takes besides the features."""
        return {"logits": self.logits, "midlevel": self.midlevel, "outlier_score": self.outlier_score}

    def named(self) -> dict[str, Tensor]:
        """The outputs that this network has, by name. A detector declares which of them it reads."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    def to(self, device: torch.device | str) -> "Output":
        return Output._make(None if part is None else part.to(device) for part in self)


@dataclass
class Architecture:
    """Enough to build a Classifier again. Plain values only: it is stored in checkpoints."""

    backbone: str
    num_classes: int
    stem: str = "default"
    backbone_args: dict[str, Any] = field(default_factory=dict)
    head: str = "linear"
    head_args: dict[str, Any] = field(default_factory=dict)
    feature_length: float | None = None  # every feature vector is scaled to this length before the head


class Classifier(nn.Module):
    """Takes RGB (N, 3, S, S), as uint8 or as floats in [0, 1].

    To wrap your own network, give the module that yields (N, d) features and its last `nn.Linear`;
    their weights are shared, not copied. `midlevel` names a layer of the backbone for `fusion`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        head: LinearHead | nn.Linear,
        preprocessing: Preprocessing,
        midlevel: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(head, nn.Linear):
            with torch.device("meta"):
                linear, head = head, LinearHead(head.in_features, head.out_features)
            require(linear.bias is not None, "The last layer needs a bias")
            head.linear = linear
        self.backbone, self.head, self.preprocessing = backbone, head, preprocessing
        self.midlevel = midlevel or midlevel_module(backbone)
        self.architecture: Architecture | None = None
        self.provenance = Provenance()
        for name in ("mean", "std"):
            values = torch.tensor(getattr(preprocessing, name), device=head.linear.weight.device)
            self.register_buffer(name, values[:, None, None], persistent=False)

    @classmethod
    def build(cls, architecture: Architecture, preprocessing: Preprocessing, pretrained: bool = False) -> "Classifier":
        a = architecture
        backbone = create_backbone(a.backbone, a.stem, a.backbone_args, preprocessing.size, pretrained)
        head = HEADS[a.head](feature_width(backbone, preprocessing.size), a.num_classes, **a.head_args)
        classifier = cls(backbone, head, preprocessing)
        classifier.architecture = architecture
        # Filters only: .to(memory_format=...) would fail on the odd 4-D buffer of some backbones.
        for module in backbone.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
        return classifier

    @property
    def num_classes(self) -> int:
        return self.head.classes

    def embed(self, images: Tensor) -> Tensor:
        x = images if images.is_floating_point() else images / 255
        features = self.backbone(((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
        if self.architecture and self.architecture.feature_length:
            return self.architecture.feature_length * nn.functional.normalize(features)
        return features

    def forward(self, images: Tensor) -> Output:
        size = self.preprocessing.size
        require(
            images.shape[1:] == (3, size, size) and (images.dtype == torch.uint8 or images.is_floating_point()),
            f"This model takes uint8 images (N, 3, {size}, {size}), not {images.dtype} {tuple(images.shape)}",
        )
        found: list[Tensor | None] = [None]
        with ExitStack() as hooks:
            if self.midlevel:
                layer = self.backbone.get_submodule(self.midlevel)
                hooks.enter_context(layer.register_forward_hook(lambda *call: found.append(self._pool(call[2]))))
            features = self.embed(images)
        return self.from_features(features, found[-1])

    def from_features(self, features: Tensor, midlevel: Tensor | None = None) -> Output:
        """Run the head alone, on features (N, d) that `forward` or `embed` gave."""
        return Output(features, self.head.logits(features), midlevel, self.head.outlier_score(features))

    def _pool(self, maps: Any) -> Tensor | None:
        if not isinstance(maps, Tensor) or maps.ndim not in (3, 4):
            return None
        channels_first = maps.ndim == 4 and getattr(self.backbone, "output_fmt", "NCHW") != "NHWC"
        maps = (maps.movedim(1, -1) if channels_first else maps).detach().flatten(1, -2)
        mean = maps.mean(1, keepdim=True)
        return torch.cat([mean[:, 0], (maps - mean).square().mean(1).sqrt()], 1)

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as plain values."""
        return {
            "architecture": asdict(self.architecture) if self.architecture else None,
            "preprocessing": asdict(self.preprocessing),
            "provenance": asdict(self.provenance),
        }
