"""The DataModule: a config's `data` section."""

import os
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule

from ltood.data import resident
from ltood.data.classes import Numbering, require_labels
from ltood.data.images import ImageSet
from ltood.data.loaders import TrainLoader
from ltood.data.longtail import leftover, long_tail
from ltood.data.sources import Source, open_source
from ltood.errors import require
from ltood.preprocessing import Preprocessing

SourceConfig = str | dict[str, Any] | None
LEFTOVER = "leftover"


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
    ) -> None:
        """Where the images are. A source is a folder, a list, Parquet, a .npy or a standard set's name.

        Args:
            root: Relative sources start here.
            train: Labelled training images.
            val: Labelled images that are not trained on, for thresholds and tuning. `leftover` takes
                them from what `imbalance` cuts from `train`.
            test: Labelled test images.
            ood: OOD test sets, by name.
            ood_val: OOD sets by name; the only ones that tuning sees.
            aux: Auxiliary outliers, for the methods that train on them.
            batch_size: Images a step, over all devices.
            imbalance: Cut `train` to this ratio of largest to smallest class; null leaves it as it is.
            name: What tables and charts call this data; by default it comes from `train`.
            workers: Processes a device that decode large images; by default its share of the cores.
            cache_gb: Most temporary disk space a node for downscaled copies of large images.
        """
        super().__init__()
        require(batch_size >= 2, f"data.batch_size must be at least 2, not {batch_size}")
        require(imbalance is None or imbalance >= 1, "data.imbalance is largest class / smallest: 1 or more")
        require((workers or 0) >= 0 and cache_gb >= 0, "data.workers and data.cache_gb cannot be negative")
        self.root = Path(root).expanduser()
        self.sources = {"train": train, "val": val, "test": test, "aux": aux}
        self.ood_sources = {"ood": ood or {}, "ood_val": ood_val or {}}
        self.batch_size, self.imbalance, self.cache_gb = batch_size, imbalance, cache_gb
        self._name, self._workers = name, workers
        self.load_seconds = 0.0  # spent on the training images before the loop; part of the cost
        self._numbering: Numbering | None = None

    def load(self, num_classes: int | None = None, classes: list[str] | None = None) -> None:
        """Read the labelled sets, numbered as a trained model's outputs if those are given."""
        if self._numbering is not None:
            return
        start = time.perf_counter()
        whole = self._labelled("train")
        self.load_seconds += time.perf_counter() - start
        test = self._labelled("test")
        self._numbering = Numbering(whole, test, num_classes, classes)
        whole, self.test = self._numbering.apply(whole), self._numbering.apply(test)
        kept = long_tail(whole.labels, self.imbalance) if self.imbalance else np.ones(len(whole), bool)
        self.train = whole.take(kept)
        self.num_classes, self.classes = self._numbering.count, self._numbering.classes
        require(self.num_classes >= 2, f"data.train ({whole}) has only one class")
        self.counts = np.bincount(self.train.labels, minlength=self.num_classes)
        self.val: ImageSet | None = None
        if self.sources["val"] == LEFTOVER:
            self.val = whole.take(leftover(whole.labels, kept)) or None
        elif self.sources["val"] is not None:
            self.val = self._numbering.apply(self._labelled("val"))

    def _labelled(self, role: str) -> ImageSet:
        require(self.sources[role] is not None, f"data.{role} is not set; give a --config that names the data")
        images = open_source(self.sources[role], f"data.{role}", self.root, labelled=True)
        require_labels(images)
        return replace(images, keeps_id=False)

    def _unlabelled(self, source: Any, key: str) -> ImageSet:
        images = open_source(source, key, self.root, labelled=False)
        if images.keeps_id:
            assert self._numbering is not None
            require((images.labels < 0).any(), f"{key}: every image of {images} counts as ID")
            return self._numbering.apply(images)
        return replace(images, labels=np.full(len(images), -1), classes=None)

    def _ood(self, role: str) -> dict[str, ImageSet]:
        named = self.ood_sources[role].items()
        return {str(k): self._unlabelled(v, f"data.{role}.{k}") for k, v in named if v is not None}

    # The sets below are read on first use, so a run needs only those that it uses.
    @cached_property
    def ood(self) -> dict[str, ImageSet]:
        sets = self._ood("ood")
        require(sets, "data.ood names no OOD set")
        return sets

    @cached_property
    def ood_val(self) -> dict[str, ImageSet]:
        return self._ood("ood_val")

    @cached_property
    def aux(self) -> ImageSet:
        start = time.perf_counter()
        images = self._unlabelled(self.sources["aux"], "data.aux")
        self.load_seconds += time.perf_counter() - start
        return images

    @property
    def ood_groups(self) -> dict[str, str]:
        named = ((k, v) for k, v in self.ood_sources["ood"].items() if isinstance(v, dict))
        return {str(k): group for k, v in named if (group := Source.parse(v, f"data.ood.{k}").group)}

    @property
    def title(self) -> str:
        if self._name:
            return self._name
        origin = Path(str(self.train))
        stem = origin.stem.partition(":")[0]
        if stem.lower().startswith("train"):
            stem = origin.absolute().parent.name
        return f"{stem}_lt{self.imbalance:g}" if self.imbalance else stem

    @property
    def workers(self) -> int:
        if self._workers is not None:
            return self._workers
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        if "SLURM_CPUS_PER_TASK" in os.environ:  # the affinity is this task's own
            return min(cores, 16)
        return min(max(cores // (self.trainer.num_devices if self.trainer else 1), 1), 16)

    def check(self, images: ImageSet, preprocessing: Preprocessing, for_training: bool = False) -> None:
        """Find unreadable images now. Small ones are decoded, once and for all."""
        _ = images.digests
        if resident.is_small(images, preprocessing):
            start = time.perf_counter()
            resident.pixels(images, preprocessing)
            self.load_seconds += (time.perf_counter() - start) * for_training

    def train_dataloader(self) -> TrainLoader:
        trainer = self.trainer
        assert trainer is not None
        method: Any = trainer.lightning_module
        progress = trainer.fit_loop.epoch_loop.batch_progress
        return TrainLoader(
            self.train,
            method.aux,
            method.classifier.preprocessing,
            self.batch_size,
            position=lambda: (trainer.current_epoch, progress.current.completed),
            needs=method.needs,
            seed=method.seed,
            rank=trainer.global_rank,
            world=trainer.world_size,
            device=trainer.strategy.root_device,
            workers=self.workers,
            cache_bytes=self.cache_gb * 1e9 / trainer.num_devices,
            min_area=method.augment.min_area,
        )
