"""What the readers of other people's checkpoints share: the user's options, and putting a model together."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from torch import nn

from ltood.checkpoints.foreign.last_layer import OWN_NETWORK, HeadChoice, LastLayer
from ltood.checkpoints.state import State, load_exactly, load_part
from ltood.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from ltood.errors import InputError, require
from ltood.models.backbones import Arguments
from ltood.models.classifier import Architecture, Classifier

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # mean and std, on the scale 0 to 1

COMMON: dict[str, Normalisation] = {
    "ImageNet": (IMAGENET_MEAN, IMAGENET_STD),
    "CIFAR-10, std 0.20": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "CIFAR-10, std 0.25": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "CIFAR-100": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
    "-1 to 1": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "none": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    "mean 0.5, std 0.25": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
    "iNaturalist": ((0.466, 0.471, 0.380), (0.195, 0.194, 0.192)),
    "CLIP": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "CIFAR-10, mean only": ((0.4914, 0.4822, 0.4465), (1.0, 1.0, 1.0)),
    "CIFAR-100, mean only": ((0.5071, 0.4867, 0.4408), (1.0, 1.0, 1.0)),
    "ImageNet, mean only": (IMAGENET_MEAN, (1.0, 1.0, 1.0)),
    "-0.5 to 0.5": ((0.5, 0.5, 0.5), (1.0, 1.0, 1.0)),
}


class Basis(Enum):
    """Where a model's normalisation comes from, from the least certain to the most."""

    NONE = auto()  # nothing says what it is
    GUESS = auto()  # the keys are a certain project's, but others use the same names
    FORMAT = auto()  # it is the custom of a known project or library
    STATED = auto()  # the user or the model's own config gives it
    PUBLISHED = auto()  # a library downloaded it together with the weights


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load_classifier` that say how to read a file."""

    format: str | None = None
    backbone: str | None = None
    overrides: Arguments = field(default_factory=dict)  # fields of Preprocessing
    auto: bool = False  # choose the normalisation from the evidence
    check: bool = True  # compare the normalisation and the stem with the evidence
    weights: str | None = None
    head: HeadChoice = field(default_factory=HeadChoice)
    stem: str | None = None
    network_args: Arguments = field(default_factory=dict)

    @property
    def states_normalisation(self) -> bool:
        return {"mean", "std"} <= self.overrides.keys()

    def refuse_others(self, reason: str, *allowed: str) -> None:
        """Refuse any option but the `allowed`, so that nobody believes that it had an effect."""
        given = {
            "backbone": self.backbone,
            "preprocessing": self.overrides,
            "weights": self.weights,
            "head": self.head != HeadChoice(),
            "stem": self.stem,
            "network_args": self.network_args,
        }
        unused = [f"--{name}" for name, value in given.items() if value and name not in allowed]
        require(not unused, f"{reason}; leave out {' and '.join(unused)}")


@dataclass(frozen=True)
class Reading:
    """A model as it was read, and how far its preprocessing can be trusted."""

    classifier: Classifier
    method: str
    basis: Basis
    size_is_assumed: bool = False
    classes: list[str] | None = None  # the names that its config gives its outputs
    needs_shortcut: bool = False  # as in Recognised: the stored statistics or the user must give its kind


def load_backbone(backbone: nn.Module, name: str, state: State) -> State:
    """Load all of a backbone's weights, and return the entries that are left."""
    try:
        return load_part(backbone, state)
    except InputError as error:
        raise InputError(f"read as a {name}, {error}. If it is no such network: {OWN_NETWORK}") from error


def assemble(
    backbone: nn.Module, architecture: Architecture, layer: LastLayer, preprocessing: Preprocessing
) -> Classifier:
    """Make a Classifier of a backbone that has its weights and a last layer, which decides the number of classes."""
    if architecture.head == "linear":
        architecture = replace(architecture, num_classes=len(layer.weight), feature_length=layer.feature_length)
    require(
        architecture.num_classes > 1, "its last layer has one output, and the detectors need a logit for each class"
    )
    classifier = Classifier.around(backbone, architecture, preprocessing)
    load_exactly(classifier.head.linear, {"weight": layer.weight, "bias": layer.bias})
    return classifier.eval()
