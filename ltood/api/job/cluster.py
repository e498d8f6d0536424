"""Processes: how many there are, how they meet, and how a job ends without hanging."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from ltood.cli import BAD_INPUT
from ltood.errors import InputError, require
from ltood.runtime import processes

_LAUNCHER = "LTOOD_LAUNCHER_PID"  # for the ranks that Lightning starts from this process


def require_srun() -> None:
    """The shell of `sbatch` or `salloc` has the job's variables, but only `srun` gives a step's."""
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return
    tasks = int(os.environ["SLURM_NTASKS"])
    require(
        tasks == 1 or "SLURM_JOB_ID" not in os.environ or "SLURM_STEP_ID" in os.environ,
        f"SLURM has reserved {tasks} tasks, but this command was not started by srun, so it would wait for the "
        "others for ever. Put `srun` before it, as in examples/train.sbatch.",
    )


def require_launched(count: int) -> None:
    """A job that waits for processes which nobody has started would hang."""
    if TorchElasticEnvironment.detect():
        launched = int(os.environ["WORLD_SIZE"])
    elif SLURMEnvironment.detect():
        launched = int(os.environ["SLURM_NTASKS"])
    else:
        return
    require(
        launched == count,
        f"The launcher started {launched} processes, but trainer.devices × trainer.num_nodes is {count}",
    )


def _connect(strategy: Any) -> None:
    """Start the job's other processes, unless a launcher has. All must come within the strategy's 30 minutes."""
    if strategy.launcher is not None and processes.rank_and_size()[1] == 1:
        strategy.launcher.launch(strategy.setup_environment)
        processes.open_host_group()


def meet_before_checks(strategy: Any) -> None:
    """Checking a large data set can take longer than connecting may, so the processes connect first.

    A process that nobody waits for yet checks first, so that bad input is refused once, before it starts the others.
    """
    if strategy.launcher is None:
        return
    if strategy.num_nodes > 1 or strategy.cluster_environment.creates_processes_externally:
        _connect(strategy)


def meet(strategy: Any) -> None:
    """Wait until every process has passed its checks, for up to two days."""
    _connect(strategy)
    processes.wait_for_all()


class EndOnSignals(Callback):
    """Lightning's SIGTERM handler exits with status 0, or hangs. Ending at once loses no checkpoint."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGUSR1):
                if type(signal.getsignal(number)).__module__.startswith("lightning"):
                    signal.signal(number, signal.SIG_DFL)

    on_sanity_check_start = on_train_start


def skip_sigterm_broadcast(trainer: Trainer) -> None:
    """The one private part of Lightning that ltood replaces, and only in its own trainer.

    Every step broadcasts the flag of that handler and reads it on the host, which waits for the GPU. No option or
    hook turns this off. If Lightning renames it, ltood is only slower.
    """
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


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


def _explained(error: Exception) -> Exception:
    """Lightning refuses some options only once it runs. That is bad input, and no fault of a program."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return InputError("The GPU ran out of memory. Lower data.batch_size, or use more devices.")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_lightnings = Path(frame.filename).is_relative_to(Path(lightning.__file__).parent) and "raise " in (
        frame.line or ""
    )
    if isinstance(error, MisconfigurationException) or is_lightnings:
        return InputError(f"trainer: {' '.join(str(error).split())}")
    return error


@contextmanager
def job(strategy: Any) -> Iterator[None]:
    """A process that fails leaves at once and takes its children along: an orderly exit would wait for the others."""
    keep_freed_memory()
    if "LOCAL_RANK" in os.environ:
        _follow_parent()
    os.environ[_LAUNCHER] = str(os.getpid())
    try:
        yield
    except Exception as caught:
        error = _explained(caught)
        if processes.rank_and_size()[1] > 1:
            _leave(error, strategy)
        if error is caught:
            raise
        raise error from caught
    finally:
        del os.environ[_LAUNCHER]


def _fates(children: list[subprocess.Popen[bytes]]) -> Iterator[str]:
    """How those of the processes that this one started have ended."""
    deadline = time.monotonic() + 1  # a dying process closes its connections a moment before it has a status
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            status = child.wait(max(deadline - time.monotonic(), 0))
            if status == -signal.SIGKILL:
                yield f"process {child.pid} was killed by SIGKILL, as happens when a node runs out of memory"
            elif status < 0:
                yield f"process {child.pid} was ended by a signal ({signal.strsignal(-status)})"
            elif status:
                yield f"process {child.pid} ended with status {status}"


def _leave(error: Exception, strategy: Any) -> None:
    children = getattr(strategy.launcher, "procs", [])
    if isinstance(error, InputError):
        print(f"error: {error}", file=sys.stderr)
    elif "by peer" in str(error) or ("gloo" in str(error) and "Broken pipe" in str(error)):
        print("; ".join(["error: another process of this job has stopped", *_fates(children)]), file=sys.stderr)
    else:
        traceback.print_exc()
    sys.stdout.flush()
    for child in children:
        child.kill()
    os._exit(BAD_INPUT if isinstance(error, InputError) else 1)
