"""What train and evaluate do around their work."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch.loggers import Logger

from ltood.api.config.parser import RunCLI
from ltood.api.job import cluster
from ltood.api.job.trainer import devices_a_node
from ltood.data.splitting.splits import Splits
from ltood.models.classifier import Classifier
from ltood.pipeline.finish import evaluate_model
from ltood.reporting.outputs.tracking import SafeWandbLogger
from ltood.reporting.publish import publish
from ltood.run.folder import RunFolder
from ltood.run.lock import claimed
from ltood.runtime import processes
from ltood.runtime.progress import is_first_process, note


@contextmanager
def holding(folder: RunFolder, config: dict[str, Any], strategy: Any, loggers: list[Logger]) -> Iterator[None]:
    """The first process holds the run's folder and ends its W&B run."""
    with cluster.job(strategy), claimed(folder, config) if is_first_process() else nullcontext():
        cluster.meet_before_checks(strategy)
        status = 1
        try:
            yield
            status = 0
        finally:
            for logger in loggers:
                if isinstance(logger, SafeWandbLogger):
                    logger.finish(status)


def begin(folder: RunFolder, config: dict[str, Any], loggers: list[Logger], method: str, dataset: str) -> None:
    """Once the inputs have passed their checks, so that a mended command is not taken for a changed one."""
    if is_first_process():
        folder.write_config(config)
        for logger in loggers:
            if isinstance(logger, SafeWandbLogger):
                logger.start(config | {"method": method, "dataset": dataset})


def announce(splits: Splits) -> None:
    """What ltood has done to the sets."""
    for key, copies in splits.left_out.items():
        for rival, count in copies.items():
            note(f"Left out of {key}: {count:,} of its images are copies of images in {rival}.")
    if splits.train.groups is not None and (splits.held_out or not splits.val):
        count = len(set(splits.train.groups.tolist()))
        note(f"data.train has a group column. A split keeps each of its {count:,} groups whole.")
    if splits.held_out and splits.val:
        note(f"There is no val or test set, so {len(splits.val):,} of the training images are held out.")
    if splits.preprocessing and (bits := splits.preprocessing.bits) not in (None, 16):
        note(f"The 16-bit images are read at {bits} bits.")


def evaluate_trained(cli: RunCLI, fabric: Fabric, model: Classifier, splits: Splits, loggers: list[Logger]) -> None:
    """Start the processes, and evaluate a model that needs no more training."""
    cluster.meet(fabric.strategy)
    fabric.launch()
    folder = cli.folder
    workers = cli.datamodule.workers_for(devices_a_node(fabric))
    evaluate_model(model.to(fabric.device), splits, cli.options, folder, workers)
    if fabric.is_global_zero:
        publish(folder, loggers, 0)
    processes.from_first(None)
