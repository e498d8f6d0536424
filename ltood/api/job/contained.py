"""Running a job inside somebody's Python session, which must be left as it was."""

import logging
import os
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import yaml
from lightning.pytorch.utilities.seed import isolate_rng

from ltood.api.config.objects import as_arguments
from ltood.api.config.parser import LOG_LEVELS, RunConfig
from ltood.api.finished import Run
from ltood.api.hints import Section, StrPath
from ltood.api.job import cluster
from ltood.api.job.base import Job
from ltood.api.job.trainer import make_fabric, process_count
from ltood.errors import AlreadyFinishedError, InputError, RunError, require
from ltood.runtime.progress import note


@contextmanager
def contained() -> Iterator[None]:
    """Put back the random streams, environment variables, warning filters, log levels and torch's switches."""
    environment = dict(os.environ)
    levels = {name: logging.getLogger(name).level for name in LOG_LEVELS}
    benchmark = torch.backends.cudnn.benchmark
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        with isolate_rng(), warnings.catch_warnings():
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        torch.backends.cudnn.benchmark = benchmark
        torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)


def new_folder() -> Path:
    """Return a folder under `runs/` that no run has, for a call with no `output`."""
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def run_job(
    kind: type[Job], workflow: Callable[..., object], configs: Sequence[StrPath | Section], options: Section
) -> Run:
    """Run a job, and return its run. One that is finished already is returned if nothing has changed since."""
    with contained():
        args, in_memory = as_arguments(configs, options)
        job = kind(RunConfig([f"--output={new_folder()}", *args], workflow, in_memory))
        fabric = make_fabric(job.config.trainer_options)
        try:
            if process_count(fabric) > 1 and not cluster.is_launched(fabric.strategy):
                job.check_folder()
                _run_as_command(job)
            else:
                job.run()
        except AlreadyFinishedError:
            job.require_same_inputs()
            note(f"{job.folder} holds a finished run of this config, which is returned as it is.")
    return Run(job.folder.path)


def _run_as_command(job: Job) -> None:
    """Run a job of several devices as its command. Lightning would start the caller's own program again for each."""
    config = job.config
    is_importable = "__main__." not in yaml.safe_dump(job.resolved) and not config.in_memory.values
    require(
        is_importable,
        "Several devices need processes of their own, which objects in memory cannot reach. Give files and a "
        "`plugin` instead, or start this program with torchrun.",
    )
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config.resolved(), file, sort_keys=False)
        file.flush()
        flags = ["--config", file.name, *["--verbose"] * config.option("verbose")]
        status = subprocess.run([sys.executable, "-m", "ltood", config.workflow.__name__, *flags]).returncode
    if status:
        kind = InputError if status == InputError.status else RunError
        raise kind(f"The job in {job.folder} ended with status {status}; its output above says why")
