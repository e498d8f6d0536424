"""What a method needs of the Trainer that fits it, and what it records of it."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler, LearningRateFinder

from ltood.errors import require
from ltood.settings import TRAINER_OPTIONS, training_settings


def require_float32_weights(precision: str) -> None:
    require(
        precision == "32-true" or not precision.endswith("-true"),
        f"trainer.precision {precision} would change the type of the weights, which ltood's optimisers, detectors "
        "and checkpoints take to be float32. Use bf16-mixed or 32-true.",
    )


def require_fixed_steps(callbacks: list[Any]) -> None:
    for callback in callbacks:
        require(
            not isinstance(callback, BatchSizeFinder | GradientAccumulationScheduler | LearningRateFinder),
            f"{type(callback).__name__} changes the steps of a training, over which ltood has laid out its schedule "
            "and stages. Set the value in the config; `ltood compare --vary` tries several.",
        )


def settings_in_python(method: LightningModule) -> dict[str, Any]:
    """The `training_settings` of a method that no config describes. A callback is known by its plain attributes."""
    trainer: Any = method.trainer
    options = {key: getattr(trainer, key, None) for key in TRAINER_OPTIONS}
    options["callbacks"] = [
        {
            "class_path": class_path_of(callback),
            "init_args": {k: v for k, v in vars(callback).items() if isinstance(v, bool | int | float | str)},
        }
        for callback in trainer.callbacks
    ]
    model = {"class_path": class_path_of(method), "init_args": dict(method.hparams)}
    config = {"model": model, "trainer": options, "data": {"batch_size": trainer.datamodule.batch_size}}
    settings = training_settings(config, trainer.world_size, trainer.precision)
    if any(type(module).__name__.startswith("SyncBatchNorm") for module in method.modules()):
        settings["trainer.sync_batchnorm"] = True
    return settings


def class_path_of(instance: object) -> str:
    kind = type(instance)
    module = "ltood.methods" if kind.__module__.startswith("ltood.methods.") else kind.__module__
    return f"{module}.{kind.__qualname__}"
