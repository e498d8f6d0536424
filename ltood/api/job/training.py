"""The job of `train`. `doctor` runs its checks and nothing else, so the two cannot disagree."""

from collections.abc import Callable
from functools import cached_property

from lightning.fabric import Fabric
from lightning.pytorch import Callback, Trainer

from ltood.api.config.parser import RunConfig
from ltood.api.job import cluster
from ltood.api.job.base import Job, announcements
from ltood.api.job.trainer import as_list, hardware, make_fabric, make_trainer
from ltood.callbacks import OODEvaluation, TrainingCost
from ltood.callbacks.long_job import TimedCheckpoint
from ltood.checkpoints.load import load_classifier
from ltood.checkpoints.own import description_in
from ltood.checkpoints.weightfiles import read_weights
from ltood.data.splitting.splits import Splits
from ltood.errors import require
from ltood.features.extractor import Extractor
from ltood.methods import Method
from ltood.methods.engine.cuda_graphs import slower_than_one
from ltood.models.classifier import Classifier
from ltood.pipeline.checks import require_class_orders
from ltood.run.lock import require_writable
from ltood.runtime.progress import is_first_process, note


class TrainingJob(Job):
    """Trains a model, or goes on where an earlier attempt stopped, and evaluates it."""

    model: Classifier
    splits: Splits

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        options = ("detectors", "every_n_epochs", "tune", "keep", "save_features", "verbose")
        self.evaluation = OODEvaluation(self.folder.path, **{name: config.option(name) for name in options})
        self.learner = config.model
        self.learner.recorder.trainer_config = self.resolved["trainer"]
        self.own_callbacks = self.learner.recorder.config_callbacks = as_list(config.trainer_options["callbacks"])
        # The first process decides this before it starts the others, and writes the model only once they have all met.
        self.is_trained = self.folder.model_file.exists()

    @cached_property
    def trainer(self) -> Trainer:
        options = self.config.trainer_options
        callbacks: list[Callback] = [TrainingCost(), self.evaluation]
        if options["enable_checkpointing"] is not False and not options["barebones"]:
            callbacks.append(TimedCheckpoint(self.folder.last_checkpoint, self.config.option("checkpoint_seconds")))
        stages = self.learner.stages() if isinstance(self.learner, Method) else []
        has_stages = len(stages) > 1 or any(stage.trains != "all" for stage in stages)
        return make_trainer(options, self.folder.path, callbacks, self.loggers, has_idle_parameters=has_stages)

    @cached_property
    def fabric(self) -> Fabric:
        return make_fabric(self.config.trainer_options)

    def checks(self) -> dict[str, Callable[[], None]]:
        """Return all that is checked before the long work, by subject."""
        return {"Output": self._check_output, "Devices": self._check_trainer, "Data": self._check_data}

    def _check_output(self) -> None:
        require_writable(self.folder)
        if is_first_process():
            self.check_folder()

    def check_finished(self) -> None:
        self.learner.recorder.require_same_code(self.folder.results["settings"])

    def require_same_inputs(self) -> None:
        self.learner.prepare(self.config.datamodule)
        self.require_same_images(self.learner.splits)

    def _check_trainer(self) -> None:
        self.learner.check_trainer(self.trainer, self.config.datamodule.batch_size)

    def _check_data(self) -> None:
        """Find the splits and the model: a trained one's, an unfinished one's, or new ones."""
        data, learner = self.config.datamodule, self.learner
        if self.is_trained:
            self.model = load_classifier(self.folder.model_file)
            learner.recorder.require_same_code(self.model.provenance.settings)
            self.splits = data.splits_for(self.model.data_request(continues=True))
        else:
            resumed = description_in(read_weights(self.folder.last_checkpoint)) if self._resumes else None
            learner.recorder.require_same_code(resumed and resumed.provenance.settings)
            learner.prepare(data, resumed)
            self.model, self.splits = learner.classifier, learner.splits
        self.evaluation.check(self.own_callbacks, self.splits, self.model)

    @property
    def _resumes(self) -> bool:
        return self.folder.last_checkpoint.exists()

    def run(self) -> None:
        strategy = (self.fabric if self.is_trained else self.trainer).strategy
        with self.holding(strategy):
            with cluster.checking_once(strategy):
                for check in self.checks().values():
                    check()
            for sentence in announcements(self.splits):
                note(sentence)
            self.begin(self.model.provenance.method, self.splits.name)
            if self.is_trained:
                note(f"{self.folder.model_file} is trained already.")
                require_class_orders(Extractor(self.model.to(self.fabric.strategy.root_device)), self.splits)
                self.evaluate(self.fabric, self.model, self.splits)
            else:
                self._train()

    def _train(self) -> None:
        trainer, splits = self.trainer, self.splits
        note(
            f"{'Resuming' if self._resumes else 'Training'} {self.learner.title} on {splits.name}: "
            f"{len(splits.train):,} images in {splits.num_classes} classes, on {hardware(trainer)}, "
            f"in {'int8' if self.model.int8 else trainer.precision}."
        )
        if isinstance(self.learner, Method) and (
            advice := slower_than_one(self.learner, trainer, self.config.datamodule.batch_size)
        ):
            note(advice)
        cluster.meet(trainer.strategy)
        checkpoint = self.folder.last_checkpoint if self._resumes else None
        trainer.fit(self.learner, datamodule=self.config.datamodule, ckpt_path=checkpoint, weights_only=True)
        require(self.folder.is_finished or not is_first_process(), "The training ended before its first step")
