"""The DataModule: a config's `data` section."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from lightning.pytorch import LightningDataModule

from ltood.data.classes.numbering import Numbering, require_labels
from ltood.data.duplicates.checks import identified
from ltood.data.duplicates.roles import spent_outliers, without_copies
from ltood.data.images import CORES, ImageSet
from ltood.data.loading.loaders import EvalLoader, Needs, TrainLoader
from ltood.data.preprocessing import Preprocessing
from ltood.data.sources.source import Source, inner_splits, open_source
from ltood.data.splitting import folds
from ltood.data.splitting.longtail import leftover, long_tail
from ltood.data.splitting.splits import Splits
from ltood.errors import InputError, require

SourceConfig = str | dict[str, Any] | None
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
        hold_out: Whether to take `val` from the training source, if there is neither `val` nor `test`.
        trained_outliers: The digests of the `aux` images that it was trained on, as int64 bytes.
    """

    num_classes: int | None = None
    classes: list[str] | None = None
    preprocessing: Preprocessing | None = None
    aux: slice | None = None
    hold_out: bool = True
    trained_outliers: bytes | None = None


class Feed(Protocol):
    """What the loaders need to know of the module that they feed."""

    splits: Splits
    seed: int

    @property
    def min_area(self) -> float: ...
    def needs(self, epoch: int, batch: int) -> Needs: ...


def _numbered(images: ImageSet, role: str, numbering: Numbering) -> ImageSet:
    try:
        return numbering.apply(images)
    except InputError as error:  # the set may be a config's own, left over from its data
        raise InputError(f"data.{role}: {error} (`--data.{role} null` does without this set.)") from error


def outliers_from(images: ImageSet, option: str, numbering: Numbering | None) -> ImageSet:
    """A set without its labels. Only SC-OOD's stay, in `numbering`; with none, the images that have one are dropped."""
    if not images.keeps_id:
        return replace(images, labels=np.full(len(images), -1), classes=None)
    require((images.labels < 0).any(), f"{option}: every image of {images} counts as ID")
    return numbering.apply(images) if numbering else images.take(images.labels < 0)


