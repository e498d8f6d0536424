"""The Classifier: preprocessing, a backbone and a head, so that nobody can normalise it wrongly."""

from copy import copy, deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ltood.code_digest import code_digests
from ltood.data.preprocessing import Preprocessing
from ltood.data.splitting.format2 import Fingerprint
from ltood.data.splitting.make import Request
from ltood.data.splitting.record import Record, Remembered
from ltood.errors import InputError, require
from ltood.models import backbones
from ltood.models.adapters import add_adapters
from ltood.models.heads import HEADS, LinearHead, in_float64
from ltood.models.int8 import Int8Backbone, has_int8_form, round_weights
from ltood.models.midlevel import Middle, find_midlevel, listed_midlevel, tapping
from ltood.models.networks import NETWORKS
from ltood.models.whitening import Whitening, joined
from ltood.provenance import Provenance


class Output(NamedTuple):
    """Everything that the network gives."""

    features: Tensor  # (N, d): the head's input
    logits: Tensor  # (N, K): plain, with no prior added
    midlevel: Tensor | None = None  # each channel's mean and deviation in the last stage but one
    outlier_score: Tensor | None = None  # from a head that has its own; larger is more OOD
    mirrored: Tensor | None = None  # (N, K): the mean logits of the image and its mirror; see `Classifier.look`
    voted: Tensor | None = None  # (N, K): the head's `votes`, which `Classifier.look` adds too
    unwhitened: Tensor | None = None  # (N, d): what the features were whitened from, in a model that does so
    further: dict[str, Tensor] | None = None  # the head's `outputs`

    @classmethod
    def of(cls, named: dict[str, Tensor]) -> "Output":
        """Undo `named`."""
        usual = {name: values for name, values in named.items() if name in USUAL_OUTPUTS}
        return cls(**usual, further={name: named[name] for name in named if name not in usual} or None)

    @property
    def class_logits(self) -> Tensor:
        """What the predicted class comes from."""
        return next(values for values in (self.mirrored, self.voted, self.logits) if values is not None)

    def named(self) -> dict[str, Tensor]:
        """The outputs that this network has, by name. A detector declares which of them it reads."""
        return {name: value for name, value in self._asdict().items() if isinstance(value, Tensor)} | (
            self.further or {}
        )


USUAL_OUTPUTS = Output._fields[:-1]
_TAKEN_NAMES = (*Output._fields, "labels", "weight", "bias", "digests", "self")  # which travel beside the outputs


@dataclass
class Architecture:
    """Enough to build a Classifier again. Plain values only: it is stored in checkpoints."""

    backbone: str
    num_classes: int
    stem: str = "default"
    backbone_args: backbones.Arguments = field(default_factory=dict)
    head: str = "linear"
    head_args: backbones.Arguments = field(default_factory=dict)
    feature_length: float | None = None  # every feature vector is scaled to this length before the head
    mirror: bool = False  # whether the class is predicted from the image and its mirror
    first_stage: bool = False  # whether it keeps a copy of itself from an earlier stage, whose MSP is its own score
    code: dict[str, str] = field(default_factory=dict)  # digests of the user's own functions and classes in it
    whitened: bool = False  # whether the features are those of two depths, whitened to `feature_length`
    adapters: int = 0  # the width of the adapters in a frozen transformer
    arithmetic: str = "float32"  # the backbone's, or "int8"


