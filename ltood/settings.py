"""Which options of a config shape the training. Runs that agree in them, and not in their seed, are seeds."""

import hashlib
import json
from typing import Any

# Trainer options that change the weights, with the values at which they do nothing. The rest log, check, stop a run
# early, or say where the work is done.
TRAINER_OPTIONS = {
    "max_epochs": -1,
    "max_steps": -1,
    "limit_train_batches": 1.0,
    "fast_dev_run": False,
    "accumulate_grad_batches": 1,
    "gradient_clip_val": 0.0,
    "gradient_clip_algorithm": "norm",
    "sync_batchnorm": False,
}
# Lightning's callbacks that only watch or stop a training. How far it came is recorded apart.
_WATCHERS = (
    "DeviceStatsMonitor", "EarlyStopping", "LearningRateMonitor", "ModelCheckpoint", "ModelSummary",
    "OnExceptionCheckpoint", "RichModelSummary", "RichProgressBar", "ThroughputMonitor", "Timer", "TQDMProgressBar",
)  # fmt: skip


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys.

    >>> flatten({"model": {"optimizer": {"lr": 0.1}}, "keep": 95})
    {'model.optimizer.lr': 0.1, 'keep': 95}
    """
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def training_settings(config: dict[str, Any], devices: int | None, precision: str | None) -> dict[str, Any]:
    """The options that shape the training, from a resolved config and from what the training really ran on.

    Options that are unset are left out, so that adding an option to ltood moves no run to another row.
    """
    model, trainer = config["model"], config["trainer"]
    settings = {"model.class_path": model["class_path"], **flatten(model.get("init_args", {}), "model.")}
    if settings.get("model.optimizer.name") != "muon":  # the others have one rate and one decay
        settings = {key: value for key, value in settings.items() if not key.startswith("model.optimizer.rest_")}
    if not (settings.get("model.optimizer.warmup") and settings.get("model.optimizer.least_warmup_steps")):
        settings.pop("model.optimizer.least_warmup_steps", None)  # it has no effect
    settings["data.batch_size"] = config["data"]["batch_size"]
    settings |= {
        f"trainer.{key}": trainer.get(key)
        for key, idle in TRAINER_OPTIONS.items()
        if repr(trainer.get(key)) != repr(idle)
    }
    settings |= {"trainer.devices": devices, "trainer.precision": precision}
    callbacks = trainer.get("callbacks") or []
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    acting = [callback for callback in callbacks if not only_watches(callback["class_path"])]
    settings["trainer.callbacks"] = ", ".join(callback["class_path"].rpartition(".")[2] for callback in acting) or None
    settings["trainer.callback_args"] = recipe_of({"callbacks": acting})[:6] if acting else None
    return {key: value for key, value in settings.items() if value not in (None, [], {})}


def only_watches(class_path: str) -> bool:
    is_watcher = class_path.startswith("lightning.") and class_path.rpartition(".")[2] in _WATCHERS
    return is_watcher or class_path.startswith("ltood.")


def recipe_of(settings: dict[str, Any]) -> str:
    return hashlib.blake2b(json.dumps(settings, sort_keys=True, default=str).encode(), digest_size=12).hexdigest()
