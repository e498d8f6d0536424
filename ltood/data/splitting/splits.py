"""A run's images, by role."""

from dataclasses import dataclass, field

import numpy as np

from ltood.data.classes.numbering import Numbering
from ltood.data.duplicates.roles import Sets
from ltood.data.images import ImageSet
from ltood.data.junk import Junk
from ltood.data.preprocessing import Preprocessing


@dataclass(frozen=True, kw_only=True)
class Splits(Sets[ImageSet]):
    """The sets of a run, with one numbering of the classes.

    Attributes:
        name: What tables call this data.
        ood_groups: For an OOD set's name, its group, such as near or far.
        numbering: How the sources' labels became these.
        unnamed: The labelled sets whose numbers no names tie to the training set's.
        val_from_train: Whether `val` is a part of the training source.
        held_out: Whether ltood took it from the images that could have been trained on.
        folds: The fold of each image of `train`, if a model's record has them.
        changed_since_training: How `train` differs from the images that a model remembers, if it does.
        unseen: In that case, a mask of the images of `train` that the model was not trained on, if that is known.
        passed_over: How many images of the training source are in no set, as a model's record lacks them.
        junk: The images of the training source that were left out for showing nothing, if it was searched for such.
        preprocessing: What the images were checked for, with the scale of their 16-bit files. None until then.
        load_seconds: The time that reading the images to train on took. It is a part of the training's cost.
    """

    name: str
    num_classes: int
    classes: list[str] | None = None
    ood_groups: dict[str, str] = field(default_factory=dict)
    numbering: Numbering | None = None
    unnamed: tuple[str, ...] = ()
    val_from_train: bool = False
    held_out: bool = False
    folds: np.ndarray | None = None
    changed_since_training: str | None = None
    unseen: np.ndarray | None = None
    passed_over: int = 0
    junk: Junk | None = None
    preprocessing: Preprocessing | None = None
    load_seconds: float = 0.0

    @property
    def counts(self) -> np.ndarray:
        """The number of training images in each class."""
        return np.bincount(self.train.labels, minlength=self.num_classes)
