"""The step from a config's sources to a run's splits."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ltood.data.classes.numbering import Numbering, require_labels
from ltood.data.duplicates.checks import identified
from ltood.data.duplicates.roles import MOST_COPIES, option_of, without_copies
from ltood.data.excluding import without_listed
from ltood.data.images import ImageSet
from ltood.data.junk import without_junk
from ltood.data.preprocessing import Preprocessing
from ltood.data.sources.settings import question
from ltood.data.sources.source import Source, inner_splits, open_source
from ltood.data.splitting import folds
from ltood.data.splitting.longtail import leftover, long_tail
from ltood.data.splitting.record import ChangedError, Found, Remembered
from ltood.data.splitting.splits import Splits
from ltood.errors import InputError, require

LEFTOVER = "leftover"
INNER_OOD = "unknown"  # the name of an `ood/` or `ood_val/` that lies inside the training folder


@dataclass(frozen=True)
class Request:
    """What a model asks of the data.

    Attributes:
        num_classes: A trained model's number of outputs.
        classes: Their names, if it has them.
        preprocessing: With this, the images are checked, and copies across the sets are left out.
        aux: Which part of `aux` it trains on.
        hold_out: Whether to draw `val` from the training source, if there is neither `val` nor `test`.
        trained_outliers: The digests of the `aux` images that it was trained on, as int64 bytes.
        record: The training images that it remembers. Where the source holds them, they are the split.
        continues: Whether the run that began on those images goes on, so that no others will do.
        drops_junk: Whether to leave blank images and noise out of the training source.
    """

    num_classes: int | None = None
    classes: list[str] | None = None
    preprocessing: Preprocessing | None = None
    aux: slice | None = None
    hold_out: bool = True
    trained_outliers: bytes | None = None
    record: Remembered | None = None
    continues: bool = False
    drops_junk: bool = False


@dataclass
class Sources:
    """Where a run's images lie. Each source is read once, when it is first needed.

    Attributes:
        given: The source of each role. `ood`, `ood_val` and `shifted` map names to sources.
        exclude: A file that lists training images to leave out.
        seconds: How long each source took to read, by its option.
    """

    root: Path
    given: dict[str, Any]
    imbalance: float | None = None
    name: str | None = None
    optional: list[str] = field(default_factory=list)
    exclude: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    _opened: dict[str, ImageSet] = field(default_factory=dict)

    @cached_property
    def present(self) -> dict[str, Any]:
        """The sources less the absent optional ones, and with those that lie inside `train`."""

        def is_present(source: object) -> bool:
            is_absent = isinstance(source, str) and source in self.optional and not (self.root / source).exists()
            return source is not None and not is_absent

        sources = {role: self.given[role] if is_present(self.given[role]) else None for role in ("val", "test")}
        for role in ("ood", "ood_val", "shifted"):
            sources[role] = {str(name): source for name, source in self.given[role].items() if is_present(source)}
        train = self.given["train"]
        require(train is not None, "data.train is not set; give --data.train FOLDER, or a --config that names the data")
        inner = inner_splits(train, self.root)
        for role in sources.keys() & inner.keys():
            if sources[role] in (None, {}):
                sources[role] = {INNER_OOD: inner[role]} if role.startswith("ood") else inner[role]
        return sources | {"train": inner.get("train", train)}

    def labelled(self, source: object, role: str) -> ImageSet:
        """Read a set of known images, in its own numbering."""
        images = self._open(source, f"data.{role}", labelled=True)
        require_labels(images)
        return replace(images, keeps_id=False)

    def training_source(self) -> ImageSet:
        """Read all of `train` that is not excluded, in its own numbering."""
        images = self.labelled(self.present["train"], "train")
        return without_listed(images, self.root / Path(self.exclude).expanduser()) if self.exclude else images

    def outliers(self, source: object, option: str, numbering: Numbering | None) -> ImageSet:
        """Read a set without its labels. Only SC-OOD's stay, in `numbering`; with none, those images are dropped."""
        images = self._open(source, option, labelled=False)
        if not images.keeps_id:
            return replace(images, labels=np.full(len(images), -1), classes=None)
        require((images.labels < 0).any(), f"{option}: every image of {images} counts as ID")
        return numbering.apply(images) if numbering else images.take(images.labels < 0)

    def _open(self, source: object, option: str, labelled: bool) -> ImageSet:
        if option not in self._opened:
            start = time.perf_counter()
            self._opened[option] = open_source(source, option, self.root, labelled)
            self.seconds[option] = time.perf_counter() - start
        return self._opened[option]


