"""A feature bank: everything that the detectors need from a model."""

import json
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ltood.data.duplicates.roles import Sets
from ltood.data.images import digest
from ltood.data.junk import Junk
from ltood.features.embedded import Embedded
from ltood.provenance import Provenance

MADE_UP = "made_up"  # the key of the made-up images
BY_PIXELS = "images and labels"
BY_LABELS = "labels and sizes"


@dataclass(frozen=True, kw_only=True)
class Bank(Sets[Embedded]):
    """A run's sets as one model saw them, with no image in two roles.

    Attributes:
        weight: The head's (K, d), if it is affine.
        bias: The head's (K,).
        made_up: Images that resemble no class, for choosing the default detector.
        fingerprints: For `train`, `test` and each OOD test set, a digest of its content.
        identified_by: What those digests are of.
        format1_id: What format 1 called these sets, if none of them has lost a copy.
        held_out: Whether ltood took `val` from the training source.
        is_own_train: Whether `train` is what the model was trained on, as far as it remembers.
        has_feature_digests: Whether the file had no identities, so that its digests are those of the features.
        folds: For cross-validation, each training image's fold. None if there can be none.
        junk: The images that were left out of `train` for showing nothing. A bank's file does not keep them.
    """

    name: str
    num_classes: int
    classes: list[str] | None = None
    ood_groups: dict[str, str] = field(default_factory=dict)
    weight: Tensor | None = None
    bias: Tensor | None = None
    made_up: Embedded | None = None
    provenance: Provenance = field(default_factory=Provenance)
    model_id: str = ""
    fingerprints: dict[str, str] = field(default_factory=dict)
    identified_by: str = BY_PIXELS
    format1_id: str | None = None
    held_out: bool = False
    is_own_train: bool = True
    has_feature_digests: bool = False
    folds: np.ndarray | None = None
    junk: Junk | None = None

    @property
    def counts(self) -> np.ndarray:
        """How many images of each class the model was trained on. Where it does not remember, `train` says."""
        if self.provenance.class_counts:
            return np.array(self.provenance.class_counts)
        return np.bincount(self.train.labels, minlength=self.num_classes)

    def ranked_sets(self) -> dict[str, Embedded]:
        """Return the sets that two runs must share to be ranked together. With no `test`, `val` stands in for it."""
        tested = self.test or self.val
        named = {"train": self.train} | ({"test": tested} if tested else {})
        named |= {f"shifted_{name}": embedded for name, embedded in self.shifted.items()}
        return named | {f"ood_{name}": embedded for name, embedded in self.ood.items()}


def data_id(fingerprints: dict[str, str]) -> str:
    """Return one short digest of the sets' own."""
    order = sorted(fingerprints, key=lambda key: (key != "train", key != "test", key))
    return digest(json.dumps({key: fingerprints[key] for key in order}).encode()).hex()[:12]