class LongTailData(LightningDataModule):
    def __init__(
        self,
        root: str = ".",
        train: SourceConfig = None,
        val: SourceConfig = None,
        test: SourceConfig = None,
        ood: dict[str, SourceConfig] | None = None,
        ood_val: dict[str, SourceConfig] | None = None,
        aux: SourceConfig = None,
        batch_size: int = 256,
        imbalance: float | None = None,
        name: str | None = None,
        workers: int | None = None,
        cache_gb: float = 32,
        optional: list[str] | None = None,
    ) -> None:
        """Where the images are. A source is a folder, a table, a list, Parquet, a .npy or a standard set's name.

        Args:
            root: Relative sources start here.
            train: Labelled training images. A folder with train/ and test/ inside gives those sets too.
            val: Labelled images that are not trained on, for thresholds and tuning. `leftover` takes
                them from what `imbalance` cuts from `train`.
            test: Labelled test images.
            ood: OOD test sets, by name.
            ood_val: OOD sets by name; the only ones that tuning and the choice of the default detector see.
            aux: Auxiliary outliers, for the methods that train on them.
            batch_size: Images a step, over all devices.
            imbalance: Cut `train` to this ratio of largest to smallest class; null leaves it as it is.
            name: What tables and charts call this data; by default it comes from `train`.
            workers: Processes a device that decode large images; by default its share of the cores.
            cache_gb: Most temporary disk space a node for downscaled copies of large images.
            optional: Paths that need not exist. A set that has one of them as its source is then done without.
        """
        super().__init__()
        require(batch_size >= 2, f"data.batch_size must be at least 2, not {batch_size}")
        require(imbalance is None or imbalance >= 1, "data.imbalance is largest class / smallest: 1 or more")
        require((workers or 0) >= 0 and cache_gb >= 0, "data.workers and data.cache_gb cannot be negative")
        self.root = Path(root).expanduser()
        self.sources: dict[str, Any] = {"train": train, "val": val, "test": test, "aux": aux}
        self.sources |= {"ood": ood or {}, "ood_val": ood_val or {}}
        self.batch_size = batch_size
        self.imbalance = imbalance
        self.name = name
        self.workers = workers
        self.cache_gb = cache_gb
        self.optional = optional or []
        self._opened: dict[str, tuple[ImageSet, float]] = {}
        self._last: tuple[Request, Splits] | None = None

    def load(self, num_classes: int | None = None, classes: list[str] | None = None) -> Splits:
        """List the images, numbered as a trained model's outputs if those are given. No image is checked yet."""
        return self.splits_for(Request(num_classes, classes))

    def splits_for(self, request: Request) -> Splits:
        if self._last is None or self._last[0] != request:
            splits = self.listed(request)
            if request.preprocessing:
                splits = without_copies(
                    identified(splits, request.preprocessing), spent_outliers(request.trained_outliers)
                )
            self._last = (request, splits)
        return self._last[1]

    def __getattr__(self, name: str) -> Any:
        """`train`, `classes`, `counts` and the like are those of the splits that were last loaded."""
        if name in ("train", "val", "test", "ood", "ood_val", "classes", "num_classes", "counts"):
            return getattr(self._last[1] if self._last else self.load(), name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    @property
    def aux(self) -> ImageSet:
        return self._outliers(self.sources["aux"], "data.aux", None)

    def training_source(self) -> ImageSet:
        """All of `train`, in its own numbering."""
        return self._labelled(self._present_sources()["train"], "train")

    def listed(self, request: Request) -> Splits:
        """The sets with their classes matched and a missing `val` made, before any image is checked."""
        sources = self._present_sources()
        whole = self._labelled(sources["train"], "train")
        given = {
            role: self._labelled(sources[role], role)
            for role in ("val", "test")
            if sources[role] not in (None, LEFTOVER)
        }
        test = given.get("test")
        numbering = Numbering(whole, test, request.num_classes, request.classes)
        require(numbering.count >= 2, f"data.train ({whole}) has only one class")
        whole = numbering.apply(whole)
        kept = long_tail(whole.labels, self.imbalance) if self.imbalance else np.ones(len(whole), dtype=bool)
        train, val = whole.take(kept), None
        if sources["val"] == LEFTOVER:
            val = whole.take(leftover(whole.labels, kept)) or None
        elif "val" in given:
            val = _numbered(given["val"], "val", numbering)
        holds_out = request.hold_out and val is None and test is None
        if holds_out:
            chosen = folds.held_out(train)
            require(chosen.any(), f"data.train ({train}) has too few different images to hold some out; add data.val")
            train, val = train.take(~chosen), train.take(chosen)
        ood, ood_val = (
            {name: self._outliers(source, f"data.{role}.{name}", numbering) for name, source in sources[role].items()}
            for role in ("ood", "ood_val")
        )
        for name in ood_val:
            require(f"val_{name}" not in ood, f"data.ood.val_{name} would be taken for data.ood_val.{name}; rename it")
        aux = self.aux.take(request.aux) if request.aux else None
        return Splits(
            train=train,
            val=val,
            test=test and _numbered(test, "test", numbering),
            ood=ood,
            ood_val=ood_val,
            aux=aux,
            name=self.name or self._name_from(train),
            num_classes=numbering.count,
            classes=numbering.classes,
            ood_groups=self._ood_groups(sources["ood"]),
            numbering=numbering,
            unnamed=tuple(role for role, images in given.items() if not numbering.is_matched_by_name(images)),
            held_out=holds_out,
            load_seconds=self._opened["data.train"][1] + (self._opened["data.aux"][1] if aux else 0),
        )

    def _present_sources(self) -> dict[str, Any]:
        """The config's sources less the absent optional ones, and with those that lie inside `train`."""

        def is_present(source: Any) -> bool:
            is_optional = isinstance(source, str) and source in self.optional
            return source is not None and (not is_optional or (self.root / source).exists())

        sources = {role: self.sources[role] if is_present(self.sources[role]) else None for role in ("val", "test")}
        for role in ("ood", "ood_val"):
            sources[role] = {str(name): source for name, source in self.sources[role].items() if is_present(source)}
        train = self.sources["train"]
        require(train is not None, "data.train is not set; give --data.train FOLDER, or a --config that names the data")
        try:
            inner = inner_splits(train, self.root) if isinstance(train, str | os.PathLike | dict) else {}
        except (InputError, OSError) as error:
            raise InputError(f"data.train: {error}") from error
        for role in sources.keys() & inner.keys():
            if sources[role] in (None, {}):
                sources[role] = {INNER_OOD: inner[role]} if role.startswith("ood") else inner[role]
        return sources | {"train": inner.get("train", train)}

    def _open(self, source: Any, option: str, labelled: bool) -> ImageSet:
        if option not in self._opened:
            start = time.perf_counter()
            images = open_source(source, option, self.root, labelled)
            self._opened[option] = (images, time.perf_counter() - start)
        return self._opened[option][0]

    def _labelled(self, source: Any, role: str) -> ImageSet:
        images = self._open(source, f"data.{role}", labelled=True)
        require_labels(images)
        return replace(images, keeps_id=False)

    def _outliers(self, source: Any, option: str, numbering: Numbering | None) -> ImageSet:
        return outliers_from(self._open(source, option, labelled=False), option, numbering)

    @staticmethod
    def _ood_groups(sources: dict[str, Any]) -> dict[str, str]:
        mappings = {name: source for name, source in sources.items() if isinstance(source, dict)}
        groups = {name: Source.parse(source, f"data.ood.{name}").group for name, source in mappings.items()}
        return {name: group for name, group in groups.items() if group}

    def _name_from(self, train: ImageSet) -> str:
        origin = Path(str(train))
        name = origin.stem.partition(":")[0]
        if not name or name.lower().startswith("train"):
            name = origin.absolute().parent.name if name else origin.absolute().name
        return f"{name}_lt{self.imbalance:g}" if self.imbalance else name

    def workers_for(self, devices: int) -> int:
        """How many processes decode images for each of a node's `devices`."""
        if self.workers is not None:
            return self.workers
        if "SLURM_CPUS_PER_TASK" in os.environ:  # the affinity is this task's own
            return min(CORES, 16)
        return min(max(CORES // devices, 1), 16)

    # Lightning asks for the loaders once the method has set itself up on this data.

    def _trainer(self) -> Any:
        assert self.trainer is not None
        return self.trainer

    def train_dataloader(self) -> Any:
        trainer = self._trainer()
        feed: Feed = trainer.lightning_module
        if not feed.needs(0, 0).views:  # a method that reads the images itself has one step, with no batch
            return range(1)
        assert feed.splits.preprocessing is not None
        batches = trainer.fit_loop.epoch_loop.batch_progress
        return TrainLoader(
            feed.splits.train,
            feed.splits.aux,
            feed.splits.preprocessing,
            self.batch_size,
            position=lambda: (trainer.current_epoch, batches.current.completed),
            needs=feed.needs,
            seed=feed.seed,
            rank=trainer.global_rank,
            world=trainer.world_size,
            device=trainer.strategy.root_device,
            workers=self.workers_for(trainer.num_devices),
            cache_bytes=self.cache_gb * 1e9 / trainer.num_devices,
            min_area=feed.min_area,
        )

    def val_dataloader(self) -> Any:
        trainer = self._trainer()
        feed: Feed = trainer.lightning_module
        if trainer.state.fn == "fit" and (feed.splits.val is None or not feed.needs(0, 0).views):
            return []
        return self._eval_loader("val")

    def test_dataloader(self) -> EvalLoader:
        return self._eval_loader("test")

    def predict_dataloader(self) -> EvalLoader:
        return self._eval_loader("test")

    def _eval_loader(self, role: str) -> EvalLoader:
        trainer = self._trainer()
        splits = trainer.lightning_module.splits
        require(getattr(splits, role) is not None, f"data.{role} is not set")
        return EvalLoader(
            getattr(splits, role),
            splits.preprocessing,
            trainer.strategy.root_device,
            self.workers_for(trainer.num_devices),
            trainer.global_rank,
            trainer.world_size,
        )
