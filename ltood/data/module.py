"""The DataModule: a config's `data` section."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer

from ltood.data.images import CORES, ImageSet
from ltood.data.loading.loaders import EvalLoader, Needs, TrainLoader
from ltood.data.splitting.make import Request, Sources, make_splits
from ltood.data.splitting.splits import Splits
from ltood.errors import require

SourceConfig = str | dict[str, Any] | None
_OF_SPLITS = ("train", "val", "test", "ood", "ood_val", "classes", "num_classes", "counts")


@dataclass(frozen=True)
class Feed:
    """What the loaders are to serve. A method hands this to the data before Lightning asks for them.

    Attributes:
        needs: What the batch at an epoch and a place in it must hold. None if there are no training batches.
        min_area: The smallest share of a large image that a random crop keeps.
    """

    splits: Splits
    seed: int = 0
    needs: Callable[[int, int], Needs] | None = None
    min_area: float = 1.0


class LongTailData(LightningDataModule):
    """The images of a run, as a Lightning DataModule.

    Its attributes `train`, `val`, `test`, `ood`, `ood_val`, `classes`, `num_classes` and `counts` are `load()`'s.
    """

    feed: Feed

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
        shifted: dict[str, SourceConfig] | None = None,
        on_device: bool | None = None,
        exclude: str | None = None,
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
            shifted: Labelled images of the known classes that look different, by name. They should be accepted.
            on_device: Keep large training images in each device's memory if they fit, and crop them there.
            exclude: A file that names training images to leave out, such as some rows of a run's `suspects.csv`.
        """
        super().__init__()
        require(batch_size >= 2, f"data.batch_size must be at least 2, not {batch_size}")
        require(imbalance is None or imbalance >= 1, "data.imbalance is largest class / smallest: 1 or more")
        require((workers or 0) >= 0 and cache_gb >= 0, "data.workers and data.cache_gb cannot be negative")
        given = {"train": train, "val": val, "test": test, "aux": aux, "ood": ood or {}, "ood_val": ood_val or {}}
        given["shifted"] = shifted or {}
        self.sources = Sources(Path(root).expanduser(), given, imbalance, name, optional or [], exclude)
        self.batch_size = batch_size
        self.workers = workers
        self.cache_gb = cache_gb
        self.on_device = on_device
        self._last: tuple[Request, Splits] | None = None

    def arguments(self) -> dict[str, Any]:
        """Return the arguments that make this data again."""
        sources = self.sources
        listing = {
            "root": sources.root,
            "imbalance": sources.imbalance,
            "name": sources.name,
            "exclude": sources.exclude,
        }
        loading = {"batch_size": self.batch_size, "workers": self.workers, "cache_gb": self.cache_gb}
        return {**sources.given, **listing, **loading, "optional": sources.optional, "on_device": self.on_device}

    def load(self, num_classes: int | None = None, classes: list[str] | None = None) -> Splits:
        """List the images, numbered as a trained model's outputs if those are given. No image is checked yet."""
        return make_splits(self.sources, Request(num_classes, classes)) if num_classes or classes else self._listed

    @cached_property
    def _listed(self) -> Splits:
        return make_splits(self.sources, Request())

    @property
    def aux(self) -> ImageSet:
        return self.sources.outliers(self.sources.given["aux"], "data.aux", None)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_SPLITS:
            return getattr(self.load(), name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def splits_for(self, request: Request) -> Splits:
        """Return the splits that a model asks for. Asking again for the same costs nothing."""
        if self._last is None or self._last[0] != request:
            self._last = (request, make_splits(self.sources, request))
        return self._last[1]

    def workers_for(self, devices: int) -> int:
        """Return how many processes decode images for each of a node's `devices`."""
        if self.workers is not None:
            return self.workers
        if "SLURM_CPUS_PER_TASK" in os.environ and "LOCAL_RANK" not in os.environ:  # a task, and its cores, a device
            return min(CORES, 16)
        return min(max(CORES // devices, 1), 16)

    @property
    def _trainer(self) -> Trainer:
        require(hasattr(self, "feed"), "LongTailData makes loaders only for ltood's methods; use `data.train` in yours")
        assert self.trainer is not None
        return self.trainer

    def train_dataloader(self) -> TrainLoader | list[None]:
        trainer, feed = self._trainer, self.feed
        if feed.needs is None:
            return []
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
            cache_bytes=self.cache_gb * 1e9,
            min_area=feed.min_area,
            on_device=bool(self.on_device),
        )

    def val_dataloader(self) -> EvalLoader | list[None]:
        if self._trainer.state.fn == "fit" and self.feed.splits.val is None:
            return []
        return self._eval_loader("val")

    def test_dataloader(self) -> EvalLoader:
        return self._eval_loader("test")

    def predict_dataloader(self) -> EvalLoader:
        return self._eval_loader("test")

    def _eval_loader(self, role: str) -> EvalLoader:
        trainer, splits = self._trainer, self.feed.splits
        require(getattr(splits, role) is not None, f"data.{role} is not set")
        assert splits.preprocessing is not None
        return EvalLoader(
            getattr(splits, role),
            splits.preprocessing,
            trainer.strategy.root_device,
            self.workers_for(trainer.num_devices),
            trainer.global_rank,
            trainer.world_size,
        )
