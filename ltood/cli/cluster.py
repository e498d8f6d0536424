"""Devices and processes: their defaults, and how a job ends without hanging."""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from ltood.cli import BAD_INPUT
from ltood.errors import InputError, require
from ltood.evaluation import processes

_LAUNCHER = "LTOOD_LAUNCHER_PID"  # for the ranks that Lightning starts from this process


def default_precision(accelerator: str) -> Literal["bf16-mixed", "32-true"]:
    """bf16 only where the hardware has it: emulated, it can be ten times slower than float32."""
    if accelerator in ("cuda", "gpu") and torch.cuda.is_available():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = accelerator == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if has_bf16 else "32-true"


def device_settings(options: Any) -> dict[str, Any]:
    accelerator = options["accelerator"]
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator == "cpu" and str(options["devices"]).isdecimal():
        cores = os.cpu_count() or 1
        require(
            int(options["devices"]) <= cores,
            f"trainer.devices is {options['devices']}, but there are {cores} CPU cores and no GPU in use",
        )
    return {
        "accelerator": accelerator,
        "precision": options["precision"] or default_precision(accelerator),
        "benchmark": not options["deterministic"] if options["benchmark"] is None else options["benchmark"],
    }


def adapt(trainer: Trainer, unused_parameters: bool) -> None:
    """The only private parts of Lightning that ltood changes; tests pin each."""
    launched = (
        "WORLD_SIZE" if TorchElasticEnvironment.detect() else "SLURM_NTASKS" if SLURMEnvironment.detect() else None
    )
    wanted = trainer.num_devices * trainer.num_nodes
    require(
        not launched or int(os.environ[launched]) == wanted,
        f"The launcher started {os.environ.get(launched or '')} processes, "
        f"but trainer.devices × trainer.num_nodes is {wanted}",
    )
    # Lightning's SIGTERM handler exits with status 0, or hangs in a broadcast. Dying at once is safe:
    # the last checkpoint is whole. Its flag then needs no broadcast, which made every step wait for the GPU.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    if isinstance(trainer.strategy, DDPStrategy) and unused_parameters:
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so a CPU step would fault all its activations in again."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)


def _follow_parent() -> None:
    """A rank whose launcher was killed would hold its GPU until a collective times out."""
    parent = int(os.environ.get(_LAUNCHER, os.getppid()))  # it may have died while this process was importing torch

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def job(trainer: Trainer) -> Iterator[None]:
    """A process that fails leaves at once and takes its children along: an orderly exit would wait for the others."""
    if trainer.strategy.root_device.type == "cpu":
        keep_freed_memory()
    if "LOCAL_RANK" in os.environ:
        _follow_parent()
    os.environ[_LAUNCHER] = str(os.getpid())
    try:
        try:
            yield
        except MisconfigurationException as error:
            raise InputError(f"trainer: {error}") from error
        except torch.OutOfMemoryError as error:
            raise InputError("The GPU ran out of memory. Lower data.batch_size, or use more devices.") from error
    except Exception as error:
        if processes.rank_and_size()[1] == 1:
            raise
        if isinstance(error, InputError):
            print(f"error: {error}", file=sys.stderr)
        elif "by peer" in str(error):
            print("error: another process of this job has stopped", file=sys.stderr)
        else:
            traceback.print_exc()
        sys.stdout.flush()
        with suppress(AttributeError):
            trainer.strategy.launcher.kill(signal.SIGKILL)  # type: ignore[union-attr]
        os._exit(BAD_INPUT if isinstance(error, InputError) else 1)
    finally:
        del os.environ[_LAUNCHER]
