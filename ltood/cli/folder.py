"""A run's folder: one job at a time, one config, and a finished run left alone."""

import errno
import fcntl
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from ltood import files
from ltood.cli import AlreadyFinished
from ltood.data.images import ImageSet, digest
from ltood.data.lists import format_list
from ltood.data.module import LongTailData
from ltood.errors import InputError, require
from ltood.evaluation import storage
from ltood.settings import flatten

CONFIG, LAST = "config.yaml", "last.ckpt"
# These change no number, so they may change between a run and its resumption. The training set's
# fingerprint, not its place, shows that it is the same.
_INCIDENTAL = (
    "output", "checkpoint_seconds", "wandb.", "data.root", "data.workers", "data.cache_gb",
    "trainer.enable_progress_bar", "trainer.logger", "trainer.enable_checkpointing",
)  # fmt: skip


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if not key.startswith(_INCIDENTAL)}


def recipe_id(config: dict[str, Any], aux: ImageSet | None) -> str:
    """Equal for runs whose training differs only in the seed."""
    training = ("model.", "trainer.", "data.batch_size")
    chosen = {key: value for key, value in _essential(config).items() if key.startswith(training)}
    return digest(json.dumps(chosen, sort_keys=True).encode(), *(aux.digests if aux else [])).hex()


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load((folder / CONFIG).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{folder / CONFIG} cannot be read: {error}") from error
    require(isinstance(config, dict), f"{folder / CONFIG} is not a run's config")
    return config


def _differences(folder: Path, config: dict[str, Any]) -> list[str]:
    old, new = _essential(read_config(folder)), _essential(config)
    changed = (key for key in old | new if old.get(key) != new.get(key))
    return [f"{key.replace('init_args.', '')} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed]


@contextmanager
def claimed(folder: Path, config: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for this job. The lock goes with the process, however that ends."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open(folder / ".lock", "w"))
        except OSError as error:
            raise InputError(f"Cannot write to the output folder {folder}: {error.strerror}") from error
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, forked workers do not inherit it
        except OSError as error:
            # Some cluster file systems have no locks, which is no reason to refuse them.
            require(error.errno not in (errno.EAGAIN, errno.EACCES), f"{folder} is in use by another job")
        finished = (folder / storage.RESULTS).exists()
        if (folder / CONFIG).exists():
            changes = _differences(folder, config)
            kind = "a finished" if finished else "an unfinished"
            listed = "; ".join(changes[:5]) + "; ..." * (len(changes) > 5)
            require(not changes, f"{folder} holds {kind} run with another config: {listed}. Use a new --output.")
        else:
            for name in (storage.RESULTS, storage.MODEL, LAST):
                require(
                    not (folder / name).exists(), f"{folder} already holds another run's {name}. Use a new --output."
                )
        if finished:
            raise AlreadyFinished(f"{folder} holds a finished run of this config, which is never overwritten.")
        yield


def write_config(folder: Path, config: dict[str, Any]) -> None:
    portable = {key: value for key, value in config.items() if key != "output"}
    files.write(folder / CONFIG, yaml.safe_dump(portable, sort_keys=False, allow_unicode=True))


def write_splits(folder: Path, data: LongTailData) -> None:
    """Which files the run used, as image lists."""
    sets = {"train": data.train, "val": data.val, "test": data.test}
    sets |= {"ood_" + name.replace("/", "_"): images for name, images in data.ood.items()}
    for name, images in sets.items():
        if images and (text := format_list(images)):
            files.write(folder / "splits" / f"{name}.txt", text)