def make_splits(sources: Sources, request: Request) -> Splits:
    """Return the sets of a run. With a preprocessing they are checked, and no image stands in two roles."""
    splits = list_splits(sources, request)
    if request.preprocessing is None:
        return splits
    splits = without_copies(identified(splits, request.preprocessing), aux_digests(request.trained_outliers))
    return _without_trained(splits, request.record) if request.record and splits.changed_since_training else splits


def aux_digests(digests: bytes | None) -> dict[str, np.ndarray]:
    """Return the `aux` images that a model remembers, as `without_copies` takes them."""
    return {"aux": np.frombuffer(digests, np.int64)} if digests else {}


def list_splits(sources: Sources, request: Request) -> Splits:
    """Return the sets with their classes matched and a missing `val` made, before any image is checked."""
    present = sources.present
    source = sources.training_source()
    whole = _without_new_classes(source, request)
    given = {
        role: sources.labelled(present[role], role) for role in ("val", "test") if present[role] not in (None, LEFTOVER)
    }
    shifted = {name: sources.labelled(source, f"shifted.{name}") for name, source in present["shifted"].items()}
    numbering = Numbering(whole, given.get("test"), request.num_classes, request.classes)
    require(numbering.count >= 2, f"data.train ({whole}) has only one class")
    whole = replace(numbering.apply(whole), bits=request.preprocessing.bits if request.preprocessing else None)
    whole, junk = without_junk(whole) if request.drops_junk else (whole, None)
    usable = len(source) - (len(junk.images) if junk else 0)
    numbered = {role: _numbered(images, role, numbering, present) for role, images in given.items()}
    wants_leftover = present["val"] == LEFTOVER
    found, change = _divided(whole, sources.imbalance, request, wants_leftover, has_other_sets=bool(given))
    own_val = None if "val" in given else found.val
    ood, ood_val = (
        {name: sources.outliers(source, f"data.{role}.{name}", numbering) for name, source in present[role].items()}
        for role in ("ood", "ood_val")
    )
    for name in ood_val:
        require(f"val_{name}" not in ood, f"data.ood.val_{name} would be taken for data.ood_val.{name}; rename it")
    aux = sources.outliers(sources.given["aux"], "data.aux", None).take(request.aux) if request.aux else None
    labelled = given | {f"shifted_{name}": images for name, images in shifted.items()}
    return Splits(
        train=found.train,
        val=numbered.get("val", own_val),
        test=numbered.get("test"),
        shifted={name: _numbered(images, f"shifted.{name}", numbering, present) for name, images in shifted.items()},
        ood=ood,
        ood_val=ood_val,
        aux=aux,
        name=sources.name or _name_of(found.train, sources.imbalance),
        num_classes=numbering.count,
        classes=numbering.classes,
        ood_groups=ood_groups(present["ood"]),
        numbering=numbering,
        unnamed=tuple(key for key, images in labelled.items() if not numbering.is_matched_by_name(images)),
        val_from_train=own_val is not None,
        held_out=own_val is not None and found.held_out,
        folds=found.folds,
        changed_since_training=change,
        passed_over=0 if sources.imbalance else usable - len(found.train) - len(found.val or ()),
        junk=junk,
        load_seconds=sources.seconds["data.train"] + (sources.seconds["data.aux"] if aux else 0),
    )


