"""What `train` and `evaluate` do around their work: hold the folder, start the loggers, and evaluate a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from lightning.fabric import Fabric
from lightning.pytorch.loggers import Logger

from ltood.api.config.parser import RunConfig
from ltood.api.job import cluster
from ltood.api.job.trainer import as_list, devices_a_node, hardware
from ltood.checkpoints.foreign.custom import Network
from ltood.data.classes.describe import describe
from ltood.data.duplicates.identity import is_identified, training_fingerprint
from ltood.data.splitting.splits import Splits
from ltood.errors import AlreadyFinishedError, require
from ltood.models.classifier import Classifier
from ltood.pipeline.finish import finish_model, require_no_failure
from ltood.reporting.outputs.tracking import SafeWandbLogger
from ltood.reporting.publish import publish
from ltood.run.lock import locked, require_same_run
from ltood.runtime import processes
from ltood.runtime.progress import is_first_process, note


class Job:
    """One call of `train` or `evaluate`.

    Attributes:
        resolved: The config that the run's folder keeps.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.resolved = config.resolved()
        self.folder = config.folder
        self.loggers = self._make_loggers()

    @classmethod
    def run_command(cls, workflow: Callable[..., object], args: list[str]) -> None:
        """Run the job in a process that is its own, and that Lightning may start again for each device."""
        cluster.keep_freed_memory()
        cls(RunConfig(args, workflow)).run()

    def run(self) -> None:
        raise NotImplementedError

    def _make_loggers(self) -> list[Logger]:
        """Return the config's own loggers, and W&B unless it is turned off."""
        options, tracking = self.config.trainer_options, self.config.config_init["wandb"]
        loggers = as_list(options["logger"])
        if options["logger"] is False or options["barebones"] or tracking.chosen_mode() == "disabled":
            return loggers
        return [*loggers, SafeWandbLogger(tracking, self.folder.path)]

    def check_folder(self) -> None:
        """Refuse a folder that holds another run, or this one finished."""
        folder = self.folder
        require_same_run(folder, self.resolved, self.config.model.usual_options() if "model" in self.resolved else {})
        if folder.is_finished:
            require(not self.config.in_memory.values, f"{folder} already holds a finished run. Use a new output.")
            self.check_finished()
            require_no_failure(folder)
            raise AlreadyFinishedError(f"{folder} holds a finished run of this config, which is never overwritten.")

    def check_finished(self) -> None:
        """Refuse a finished run of this config that this job would not give again."""

    def require_same_inputs(self) -> None:
        """Refuse a finished run whose images or weights have changed since. This reads them, so it takes a while."""
        raise NotImplementedError

    def require_same_images(self, splits: Splits) -> None:
        """Compare each set that is small enough to be identified before the network sees it with the run's."""
        recorded = self.folder.results["data"]["fingerprints"]
        for key, images in splits.by_key().items():
            require(
                key not in recorded or not is_identified(images) or training_fingerprint(images) == recorded[key],
                f"{self.folder} holds a finished run, and the images of {key} have changed since. Use a new output.",
            )

    @contextmanager
    def holding(self, strategy: cluster.Strategy) -> Iterator[None]:
        """Hold the run's folder on the first process, and end its W&B run."""
        with cluster.job(strategy), locked(self.folder) if is_first_process() else nullcontext():
            if is_first_process():
                self.check_folder()
            cluster.meet_before_checks(strategy)
            status = 1
            try:
                yield
                status = 0
            finally:
                for logger in self.loggers:
                    if isinstance(logger, SafeWandbLogger):
                        logger.finish(status)
                if is_first_process() and self.folder.is_finished:
                    self.folder.last_checkpoint.unlink(missing_ok=True)

    def begin(self, method: str, dataset: str) -> None:
        """Write the config and start W&B. That waits for the checks, or a mended command would count as changed."""
        if is_first_process():
            self.folder.write_config(self.resolved)
            for logger in self.loggers:
                if isinstance(logger, SafeWandbLogger):
                    logger.start(self.resolved | {"method": method, "dataset": dataset})

    def evaluate(self, fabric: Fabric, model: Classifier, splits: Splits, network: Network | None = None) -> None:
        """Start the processes, and evaluate a model that needs no more training."""
        note(f"Evaluating on {hardware(fabric)}.")
        cluster.meet(fabric.strategy)
        fabric.launch()
        workers = self.config.datamodule.workers_for(devices_a_node(fabric))
        finish_model(model.to(fabric.device), splits, self.config.scoring, self.folder, workers, network)
        if fabric.is_global_zero:
            self.publish()
        processes.from_first(None)
        if fabric.is_global_zero:
            require_no_failure(self.folder)

    def publish(self) -> None:
        publish(self.folder, self.loggers, 0, self.config.option("verbose"))


def announcements(splits: Splits) -> Iterator[str]:
    """Yield what ltood understood of the sets, and what it has done to them."""
    yield from describe(splits)
    if splits.passed_over:
        yield f"{splits.passed_over:,} images of data.train are passed over, as the model was made without them."
    if change := splits.changed_since_training:
        yield f"data.train is not what the model was trained on: {change}. The detectors are fitted to it as it is."
    if splits.preprocessing and (bits := splits.preprocessing.bits) not in (None, 16):
        yield f"The 16-bit images are read at {bits} bits."
