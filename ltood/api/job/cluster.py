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

import lightning
import torch
from lightning.fabric.strategies import Strategy as FabricStrategy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import Strategy as TrainerStrategy

from ltood.data.ledger import Ledger
from ltood.errors import InputError, RunError, require
from ltood.runtime import processes

_LAUNCHER = "LTOOD_LAUNCHER_PID"  # for the ranks that Lightning starts from this process

Strategy = TrainerStrategy | FabricStrategy


def require_srun() -> None:
    """Refuse several SLURM tasks without `srun`. A batch shell has the job's variables, but not a step's."""
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return
    tasks = int(os.environ["SLURM_NTASKS"])
    require(
        tasks == 1 or "SLURM_JOB_ID" not in os.environ or "SLURM_STEP_ID" in os.environ,
        f"SLURM has reserved {tasks} tasks, but this command was not started by srun, so it would wait for the "
        "others for ever. Put `srun` before it, as in examples/train.sbatch.",
    )


def own_launcher() -> list[LightningEnvironment]:
    """Return the plug-in that lets Lightning start a node's processes itself, if SLURM has started only one task."""
    is_one_task = SLURMEnvironment.detect() and os.environ["SLURM_NTASKS"] == "1"
    return [LightningEnvironment()] if is_one_task and not TorchElasticEnvironment.detect() else []


def require_launched(count: int, nodes: int) -> None:
    """Refuse another number of processes than the launcher has started. The job would hang."""
    if TorchElasticEnvironment.detect():
        launched = int(os.environ["WORLD_SIZE"])
    elif SLURMEnvironment.detect() and (nodes > 1 or not own_launcher()):
        launched = int(os.environ["SLURM_NTASKS"])
    else:
        return
    require(
        launched == count,
        f"The launcher started {launched} processes, but trainer.devices × trainer.num_nodes is {count}",
    )


def _connect(strategy: Strategy) -> None:
    """Start the job's other processes, unless a launcher has. All must come within the strategy's 30 minutes."""
    if strategy.launcher is not None and processes.rank_and_size()[1] == 1:
        strategy.launcher.launch(strategy.setup_environment)
        processes.open_host_group()


def meet_before_checks(strategy: Strategy) -> None:
    """Connect the processes that run already, since checking a large data set can take longer than connecting may.

    A process that nobody waits for yet checks first, so that bad input is refused once, before it starts the others.
    """
    if strategy.launcher is None:
        return
    if getattr(strategy, "num_nodes", 1) > 1 or is_launched(strategy):
        _connect(strategy)


def is_launched(strategy: Strategy) -> bool:
    """Return whether a launcher, such as torchrun or srun, has started the job's processes."""
    environment = getattr(strategy, "cluster_environment", None)
    return environment is not None and environment.creates_processes_externally


@contextmanager
def checking_once(strategy: Strategy) -> Iterator[None]:
    """Let the first process read the images for the checks inside, and give the others what it has found."""
    if strategy.launcher is None:
        yield
    elif processes.rank_and_size()[0] > 0:
        with processes.from_first(Ledger()).in_use():
            yield
    else:
        with (ledger := Ledger()).in_use():
            yield
        _connect(strategy)
        processes.from_first(ledger)


def meet(strategy: Strategy) -> None:
    """Wait until every process has passed its checks, for up to two days."""
    _connect(strategy)
    processes.wait_for_all()


class EndOnSignals(Callback):
    """Lets SIGTERM end the job at once, which loses no checkpoint. Lightning's handler exits with 0, or hangs."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGUSR1):
                if type(signal.getsignal(number)).__module__.startswith("lightning"):
                    signal.signal(number, signal.SIG_DFL)

    on_sanity_check_start = on_train_start


def skip_sigterm_broadcast(trainer: Trainer) -> None:
    """Turn off the broadcast of the SIGTERM flag. It is the one private part of Lightning that ltood replaces.

    Every step broadcasts that flag and reads it on the host, which waits for the GPU. No option or
    hook turns this off. If Lightning renames it, ltood is only slower.
    """
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def keep_freed_memory() -> None:
    """Tell glibc to keep large blocks. Otherwise each CPU step would fault all its activations in again."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)


def _follow_parent() -> None:
    """End this rank when its launcher dies. It would hold its GPU until a collective times out."""
    parent = int(os.environ.get(_LAUNCHER, os.getppid()))  # it may have died while this process was importing torch

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _explained(error: Exception) -> Exception:
    """Return the error to show. Lightning refuses some options only once it runs, and that is bad input."""
    if isinstance(error, InputError | RunError):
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
def job(strategy: Strategy) -> Iterator[None]:
    """Run a job so that a process that fails leaves at once, with its children. An orderly exit would hang."""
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
    """Yield how those of the processes that this one started have ended."""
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


def _leave(error: Exception, strategy: Strategy) -> None:
    children = getattr(strategy.launcher, "procs", [])
    if isinstance(error, InputError | RunError):
        print(f"error: {error}", file=sys.stderr)
    elif "by peer" in str(error) or ("gloo" in str(error) and "Broken pipe" in str(error)):
        print("; ".join(["error: another process of this job has stopped", *_fates(children)]), file=sys.stderr)
    else:
        traceback.print_exc()
    sys.stdout.flush()
    for child in children:
        child.kill()
    os._exit(getattr(error, "status", 1))
