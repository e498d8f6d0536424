"""What is known of how a model came to be. It travels with the weights, as plain values."""

import base64
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NotRequired, Protocol, TypedDict, runtime_checkable

from ltood.errors import require


class Cost(TypedDict):
    """What a training cost. The first three values are None where that is not known."""

    train_seconds: float | None
    devices: int | None
    device_name: str | None
    precision: NotRequired[str]
    excludes: NotRequired[str]  # weights that the training started from, whose own cost is not known
    stated: NotRequired[bool]  # the user gave this cost; ltood did not measure it
    cached_images: NotRequired[int]  # training images whose features came from the cache, and so took no time
    shared_with: NotRequired[int]  # how many other runs of a study were allowed on the machine at the same time


class Progress(TypedDict):
    """How far the training had come when these weights were saved."""

    steps: int
    planned_steps: int | None  # None for a format 1 checkpoint from the middle of a run


class Exposure(TypedDict):
    """The auxiliary outliers that a model was trained on."""

    digests: str  # their identities as int64, in base 64
    left_out: dict[str, int]  # how many were copies of which other set's images, and so were not trained on


class Probe(TypedDict):
    """How a head is fitted to a fixed backbone's features."""

    tau: float
    decay: float
    length: NotRequired[float]  # of the whitened features, if they are whitened
    adapted: NotRequired[bool]  # the backbone has itself learnt from the training images that are in no fold


@runtime_checkable
class Clock(Protocol):
    """A callback that measures the cost."""

    def record(self) -> Cost: ...
    def running(self) -> AbstractContextManager[None]: ...
    def paused(self) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Provenance:
    """How a model came to be.

    Attributes:
        method: What tables call it.
        source: Where weights that ltood did not train came from.
        classes: The names of its outputs.
        own_detector: The score that its method's authors use.
        recipe: A digest that is equal for trainings that differ only in their seed.
        settings: The options that shaped the training, by their names on the command line, such as `model.tau`.
        train_fingerprint: A digest of the training images and their classes.
        record: Each image that it was made from, as the `text` of a `Record`. Formats 1 and 2 have none.
        class_counts: How many training images each class had.
        held_out: Whether a part of the training source was kept from the training, to stand in for `val`.
        exposure: The auxiliary outliers that it was trained on.
        probe: For a head that was fitted to a fixed backbone, how.
        evidence: Why a downloaded model's preprocessing was chosen, if ltood chose it.
    """

    method: str = "unknown"
    source: str | None = None
    classes: list[str] | None = None
    own_detector: str | None = None
    cost: Cost | None = None
    recipe: str | None = None
    settings: dict[str, Any] | None = None
    seed: int | None = None
    progress: Progress | None = None
    train_fingerprint: str | None = None
    record: str | None = None
    class_counts: list[int] | None = None
    held_out: bool = False
    exposure: Exposure | None = None
    probe: Probe | None = None
    evidence: dict[str, Any] | None = None
    history: list[dict[str, float]] = field(default_factory=list)

    @property
    def trained_outliers(self) -> bytes | None:
        """The digests of the auxiliary images that it was trained on, as int64."""
        return base64.b64decode(self.exposure["digests"]) if self.exposure else None


def with_point(history: list[dict[str, float]], point: dict[str, float]) -> list[dict[str, float]]:
    """Return the training curves with one more point. The values of one epoch share a point.

    >>> with_point([{"epoch": 1, "train/loss": 2.0}], {"epoch": 1, "val/loss": 3.0})
    [{'epoch': 1, 'train/loss': 2.0, 'val/loss': 3.0}]
    """
    if history and history[-1]["epoch"] == point["epoch"]:
        return [*history[:-1], history[-1] | point]
    return [*history, point]


def whole_cost(measured: Cost, source: str | None) -> Cost:
    """Return what a training here has cost, marked as incomplete if it started from the weights of `source`."""
    return {**measured, "excludes": source} if source else measured


def stated_cost(seconds: float, devices: int, device_name: str) -> Cost:
    """Return a cost that the user has given."""
    require(0 < seconds < math.inf and devices > 0, "--train_seconds and --train_devices must be positive")
    return {"train_seconds": seconds, "devices": devices, "device_name": device_name, "stated": True}
