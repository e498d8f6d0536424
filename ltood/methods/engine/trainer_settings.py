"""What a method needs of the Trainer that fits it, and what it records of it."""

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler, LearningRateFinder

from ltood.errors import require
from ltood.provenance import Clock
from ltood.settings import TRAINER_OPTIONS


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return getattr(trainer, "callbacks", [])  # which Lightning sets, but does not declare


def clock_of(trainer: Trainer) -> Clock | None:
    """Return the callback that measures the cost, if the trainer has one."""
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, Clock)), None)


def require_float32_weights(trainer: Trainer) -> None:
    """Refuse a precision that changes the type of the weights."""
    require(
        trainer.precision == "32-true" or not trainer.precision.endswith("-true"),
        f"trainer.precision {trainer.precision} would change the type of the weights, which ltood's optimisers, "
        "detectors and checkpoints take to be float32. Use bf16-mixed or 32-true.",
    )


def require_fixed_steps(trainer: Trainer) -> None:
    """Refuse callbacks that change the number or size of the steps."""
    for callback in callbacks_of(trainer):
        require(
            not isinstance(callback, BatchSizeFinder | GradientAccumulationScheduler | LearningRateFinder),
            f"{type(callback).__name__} changes the steps of a training, over which ltood has laid out its schedule "
            "and stages. Set the value in the config; `ltood compare --vary` tries several.",
        )


def trainer_section(trainer: Trainer) -> dict[str, object]:
    """Describe a Trainer that was made in Python as a config's `trainer` section would."""
    section: dict[str, object] = {key: getattr(trainer, key, None) for key in TRAINER_OPTIONS}
    return section | {"callbacks": [callback_entry(callback) for callback in callbacks_of(trainer)]}


def callback_entry(callback: Callback) -> dict[str, object]:
    """Describe a callback by its class and its plain attributes."""
    plain = {key: value for key, value in vars(callback).items() if isinstance(value, bool | int | float | str)}
    return {"class_path": class_path_of(callback), "init_args": plain}


def class_path_of(thing: object) -> str:
    """Return the name under which a config imports a class, or the class of an object."""
    kind = thing if isinstance(thing, type) else type(thing)
    module = "ltood.methods" if kind.__module__.startswith("ltood.methods.") else kind.__module__
    return f"{module}.{kind.__qualname__}"
