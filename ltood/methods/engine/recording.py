"""What a training records of itself. The provenance of a model that ltood trains is made here, and nowhere else."""

import base64
from typing import TYPE_CHECKING

from ltood.code_digest import code_digests
from ltood.data.duplicates.identity import training_fingerprint
from ltood.data.splitting.record import Record
from ltood.errors import require
from ltood.methods.engine.earlier_run import with_earlier_cost
from ltood.methods.engine.trainer_settings import callbacks_of, class_path_of, clock_of, trainer_section
from ltood.models.backbones import registered_factory
from ltood.models.heads import HEADS
from ltood.provenance import Cost, Exposure, Provenance, whole_cost, with_point
from ltood.settings import CODE, Settings, only_watches, recipe_of, training_settings

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from ltood.methods.engine.learner import Learner

_TRAINED = "a trained model's checkpoint"


class Recorder:
    """Collects what happens while a learner is fitted, and makes its provenance from that.

    Attributes:
        trainer_config: The `trainer` section of the config, which knows the callbacks' arguments. Without it, the
            Trainer itself is described.
        config_callbacks: The callbacks that this section names, as objects.
        starts_trained: Whether the weights came from a checkpoint that is not being resumed.
        earlier: The provenance of the run that the training started from, if it did.
        cached_images: How many training images came from the feature cache, and so took no time.
    """

    def __init__(self, learner: "Learner") -> None:
        self.learner = learner
        self.history: list[dict[str, float]] = []
        self.trainer_config: dict[str, object] | None = None
        self.config_callbacks: list[Callback] | None = None
        self.starts_trained = False
        self.earlier: Provenance | None = None
        self.cached_images = 0
        self._settings: Settings | None = None

    def add_point(self, point: dict[str, float]) -> None:
        """Add values to this epoch's point of the training curves."""
        self.history = with_point(self.history, point | {"epoch": self.learner.current_epoch + 1})

    def this_epoch(self) -> dict[str, float]:
        """Return the values that this epoch has added to the curves so far."""
        is_current = self.history and self.history[-1]["epoch"] == self.learner.current_epoch + 1
        return self.history[-1] if is_current else {}

    def code(self) -> str | None:
        """Return a digest of all the user's own code that shapes this training, or None if there is none."""
        learner = self.learner
        callbacks = callbacks_of(learner.trainer) if self.config_callbacks is None else self.config_callbacks
        acting = [type(callback) for callback in callbacks if not only_watches(class_path_of(callback))]
        digests = code_digests(type(learner), registered_factory(learner.backbone), HEADS.get(learner.head), *acting)
        return recipe_of(dict(digests))[:8] if digests else None

    def require_same_code(self, settings: Settings | None) -> None:
        """Refuse to go on with a run whose plug-in has been edited. Formats 1 and 2 recorded no code."""
        require(
            (settings or {}).get(CODE) in (None, self.code()),
            "The plug-in's code has changed since this run began, so it would be another model. Use a new --output.",
        )

    def resume(self, saved: Provenance) -> None:
        """Go on from what a checkpoint had recorded."""
        self.require_same_code(saved.settings)
        self.history = saved.history
        self.starts_trained = saved.source == _TRAINED

    def start(self, steps: int) -> None:
        """Note the options that make other runs seeds of this one, for a training of so many steps."""
        learner, trainer = self.learner, self.learner.trainer
        config = {
            "model": {
                "class_path": class_path_of(learner),
                "init_args": {**learner.hparams, "backbone": learner.backbone},
            },
            "trainer": self.trainer_config or trainer_section(trainer),
            "data": {"batch_size": trainer.datamodule.batch_size},  # type: ignore[attr-defined]
        }
        settings = training_settings(config, trainer.world_size, trainer.precision, learner.usual_options())
        if settings.get("trainer.max_steps", 0) > steps:  # a limit that is never reached
            del settings["trainer.max_steps"]
        has_sync = any(type(module).__name__.startswith("SyncBatchNorm") for module in learner.modules())
        aux = learner.splits.aux
        found: Settings = {"trainer.sync_batchnorm": has_sync, "data.aux": aux and training_fingerprint(aux)[:8]}
        found[CODE] = self.code()
        found["model.revision"] = learner.revision > 1 and learner.revision
        if earlier := self.earlier:  # its recipe counts and not its path, so that each seed may start from its own
            found["model.start_from"] = f"{earlier.method} {str(earlier.recipe)[:6]}"
            found["data.aux"] = found["data.aux"] or (earlier.settings or {}).get("data.aux")
        self._settings = settings | {key: value for key, value in found.items() if value}

    def provenance(self) -> Provenance:
        """Return all that is known of the learner's model, as it is now."""
        learner, splits = self.learner, self.learner.splits
        title, progress = learner.progress()
        earlier = self.earlier or Provenance()
        exposure = earlier.exposure
        if splits.aux is not None and splits.aux.digests is not None:
            digests = base64.b64encode((earlier.trained_outliers or b"") + splits.aux.digests.tobytes()).decode()
            exposure = Exposure(digests=digests, left_out=splits.left_out.get("aux", {}))
        return Provenance(
            method=title,
            source=self._source(),
            classes=splits.classes,
            own_detector=learner.own_detector,
            cost=self._cost() if progress else None,
            recipe=recipe_of(self._settings) if self._settings else None,
            settings=self._settings,
            seed=learner.seed,
            progress=progress,
            train_fingerprint=training_fingerprint(splits.train),
            record=Record.of(splits.train, splits.val if splits.val_from_train else None, splits.folds).text,
            class_counts=splits.counts.tolist(),
            held_out=splits.held_out,
            exposure=exposure,
            probe=learner.probe,
            history=self.history,
        )

    def _source(self) -> str | None:
        """Return the weights that the training started from, whose own cost is not known."""
        if self.starts_trained:
            return _TRAINED
        if self.earlier:
            return self.earlier.source
        if self.learner.pretrained:
            return f"the pretrained {self.learner.backbone}"
        return f"the backbone {self.learner.backbone}" if self.learner.probe else None

    def _cost(self) -> Cost | None:
        if (clock := clock_of(self.learner.trainer)) is None:
            return None
        measured = with_earlier_cost(clock.record(), self.earlier) if self.earlier else clock.record()
        cost = whole_cost(measured, self._source())
        return {**cost, "cached_images": self.cached_images} if self.cached_images else cost
