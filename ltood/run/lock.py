"""Holding a run's folder: one job at a time, one training, and a finished run left alone."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ltood.cli import AlreadyFinished
from ltood.errors import InputError, require
from ltood.run.folder import RunFolder
from ltood.settings import flatten, training_settings

# These change no number. The training set's fingerprint, not its place, shows that it is the same.
_INCIDENTAL = (
    "output", "plugin", "checkpoint_seconds", "save_features", "wandb.",
    "data.root", "data.workers", "data.cache_gb", "data.optional",
)  # fmt: skip
# These matter only once the training has ended, so an unfinished run may still change them.
_OF_EVALUATION = ("detectors", "tune", "keep", "every_n_epochs", "data.name", "data.test", "data.val", "data.ood")


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """The lock goes with the process, however that ends."""
    with ExitStack() as stack:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open(folder.lock_file, "w"))
        except OSError as error:
            raise InputError(f"Cannot write to the output folder {folder}: {error.strerror}") from error
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, forked workers do not inherit it
        except OSError as error:
            # Some cluster file systems have no locks, which is no reason to refuse them.
            require(error.errno not in (errno.EAGAIN, errno.EACCES), f"{folder} is in use by another job")
        yield


@contextmanager
def claimed(folder: RunFolder, config: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for a job with this config."""
    with locked(folder):
        stored = folder.read_config()
        if stored is None:
            for file in (folder.results_file, folder.model_file, folder.last_checkpoint):
                require(not file.exists(), f"{folder} already holds another run's {file.name}. Use a new --output.")
        elif changes := _differences(stored, config, folder.is_finished):
            kind = "a finished" if folder.is_finished else "an unfinished"
            listed = "; ".join([*changes[:5], "..."] if len(changes) > 5 else changes)
            raise InputError(f"{folder} holds {kind} run with another config: {listed}. Use a new --output.")
        if folder.is_finished:
            raise AlreadyFinished(f"{folder} holds a finished run of this config, which is never overwritten.")
        yield


def _device_count(trainer: dict[str, Any]) -> Any:
    """How many devices a node, whichever they are. `auto` and -1 stay as they are."""
    devices = trainer["devices"]
    if isinstance(devices, list):
        return len(devices)
    if "," in str(devices):
        return len([index for index in devices.split(",") if index.strip()])
    return int(devices) if str(devices).isdecimal() else str(devices)


def _essential(config: dict[str, Any], is_finished: bool) -> dict[str, Any]:
    """What must agree for two configs to be those of one run."""
    ignored = (*_INCIDENTAL, "model.", "trainer.", *(() if is_finished else _OF_EVALUATION))
    essential = {key: value for key, value in flatten(config).items() if not key.startswith(ignored)}
    if "model" in config:
        trainer = config["trainer"]
        essential |= training_settings(config, _device_count(trainer), trainer["precision"])
        essential.pop("model.cuda_graph", None)  # the weights are the same either way
        essential["trainer.num_nodes"] = trainer["num_nodes"]
        if is_finished:  # with another limit, it could have gone on
            essential["trainer.max_time"] = trainer["max_time"]
    return essential


def _differences(stored: dict[str, Any], config: dict[str, Any], is_finished: bool) -> list[str]:
    old, new = _essential(stored, is_finished), _essential(config, is_finished)
    changed = (key for key in old | new if old.get(key) != new.get(key))
    return [f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed]
