"""Repeating the command of a run that version 0.1.0 began."""

from pathlib import Path
from typing import Any

from ltood.api.config.files import shipped
from ltood.checkpoints.weightfiles import read_weights
from ltood.detectors import DEFAULT
from ltood.methods.engine.optimizers import OptimizerConfig

_DETECTORS = ["fusion", "hpm", "encore", "energy", "msp", "mahalanobis", "rp_md", "hc_md"]
_OPTIMIZER = {"rest_lr": 0.2, "least_warmup_steps": 0}
_RECIPES = {"cifar100_lt_cpu": "cifar100_lt_cpu_pc_erm", "cifar100_lt_fast": "cifar100_lt_fast_pc_erm"}


def is_format1(stored: dict[str, Any]) -> bool:
    return "plugin" not in stored


def with_old_recipes(args: list[str]) -> list[str]:
    """The arguments, with each shipped recipe that has changed since replaced by the one that it was."""
    files = shipped()
    old = {files[name].resolve(): str(files[then]) for name, then in _RECIPES.items()}
    return [
        old.get(Path(arg).resolve(), arg) if flag in ("--config", "-c") else arg
        for flag, arg in zip(["", *args], args, strict=False)
    ]


def keep_old_defaults(config: Any, stored: dict[str, Any]) -> None:
    """Where the command leaves an option at a default that has changed since, the run keeps the one that it had."""
    if config["detectors"] == list(DEFAULT) and stored.get("detectors") == _DETECTORS:
        config["detectors"] = _DETECTORS
    optimizer = stored.get("model", {}).get("init_args", {}).get("optimizer", {})
    for option, old in _OPTIMIZER.items():
        key = f"model.init_args.optimizer.{option}"
        if key in config and config[key] == getattr(OptimizerConfig, option) and optimizer.get(option, old) == old:
            config[key] = old


def bits_of(checkpoint: Path) -> int | None:
    """The scale of 16-bit images that an unfinished run has trained with. Format 1 always took all 16."""
    return read_weights(checkpoint)["ltood"]["preprocessing"].get("bits", 16)