def _without_new_classes(source: ImageSet, request: Request) -> ImageSet:
    """Pass over the classes that a training source has gained, if it still has all of a remembering model's."""
    known = set(request.classes or ())
    if not (request.record and known and known < set(source.classes or ())):
        return source
    is_known = np.array([name in known for name in source.classes or ()])
    return source.take(is_known[source.labels])


def _divided(
    whole: ImageSet, imbalance: float | None, request: Request, wants_leftover: bool, has_other_sets: bool
) -> tuple[Found, str | None]:
    """Divide the training source as the record says, or else anew. Also return why a record does not fit it."""
    kept = long_tail(whole.labels, imbalance) if imbalance else np.ones(len(whole), dtype=bool)
    found, change = Found(whole.take(kept), None), None
    try:
        found = request.record.find(whole, kept) if request.record else found
    except ChangedError as error:
        change = str(error)
    require(
        not (change and request.continues),
        f"The training images or labels have changed since this run began: {change}. Use a new output folder.",
    )
    train = found.train
    if not (wants_leftover or found.held_out):
        found = found._replace(val=None)
    if wants_leftover and not found.val:
        found = found._replace(val=whole.take(leftover(whole.labels, np.isin(whole.rows, train.rows), whole.groups)))
    if not found.val and request.hold_out and not has_other_sets:
        chosen = folds.held_out(replace(train, bits=None))  # so that every model gets the same split
        require(chosen.any(), f"data.train ({train}) has too few different images to hold some out; add data.val")
        found = Found(train.take(~chosen), train.take(chosen), held_out=True)
    return found._replace(val=found.val or None), change


def _without_trained(splits: Splits, record: Remembered) -> Splits:
    """Leave the images that a model was trained on out of every set but `train`, and mark them there."""
    sets, left_out = splits.by_key(), dict(splits.left_out)
    for role, key, images in splits.items():
        is_trained = record.trained_among(images)
        if role != "train" and is_trained is not None and is_trained.any():
            require(
                is_trained.mean() <= MOST_COPIES,
                f"{option_of(role, key)}: the model was trained on {is_trained.sum():,} of its {len(images):,} images, "
                f"such as {images.name(int(is_trained.argmax()))}. Give images that it has not seen.",
            )
            sets[key] = images.take(~is_trained)
            earlier = left_out.get(key, {})
            left_out[key] = earlier | {"train": earlier.get("train", 0) + int(is_trained.sum())}
    is_trained = record.trained_among(splits.train)
    unseen = None if is_trained is None else ~is_trained
    return replace(splits, **splits.arranged(sets), left_out=left_out, unseen=unseen)


def _numbered(images: ImageSet, role: str, numbering: Numbering, present: dict[str, Any]) -> ImageSet:
    try:
        return numbering.apply(images)
    except InputError as error:  # the set may be a config's own, left over from its data
        options = [f"--data.{role} null"]
        if isinstance(present["train"], dict) and present["train"].get("part_of"):  # it would be found there again
            parts = {f"data.{own}": present[own] for own in ("train", "val", "test") if own != role}
            options += [
                replace(Source.parse(part, key), part_of=None).option()
                for key, part in parts.items()
                if isinstance(part, dict)
            ]
        found = f"data.{role}: {str(error).rstrip('.')}. To do without this set:"
        raise InputError(question(found, " ".join(options))) from error


def ood_groups(sources: dict[str, Any]) -> dict[str, str]:
    """Return the group, such as near or far, of each OOD set that names one."""
    mappings = {name: source for name, source in sources.items() if isinstance(source, dict)}
    groups = {name: Source.parse(source, f"data.ood.{name}").group for name, source in mappings.items()}
    return {name: group for name, group in groups.items() if group}


def _name_of(train: ImageSet, imbalance: float | None) -> str:
    origin = Path(str(train))
    name = origin.stem.partition(":")[0]
    if not name or name.lower().startswith("train"):
        name = origin.absolute().parent.name if name else origin.absolute().name
    return f"{name}_lt{imbalance:g}" if imbalance else name
