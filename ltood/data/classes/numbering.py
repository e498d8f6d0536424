"""One numbering of the classes for all sets and the model. Where there are names, they decide."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ltood.data.classes.names import are_wordnet_ids, as_numbers, folder_names, is_placeholder, matches, natural_key
from ltood.data.classes.order import better_order, require_class_order
from ltood.data.images import ImageSet
from ltood.data.sources.settings import question
from ltood.errors import InputError, require, unknown

MAX_CLASSES = 100_000
_NAME_THE_NUMBERS = "Name the numbers with the source's `classes`, as in {path: ..., classes: [cat, dog]}."


def require_labels(images: ImageSet) -> None:
    """Refuse a set in which an image has no label, or one that is out of range."""
    if (images.labels < 0).any():
        found = f"{images}: {images.name(int(images.labels.argmin()))} has no label"
        if images.source and (images.labels >= 0).any():
            found = question(f"{found}. To leave such images out:", images.source.skipping("unlabelled"))
        elif images.source and len({Path(images.name(at)).parent for at in range(len(images))}) > 1:
            found = question(
                f"{found}. If each image's folder is its class:", images.source.option(label_column="folder")
            )
        raise InputError(found)
    require(images.labels.max() < MAX_CLASSES, f"{images}: a label is past the limit of {MAX_CLASSES:,}")
    if images.classes:
        _require_within(images, images.labels, len(images.classes))


def _require_within(images: ImageSet, numbers: np.ndarray, count: int) -> None:
    worst = int(numbers.argmax())
    require(
        numbers[worst] < count,
        f"{images}: {images.name(worst)} has the label {numbers[worst]}, "
        f"but there are {count} classes (0 to {count - 1})",
    )


class _Labels:
    """All that a set says about its labels. Arrays and lists here have one entry a label.

    Attributes:
        has_words: Whether the source names its classes by something other than numbers.
        numbers: What each label spells if the names are numbers, and otherwise its place.
        used: The labels that have an image.
    """

    def __init__(self, images: ImageSet) -> None:
        self.images = images
        self.count = len(images.classes) if images.classes else int(images.labels.max()) + 1
        spelled = as_numbers(images.classes or [])
        self.has_words = bool(images.classes) and not spelled
        self.numbers = np.array(spelled or range(self.count), dtype=np.int64)
        self.used = np.unique(images.labels[images.labels >= 0])

    @cached_property
    def namings(self) -> list[list[str]]:
        """Return the lists of names that it may go by, the likeliest first. Folders name bare numbers."""
        own = [self.images.classes] if self.images.classes else []
        if self.has_words or self.images.keeps_id:
            return own
        by_folder = [
            [naming.get(label, str(number)) for label, number in enumerate(self.numbers)]
            for naming in folder_names(self.images)
        ]
        return own if own and own[0] in by_folder else by_folder + own

    def places_by_name(self, known: Sequence[str]) -> np.ndarray | None:
        """Return each label's place in `known` (-1 for an unused one that has none), or None if no name is shared."""
        for names in self.namings:
            found = matches(names, known)
            is_known = [bool(found[label]) for label in self.used]
            # Among words, a number is a name only if all are. Otherwise the numbers are places.
            may_be_places = as_numbers([names[label] for label in self.used]) and not as_numbers(known)
            if all(is_known) if may_be_places and not self.has_words else any(is_known):
                return np.array([self._place(label, names[label], found[label], known) for label in range(self.count)])
        return None

    def _place(self, label: int, name: str, found: list[int], known: Sequence[str]) -> int:
        if len(found) == 1:
            return found[0]
        if label not in self.used:
            return -1
        require(not found, f"{self.images}: the class '{name}' matches several of the model's classes")
        if not self.images.classes and label < len(known) and is_placeholder(known[label], label):
            return label  # a class with no training image, and so with no folder to name it
        raise self.unknown_class(name, known)

    def unknown_class(self, name: str, known: Sequence[str]) -> InputError:
        cause = unknown("class", name, known, show_all=False)
        return InputError(
            f"{self.images}: {cause} Images of classes that the model lacks belong in data.ood. If a checkpoint "
            "spells its classes differently, name its outputs with --classes."
        )

    def places_among_numbers(self, known: Sequence[int]) -> np.ndarray:
        """Return each label's place among classes that are named by numbers, such as the folders 0, 1, 10, 2."""
        place = {number: at for at, number in enumerate(known)}
        by_name = np.array([place.get(number, -1) for number in self.numbers.tolist()])
        by_place = np.where(self.numbers < len(known), self.numbers, -1)
        names_fit = by_name[self.used].min() >= 0
        places_fit = by_place[self.used].min() >= 0
        if names_fit and (not places_fit or max(known) < len(known) or (by_name == by_place)[self.used].all()):
            return by_name
        if not (names_fit or places_fit):
            raise self.unknown_class(str(self.numbers[self.used[by_name[self.used].argmin()]]), [])
        require(
            not names_fit and list(known) == sorted(known) and len(self.used) == len(known),
            f"{self.images}: its labels may be the classes' names ({min(known)} to {max(known)}) or their places "
            f"(0 to {len(known) - 1}). {_NAME_THE_NUMBERS}",
        )
        return by_place