class Classifier(nn.Module):
    """A network that takes RGB images (N, 3, S, S), as uint8 or as floats in [0, 1], and gives an `Output`.

    To wrap your own network, give the module that yields (N, d) features and its last `nn.Linear`;
    their weights are shared, not copied. `midlevel` names a layer of the backbone for `fusion`.

    Example:
        >>> model = Classifier(nn.Flatten(), nn.Linear(3 * 8 * 8, 5), Preprocessing(size=8))
        >>> model(torch.zeros(2, 3, 8, 8, dtype=torch.uint8)).logits.shape
        torch.Size([2, 5])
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
            linear = head
            with torch.device("meta"):
                head = LinearHead(linear.in_features, linear.out_features)
            head.linear = linear
        self.backbone = backbone
        self.head = head
        self.whitening: Whitening | None = None
        self.int8: Int8Backbone | None = None  # runs in the backbone's place
        self.first_stage: Classifier | None = None
        self.midlevel = midlevel or listed_midlevel(backbone)
        self.architecture: Architecture | None = None
        self.provenance = Provenance()
        self.set_preprocessing(preprocessing)

    @classmethod
    def build(cls, architecture: Architecture, preprocessing: Preprocessing, pretrained: bool = False) -> "Classifier":
        """Build a new model. Its own `architecture` is complete: enough to build it again with no download.

        Example:
            >>> Classifier.build(Architecture("resnet32", num_classes=100), Preprocessing(32)).head.width
            64
        """
        name, options = backbones.resolve(architecture.backbone, architecture.backbone_args)
        architecture = replace(architecture, backbone=name, backbone_args=options)
        backbone = backbones.create_backbone(name, architecture.stem, options, preprocessing.size, pretrained)
        return cls.around(backbone, architecture, preprocessing)

    @classmethod
    def around(cls, backbone: nn.Module, architecture: Architecture, preprocessing: Preprocessing) -> "Classifier":
        """Build a model with a new head, on a backbone that is already built as `architecture` says."""
        if architecture.adapters:
            add_adapters(backbone, architecture.adapters)
        with tapping(backbone, midlevel := listed_midlevel(backbone)) as middle:
            width = backbones.feature_width(backbone, preprocessing.size)
        if midlevel is None and (midlevel := find_midlevel(backbone, preprocessing.size)) and architecture.whitened:
            with tapping(backbone, midlevel) as middle:
                backbones.feature_width(backbone, preprocessing.size)
        if architecture.whitened and middle.summary is not None:
            width += middle.summary.shape[1]
        head = HEADS[architecture.head](width, architecture.num_classes, **architecture.head_args)
        classifier = cls(backbone, head, preprocessing, midlevel)
        classifier.architecture = architecture
        if architecture.whitened:
            classifier.whitening = Whitening(width, architecture.feature_length or 1)
        if architecture.arithmetic == "int8":
            require(
                has_int8_form(architecture.backbone, backbone) and midlevel,
                f"int8 arithmetic is for timm's DINOv2 models, and not for {architecture.backbone}",
            )
            classifier.int8 = Int8Backbone(backbone, preprocessing, str(midlevel))
        if architecture.first_stage:
            classifier.first_stage = deepcopy(classifier).requires_grad_(False)
        return classifier

    def set_preprocessing(self, preprocessing: Preprocessing) -> None:
        """Replace the preprocessing, together with the copy of its mean and std that is on the model's device."""
        self.preprocessing = preprocessing
        for name in ("mean", "std"):
            values = torch.tensor(getattr(preprocessing, name), device=self.head.linear.weight.device)
            self.register_buffer(name, values[:, None, None], persistent=False)
        if self.first_stage:
            self.first_stage.set_preprocessing(preprocessing)

    @property
    def num_classes(self) -> int:
        return self.head.classes

    @property
    def mirrors(self) -> bool:
        """Whether it predicts the class from an image and its mirror."""
        return self.architecture is not None and self.architecture.mirror

    def embed(self, images: Tensor) -> Tensor:
        """Return the features (N, d) alone, of images of any size that the backbone takes."""
        if self.whitening or self.int8:
            return self._embed_with_middle(images)[0]
        return self._scaled(self._run_backbone(images))

    def _run_backbone(self, images: Tensor) -> Tensor:
        x = images if images.is_floating_point() else images / 255
        return self.backbone(((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last))

    def _scaled(self, features: Tensor) -> Tensor:
        length = self.architecture and self.architecture.feature_length
        return length * nn.functional.normalize(features) if length else features

    def in_float32(self) -> "Classifier":
        """Return this model with torch's own backbone at work, through which gradients and hooks can pass."""
        twin = copy(self)
        twin.int8 = None
        return twin if self.int8 else self

    def leave_int8(self) -> None:
        """Change an int8 model for good into one that computes in float32, with the same rounded weights."""
        if self.int8:
            round_weights(self.backbone)
            self.int8 = None

    def forward(self, images: Tensor) -> Output:
        size = self.preprocessing.size
        if images.shape[1:] != (3, size, size) or not (images.dtype == torch.uint8 or images.is_floating_point()):
            raise InputError(
                f"This model takes uint8 images (N, 3, {size}, {size}), not {images.dtype} {tuple(images.shape)}"
            )
        features, midlevel, unwhitened = self._embed_with_middle(images)
        output = self.from_features(features, midlevel)._replace(unwhitened=unwhitened)
        if self.first_stage is None:
            return output
        logits = self.first_stage.head.logits(self.first_stage.embed(images.detach()))
        return output._replace(outlier_score=-in_float64(logits).softmax(1).amax(1))

    def _embed_with_middle(self, images: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the features, the mid-level output, and what the features were whitened from."""
        if self.int8:
            last, tokens = self.int8(images)
            (middle := Middle()).read(tokens)
        else:
            with tapping(self.backbone, self.midlevel) as middle:
                last = self._run_backbone(images)
        if self.whitening is None:
            return self._scaled(last), middle.pooled, None
        unwhitened = joined(last, middle.summary)
        return self.whitening(unwhitened), middle.pooled, unwhitened

    def look(self, images: Tensor) -> Output:
        """Run `forward`, and add what else the class is predicted from: the head's votes, or a mirror image too."""
        output = self(images)
        output = output._replace(voted=self.head.votes(output.features))
        if not self.mirrors:
            return output
        return output._replace(mirrored=(output.class_logits + self.class_logits(images.flip(3))) / 2)

    def class_logits(self, images: Tensor) -> Tensor:
        """Return only what the class is predicted from, for one view of each image."""
        features = self.embed(images)
        votes = self.head.votes(features)
        return self.head.logits(features) if votes is None else votes

    def from_features(self, features: Tensor, midlevel: Tensor | None = None) -> Output:
        """Run the head alone, on features (N, d) that `forward` or `embed` gave."""
        logits, score = self.head.logits(features), self.head.outlier_score(features)
        return Output(features, logits, midlevel, score, further=self.further_outputs(features) or None)

    def further_outputs(self, features: Tensor) -> dict[str, Tensor]:
        """Return the head's `outputs` as float32, and refuse any that a bank could not hold."""
        found = self.head.outputs(features)
        for name, values in found.items():
            require(name.isidentifier() and name not in _TAKEN_NAMES, f"A head's output cannot be named '{name}'")
            has_rows = isinstance(values, Tensor) and values.ndim in (1, 2) and values.shape[0] == features.shape[0]
            require(has_rows, f"The head's output '{name}' must be a tensor (N,) or (N, m), with a row for each image")
        return {name: values.float() for name, values in found.items()}

    def own_code(self, factory: object = None) -> dict[str, str]:
        """Return digests of the user's code in this network, as it is now. `factory` is what built the backbone."""
        factory = factory or (self.architecture and backbones.registered_factory(self.architecture.backbone))
        return code_digests(factory, *dict.fromkeys(type(module) for module in self.modules()))

    def data_request(self, continues: bool = False) -> Request:
        """Return what this trained model asks of the data. With `continues`, only its own training images will do."""
        return request_of(self.provenance, self.num_classes, self.preprocessing, continues)

    def summary(self) -> str:
        """Describe the model in one line, for people."""
        network = "a network of your own"
        head = "linear"
        if architecture := self.architecture:
            network = architecture.backbone
            if architecture.stem != "default" and network not in NETWORKS:
                network += f" with the {architecture.stem} stem"
            head = architecture.head.replace("_", " ")
            if architecture.feature_length:
                head = "whitened" if architecture.whitened else f"cosine (scale {architecture.feature_length:g})"
            network += " with adapters" * bool(architecture.adapters) + " in int8" * bool(self.int8)
        return f"{network}, {self.head.width} features, {self.num_classes} classes, {head} head; {self.preprocessing}"

    def describe(self) -> dict[str, object]:
        """Return everything but the weights, as plain values."""
        return {
            "architecture": asdict(self.architecture) if self.architecture else None,
            "preprocessing": asdict(self.preprocessing),
            "provenance": asdict(self.provenance),
        }


def request_of(origin: Provenance, num_classes: int, preprocessing: Preprocessing, continues: bool) -> Request:
    """Return what a trained model asks of the data: the split that it was made with, and never a new one."""
    record: Remembered | None = None
    if origin.record:
        record = Record(origin.record, origin.held_out)
    elif origin.train_fingerprint:
        record = Fingerprint(origin.train_fingerprint, origin.held_out)
    request = Request(
        num_classes, origin.classes, preprocessing, None, False, origin.trained_outliers, record, continues
    )
    return replace(request, drops_junk=bool(origin.probe and origin.record))  # formats 1 and 2 learnt it
