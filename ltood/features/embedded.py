"""One set of images, as a network saw it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ltood.data.images import ImageSet


@dataclass(frozen=True)
class Embedded:
    """The network's outputs for N images, on the CPU.

    Attributes:
        outputs: By name, as in `Output`; each has N rows.
        labels: (N,). In an OOD set, a label of 0 or more marks an image that counts as ID.
        digests: (N,) identities: of the pixels, or of the features in a bank that has no others.
        images: The images themselves, where they are at hand.
        groups: (N,) numbers of patients, cameras or days, if the source has them.
        cached: How many of them came from the feature cache.
    """

    outputs: dict[str, Tensor]
    labels: np.ndarray
    digests: np.ndarray
    images: ImageSet | None = None
    groups: np.ndarray | None = None
    cached: int = 0

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def features(self) -> Tensor:
        return self.outputs["features"]

    @property
    def backbone_output(self) -> Tensor:
        """The features before any whitening, which depend on no training image."""
        return self.outputs.get("unwhitened", self.features)

    def name(self, index: int) -> str:
        return self.images.name(index) if self.images else f"row {index}"

    def take(self, which: np.ndarray | slice) -> "Embedded":
        rows = np.arange(len(self))[which]
        outputs = {name: values[torch.from_numpy(rows)] for name, values in self.outputs.items()}
        images = None if self.images is None else self.images.take(rows)
        groups = None if self.groups is None else self.groups[rows]
        return Embedded(outputs, self.labels[rows], self.digests[rows], images, groups)


def joined(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Return the rows of several batches' outputs, one after another. Empty parts are passed over."""
    parts = [part for part in parts if part]
    if len(parts) < 2:
        return parts[0] if parts else {}
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