class Numbering:
    """Maps each set's labels to a model's outputs, given the training set and a trained model's classes.

    A new model's outputs are the training set's labels as they are.

    Attributes:
        count: The number of classes.
        classes: Their names in the order of the model's outputs, if anything names them.
        is_new: Whether the model is yet to be trained.
        order_is_assumed: Whether no name ties a trained model's outputs to the training set's classes.
    """

    def __init__(self, train: ImageSet, test: ImageSet | None, count: int | None, classes: list[str] | None) -> None:
        self._train = _Labels(train)
        given = [str(name) for name in classes or []]
        require(count in (None, len(given)) or not given, f"{len(given)} classes are named for {count} outputs")
        self.is_new = not (count or given)
        if len(self._train.used) < 2 and self.is_new:
            name = train.classes[train.labels[0]] if train.classes else train.labels[0]
            raise InputError(f"data.train ({train}) has only one class with images: all {len(train):,} are '{name}'")
        self._model_has_words = not (as_numbers(given) or all(map(is_placeholder, given, range(len(given)))))
        by_name = self._train.places_by_name(given) if given else None
        self.order_is_assumed = by_name is None and bool(count or given)
        self.count = len(given) or count or self._train.count
        self._outputs = self._outputs_by_number(given, test) if by_name is None else by_name
        self.classes = given if by_name is not None or self._model_has_words else self._train_names() or given or None

    def _outputs_by_number(self, given: list[str], test: ImageSet | None) -> np.ndarray:
        """Return the model's output for each training label, where they share no name."""
        train = self._train
        is_unnamed = all(map(is_placeholder, given, range(len(given))))
        if train.has_words and not is_unnamed and not are_wordnet_ids(given):
            raise train.unknown_class(train.namings[0][train.used[0]], given)
        if not is_unnamed and (spelled := as_numbers(given)):
            return train.places_among_numbers(spelled)
        is_numbered = not train.has_words and (self._model_has_words or self.count != train.count)
        outputs = train.numbers if is_numbered and train.numbers.max() < self.count else np.arange(train.count)
        # With bare numbers, the last classes may have no training image; the test set then shows them.
        fitting = {int(outputs.max()) + 1}
        if test is not None and not train.has_words:
            fitting.add(max(*fitting, int(_Labels(test).numbers.max()) + 1))
        require(
            self.count in fitting,
            f"The checkpoint has {self.count} classes, but data.train ({train.images}) has {train.count}",
        )
        return outputs

    def _train_names(self) -> list[str] | None:
        """Return what the training set calls each of the model's outputs."""
        return self._in_output_order(self._train.namings[0]) if self._train.namings else None

    def _in_output_order(self, names: Sequence[object]) -> list[str]:
        name_of = dict(zip(self._outputs.tolist(), names, strict=True))
        return [str(name_of.get(output, output)) for output in range(self.count)]

    def apply(self, images: ImageSet) -> ImageSet:
        """Return the set with the model's numbering. Bare numbers mean what they mean in the training set."""
        labels = images.labels
        if (labels >= 0).any():
            own = self._train if images is self._train.images else _Labels(images)
            outputs = self._outputs if own is self._train else self._by_name(own)
            if outputs is None:
                outputs = self._by_number(own)
            labels = np.where(labels < 0, -1, outputs[labels])
        return replace(images, labels=labels, classes=self.classes)

    def _by_name(self, own: _Labels) -> np.ndarray | None:
        # The training set's own names come first if it shares none with the model.
        references = [self._in_output_order(names) for names in self._train.namings]
        references.insert(len(references) if self.order_is_assumed else 0, self.classes or [])
        found = (own.places_by_name(known) for known in references if known)
        return next((places for places in found if places is not None), None)

    def _by_number(self, own: _Labels) -> np.ndarray:
        train = self._train
        if own.has_words:
            self._require_words_in_order(own)
        elif train.has_words and not own.images.keeps_id:
            self._require_numbers_in_order(own)
        is_in_model_order = (self._outputs == train.numbers)[train.used].all()
        if train.images.classes and not train.has_words:
            return self._outputs[own.places_among_numbers(train.numbers.tolist())]
        outputs = np.arange(self.count) if is_in_model_order and not train.has_words else self._outputs
        _require_within(own.images, np.where(own.images.labels < 0, -1, own.numbers[own.images.labels]), len(outputs))
        found = outputs[np.minimum(own.numbers, len(outputs) - 1)]
        require(
            found[own.used].min() >= 0,
            f"{own.images} has a label that no training image has, so its class is unknown. {_NAME_THE_NUMBERS}",
        )
        return found

    def _require_words_in_order(self, own: _Labels) -> None:
        """Refuse named classes for the training set's numbers, unless all are there, in an order beyond doubt."""
        names = own.namings[0]
        if self._train.has_words or (self._model_has_words and not are_wordnet_ids(self.classes or [])):
            raise own.unknown_class(names[own.used[0]], self.classes or [])
        require(
            own.count == self.count,
            f"{own.images} has {own.count} classes and data.train has {self.count}, with no names to match. "
            f"{_NAME_THE_NUMBERS}",
        )
        require(
            names != sorted(names) or names == sorted(names, key=natural_key),
            f"{own.images}: its classes can be sorted in two ways, and data.train has only numbers. "
            f"{_NAME_THE_NUMBERS}",
        )

    def _require_numbers_in_order(self, own: _Labels) -> None:
        """Refuse numbers that may mean another order of the training set's sorted names."""
        names = self._train.namings[0]
        numbers = own.numbers[own.used]
        if names != sorted(names) or numbers.max() >= len(names):
            return
        start = f"{own.images} has only numbers, and data.train has only names"
        require(
            not len(numbers) == numbers.max() + 1 < len(names),
            f"{start}; it has {len(numbers)} of the {len(names)} classes, and does not say which. {_NAME_THE_NUMBERS}",
        )
        natural = sorted(names, key=natural_key)
        require(
            all(natural[number] == names[number] and self._outputs[number] == number for number in numbers),
            f"{start}, which can be put in more than one order. {_NAME_THE_NUMBERS}",
        )

    def require_model_order(self, predicted: ArrayLike, labels: ArrayLike) -> None:
        """Check the model's order, named or assumed, against its predictions for training images after `apply`."""
        names = self.classes
        if self.order_is_assumed:
            names = self._train_names() or self._in_output_order(self._train.numbers.tolist())
        require_class_order(predicted, labels, self.count, names)

    def require_set_order(self, predicted: ArrayLike, images: ImageSet) -> None:
        """Check the labels of a set, as `apply` gave it, against the model's predictions for its images."""
        known = images.labels >= 0
        predicted = np.asarray(predicted)[known]
        labels = images.labels[known]
        outputs = better_order(predicted, labels, self.count)
        if outputs is not None:
            label = int(np.bincount(labels[(predicted == outputs[labels]) & (predicted != labels)]).argmax())
            names = self.classes or range(self.count)
            raise InputError(
                f"{images} numbers its classes differently from data.train: its images of '{names[label]}' look like "
                f"'{names[outputs[label]]}'. {_NAME_THE_NUMBERS}"
            )

    def is_matched_by_name(self, images: ImageSet) -> bool:
        """Return whether names tie a set, as its source gave it, to the model's outputs."""
        return self._by_name(_Labels(images)) is not None
