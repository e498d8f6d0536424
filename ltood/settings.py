"""Which options of a config shape the training. Runs that agree in them, and not in their seed, are seeds."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]  # plain values, by their names on the command line
CODE = "plugin.code"  # the setting that holds a digest of the user's own code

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


def flatten(config: Mapping[str, object], prefix: str = "") -> Settings:
    """Return nested mappings as one, with dotted keys.

    >>> flatten({"model": {"optimizer": {"lr": 0.1}}, "keep": 95})
    {'model.optimizer.lr': 0.1, 'keep': 95}
    """
    flat: Settings = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def training_settings(
    config: Settings, devices: int | str | None, precision: str | None, usual: Mapping[str, object] | None = None
) -> Settings:
    """Return the options that shape a training, from its config and from what it really ran on.

    Options that are unset are left out, so that adding an option to ltood moves no run to another row. So are the
    method's options that have their `usual` value, which is what leaving them unset gives.
    """
    model, trainer = config["model"], config["trainer"]
    options = {key: value for key, value in model.get("init_args", {}).items() if (usual or {}).get(key) != value}
    settings = {"model.class_path": model["class_path"], **flatten(options, "model.")}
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
    """Return whether a callback leaves the weights as they would be without it."""
    is_watcher = class_path.startswith("lightning.") and class_path.rpartition(".")[2] in _WATCHERS
    return is_watcher or class_path.startswith("ltood.")


def recipe_of(settings: Mapping[str, object]) -> str:
    """Return a digest of plain values."""
    return hashlib.blake2b(json.dumps(settings, sort_keys=True, default=str).encode(), digest_size=12).hexdigest()
