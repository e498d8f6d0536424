"""From a config's `trainer` section to Lightning's objects. An option either takes effect or is refused."""

import os
from pathlib import Path
from typing import Any, TypeVar

from lightning.fabric import Fabric
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.nn.parallel import DistributedDataParallel

from ltood.api.job import cluster
from ltood.callbacks import SyncBatchNorm
from ltood.callbacks.long_job import AtomicCheckpointIO, TrainingProgress
from ltood.errors import InputError, require
from ltood.runtime.devices import default_accelerator, default_precision, device_name, gpu_problem

TrainerOptions = dict[str, Any]
Runner = TypeVar("Runner", Trainer, Fabric)
_DDP = ("ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")


class _OnOneStream(DDPStrategy):
    """DDP, built on the stream that trains. Lightning builds it on another, which each backward pass then waits for."""

    def __init__(self, finds_unused: bool) -> None:
        super().__init__()
        self.finds_unused = finds_unused

    def configure_ddp(self) -> None:
        devices = self.determine_ddp_device_ids()
        self.model = DistributedDataParallel(self.model, devices, find_unused_parameters=self.finds_unused)


def as_list(value: object) -> list[Any]:
    """Return an option as a list. Lightning takes one object or several, and for loggers a boolean too."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


def _accelerator(options: TrainerOptions) -> str:
    accelerator, devices = options["accelerator"], options["devices"]
    if accelerator == "auto":
        # A list of indices, or -1 for all, can only mean GPUs.
        is_one = str(devices) in ("1", "auto") and options["num_nodes"] == 1
        accelerator = default_accelerator(not is_one, "--trainer.accelerator cpu")
    elif accelerator in ("cuda", "gpu") and (problem := gpu_problem()):
        raise InputError(f"trainer.accelerator is {accelerator}, but {problem}")
    if accelerator == "cpu" and str(devices).isdecimal():
        cores = os.cpu_count() or 1
        require(
            int(devices) <= cores, f"trainer.devices is {devices}, but there are {cores} CPU cores and no GPU in use"
        )
    return accelerator


def _require_supported(options: TrainerOptions, accelerator: str) -> None:
    strategy = options["strategy"]
    is_forked = getattr(strategy, "_start_method", "popen") != "popen"
    require(
        strategy in ("auto", "single_device", *_DDP)
        or (isinstance(strategy, DDPStrategy | SingleDeviceStrategy) and not is_forked),
        f"trainer.strategy {strategy if isinstance(strategy, str) else type(strategy).__name__} is not supported. Each "
        "process needs the whole model, and must run the command itself to hold the run's folder; use ddp.",
    )
    require(
        not options["overfit_batches"],
        "trainer.overfit_batches is not supported: ltood shuffles every epoch. Use `limit` in data.train instead.",
    )
    require(
        accelerator != "cpu" or str(options["precision"]) not in ("16", "16-mixed"),
        "trainer.precision 16-mixed needs a GPU; on a CPU use bf16-mixed or 32-true",
    )
    require(0 not in (options["max_epochs"], options["max_steps"]), "trainer.max_epochs and max_steps cannot be 0")
    for limit in ("limit_test_batches", "limit_predict_batches"):
        require(options[limit] is None, f"trainer.{limit} has no effect on the evaluation; give the source a `limit`")
    for name in ("limit_train_batches", "val_check_interval"):
        require(options[name] != 0, f"trainer.{name} cannot be 0")
    for name in ("accumulate_grad_batches", "check_val_every_n_epoch"):
        require(options[name] is None or options[name] >= 1, f"trainer.{name} must be at least 1")


def make_trainer(
    options: TrainerOptions, output: Path, callbacks: list[Callback], loggers: list[Logger], has_idle_parameters: bool
) -> Trainer:
    """Make a Trainer of `options`, with ltood's own callbacks and loggers, and its defaults for what is unset.

    `has_idle_parameters` is for a method whose later stages freeze some.
    """
    accelerator = _accelerator(options)
    _require_supported(options, accelerator)
    callbacks = [*as_list(options["callbacks"]), cluster.EndOnSignals(), *callbacks]
    is_bare = options["barebones"]
    if (
        options["enable_progress_bar"] is not False
        and not is_bare
        and not any(isinstance(c, ProgressBar) for c in callbacks)
    ):
        callbacks.insert(0, TrainingProgress())
    plugins = as_list(options["plugins"])
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpointIO())
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins += cluster.own_launcher()
    if options["sync_batchnorm"]:
        plugins.append(SyncBatchNorm())
    if options["logger"] is True or (options["logger"] is None and not loggers and not is_bare):
        loggers = [CSVLogger(output, "logs"), *loggers]
    settings = options | {
        "accelerator": accelerator,
        "precision": options["precision"] or default_precision(accelerator),
        "benchmark": not options["deterministic"] if options["benchmark"] is None else options["benchmark"],
        "default_root_dir": options["default_root_dir"] or output,
        "callbacks": callbacks,
        "plugins": plugins,
        "logger": loggers or False,
    }
    trainer = _built(Trainer, settings)
    if isinstance(trainer.strategy, DDPStrategy) and isinstance(options["strategy"], str):
        is_barred = has_idle_parameters and options["strategy"] == _DDP[2]
        require(not is_barred, "This method freezes parameters on the way, so DDP must find them")
        strategy = _OnOneStream(finds_unused=has_idle_parameters or options["strategy"] == _DDP[1])
        trainer = _built(Trainer, settings | {"strategy": strategy})
    count = trainer.num_devices * trainer.num_nodes
    require(
        not (options["sync_batchnorm"] and count > 1 and accelerator == "cpu"),
        "trainer.sync_batchnorm needs GPUs: torch has no synchronised BatchNorm for CPUs",
    )
    cluster.require_launched(count, trainer.num_nodes)
    cluster.skip_sigterm_broadcast(trainer)
    return trainer


def make_fabric(options: TrainerOptions) -> Fabric:
    """Make the processes of an evaluation, which needs no Trainer. The other options belong to the training."""
    place = {"accelerator": _accelerator(options), "plugins": cluster.own_launcher()}
    fabric = _built(Fabric, place | {key: options[key] for key in ("devices", "num_nodes")})
    cluster.require_launched(process_count(fabric), options["num_nodes"])
    return fabric


def _built(kind: type[Runner], settings: TrainerOptions) -> Runner:
    cluster.require_srun()  # first, as Lightning reads the variables that srun sets
    try:
        return kind(**settings)
    except (MisconfigurationException, ValueError, RuntimeError, TypeError, ImportError) as error:
        raise InputError(f"trainer: {' '.join(str(error).split())[:500]}") from error


def devices_a_node(runner: Trainer | Fabric) -> int:
    return len(getattr(runner.strategy, "parallel_devices", None) or [None])


def process_count(runner: Trainer | Fabric) -> int:
    return devices_a_node(runner) * getattr(runner.strategy, "num_nodes", 1)


def hardware(runner: Trainer | Fabric) -> str:
    """Describe the devices, such as `4 × NVIDIA H100`, or `1 × CPU (AMD EPYC, 2 threads)`."""
    device = runner.strategy.root_device
    name = device_name(device)
    return f"{process_count(runner)} × {f'CPU ({name})' if device.type == 'cpu' else name}"
