"""Holding a run's folder: one job at a time, one training, and a finished run left alone."""

import errno
import fcntl
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from ltood.errors import InputError, require
from ltood.results import FORMAT
from ltood.run.folder import RunFolder
from ltood.settings import Settings, flatten, training_settings

# These change no number. The training set's fingerprint, not its place, shows that it is the same.
_INCIDENTAL = (
    "output", "plugin", "checkpoint_seconds", "save_features", "wandb.", "stored_format",
    "data.root", "data.workers", "data.cache_gb", "data.optional",
)  # fmt: skip
# These matter only once the training has ended, so an unfinished run may still change them.
_OF_EVALUATION = (
    "detectors",
    "tune",
    "keep",
    "every_n_epochs",
    "data.name",
    "data.test",
    "data.val",
    "data.ood",
    "data.shifted",
)
_USUAL = {"keep": 95, "every_n_epochs": 0, "data.on_device": False}  # the same as leaving them unset


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Hold the folder against other jobs. The lock goes with the process, however that ends."""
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


def require_same_run(folder: RunFolder, config: Settings, usual: Mapping[str, object]) -> None:
    """Refuse a folder that holds another run than this config's. `usual` is as in `training_settings`."""
    stored = folder.read_config()
    if stored is None:
        for file in folder.own_files():  # any of which may be an input
            require(not file.exists(), f"{folder} already holds {file.name}, which a run writes. Use a new --output.")
        return
    old, new = (_essential(one, folder.is_finished, usual) for one in (stored, config))
    changed = (key for key in old | new if old.get(key) != new.get(key))
    if changes := [f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed]:
        kind = "a finished" if folder.is_finished else "an unfinished"
        listed = "; ".join([*changes[:5], "..."] if len(changes) > 5 else changes)
        raise InputError(f"{folder} holds {kind} run with another config: {listed}. Use a new --output.")


def require_writable(folder: RunFolder) -> None:
    """Refuse a folder that could not be made or written to, and leave no trace."""
    path = folder.path.absolute()
    try:
        tempfile.TemporaryFile(dir=next(place for place in (path, *path.parents) if place.exists())).close()
    except OSError as error:
        raise InputError(f"Cannot write to the output folder {folder}: {error.strerror}") from error


def _device_count(trainer: Settings) -> int | str:
    """Return how many devices a node, whichever they are. `auto` and -1 stay as they are."""
    devices = trainer["devices"]
    if isinstance(devices, list):
        return len(devices)
    if "," in str(devices):
        return len([index for index in devices.split(",") if index.strip()])
    return int(devices) if str(devices).isdecimal() else str(devices)


def source_path(source: object) -> object:
    """Return where a config's source lies, without how it is read."""
    return source.get("path") if isinstance(source, dict) else source


def _essential(config: Settings, is_finished: bool, usual: Mapping[str, object]) -> Settings:
    """Return what must agree for two configs to be those of one run."""
    ignored = (*_INCIDENTAL, "model.", "trainer.", *(() if is_finished else _OF_EVALUATION))
    essential = {key: value for key, value in flatten(config).items() if not key.startswith(ignored)}
    essential = {key: value for key, value in essential.items() if key not in _USUAL or value != _USUAL[key]}
    if config["stored_format"] < FORMAT:  # its source may now need an option; the images are compared in any case
        essential = {key: value for key, value in essential.items() if not key.startswith("data.train.")}
        essential["data.train"] = source_path(config["data"]["train"])
    if "model" in config:
        trainer = config["trainer"]
        essential |= training_settings(config, _device_count(trainer), trainer["precision"], usual)
        essential.pop("model.cuda_graph", None)  # the weights are the same either way
        essential["trainer.num_nodes"] = trainer["num_nodes"]
        if is_finished:  # with another limit, it could have gone on
            essential["trainer.max_time"] = trainer["max_time"]
    return essential
