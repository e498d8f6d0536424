"""What the readers of other people's checkpoints share: the user's request, and putting a model together."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from torch import nn

from ltood.checkpoints.foreign.last_layer import HeadChoice, LastLayer
from ltood.checkpoints.state import load_exactly
from ltood.data.preprocessing import Preprocessing
from ltood.errors import require
from ltood.models.classifier import Architecture, Classifier


class Basis(Enum):
    """Where a model's normalisation comes from, from the least certain to the most."""

    NONE = auto()  # nothing says what it is
    GUESS = auto()  # the keys are a certain project's, but others use the same names
    FORMAT = auto()  # it is the custom of a known project or library
    STATED = auto()  # the user or the model's own config gives it
    PUBLISHED = auto()  # a library downloaded it together with the weights


@dataclass(frozen=True)
class Request:
    """The options of `load_classifier` that say how to read a file."""

    format: str | None = None
    backbone: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # fields of Preprocessing
    auto: bool = False  # choose the normalisation from the evidence
    check: bool = True  # compare the normalisation and the stem with the evidence
    weights: str | None = None
    head: HeadChoice = field(default_factory=HeadChoice)
    stem: str | None = None
    network_args: dict[str, Any] = field(default_factory=dict)

    @property
    def states_normalisation(self) -> bool:
        return {"mean", "std"} <= self.overrides.keys()

    def refuse_others(self, reason: str, *allowed: str) -> None:
        """An option that would have no effect is an error, so that nobody believes that it had one."""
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


def assemble(
    backbone: nn.Module, architecture: Architecture, layer: LastLayer, preprocessing: Preprocessing
) -> Classifier:
    """A Classifier of a backbone that has its weights and a last layer, which decides the number of classes."""
    if architecture.head == "linear":
        architecture = replace(architecture, num_classes=len(layer.weight), feature_length=layer.feature_length)
    require(
        architecture.num_classes > 1, "its last layer has one output, and the detectors need a logit for each class"
    )
    classifier = Classifier.around(backbone, architecture, preprocessing)
    load_exactly(classifier.head.linear, {"weight": layer.weight, "bias": layer.bias})
    classifier.assumption = layer.assumption
    return classifier.eval()


def with_provenance(classifier: Classifier, **values: Any) -> Classifier:
    classifier.provenance = replace(classifier.provenance, **values)
    return classifier


def with_classes(classifier: Classifier, names: list[str] | None) -> Classifier:
    """Record the names that a checkpoint gives its outputs."""
    require(
        names is None or len(names) == classifier.num_classes,
        f"it has {classifier.num_classes} outputs, but its config.json names {len(names or [])} classes",
    )
    return with_provenance(classifier, classes=names)
