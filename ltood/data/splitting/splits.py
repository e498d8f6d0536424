"""A run's images, by role."""

from dataclasses import dataclass, field

import numpy as np

from ltood.data.classes.numbering import Numbering
from ltood.data.duplicates.roles import Sets
from ltood.data.images import ImageSet
from ltood.data.preprocessing import Preprocessing


@dataclass(frozen=True, kw_only=True)
class Splits(Sets[ImageSet]):
    """The sets of a run, with one numbering of the classes.

    Attributes:
        name: What tables call this data.
        ood_groups: For an OOD set's name, its group, such as near or far.
        numbering: How the sources' labels became these.
        unnamed: The labelled sets whose numbers no names tie to the training set's.
        held_out: Whether ltood took `val` from the training source.
        preprocessing: What the images were checked for, with the scale of their 16-bit files. None until then.
        load_seconds: The time that reading the images to train on took. It is a part of the training's cost.
    """

    name: str
    num_classes: int
    classes: list[str] | None = None
    ood_groups: dict[str, str] = field(default_factory=dict)
    numbering: Numbering | None = None
    unnamed: tuple[str, ...] = ()
    held_out: bool = False
    preprocessing: Preprocessing | None = None
    load_seconds: float = 0.0

    @property
    def counts(self) -> np.ndarray:
        """The number of training images in each class."""
        return np.bincount(self.train.labels, minlength=self.num_classes)
