"""Progress bars and notes, on standard error and from the first process only."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def is_first_process() -> bool:
    """Return whether this is the job's first process. The launcher's variables say so before the processes meet."""
    # Lightning's own launcher changes only LOCAL_RANK, so under Kubeflow all of a node's processes share one RANK.
    names = ("RANK", "LOCAL_RANK") if "RANK" in os.environ else ("LOCAL_RANK", "SLURM_PROCID", "NODE_RANK")
    return all(os.environ.get(name, "0") == "0" for name in names)


def progress(items: Iterable[object] | None, description: str, **options: object) -> Any:
    """Return a progress bar over `items`."""
    # A log file gets a line now and then instead of ten a second.
    interval = 0.1 if sys.stderr.isatty() else 15
    defaults = {"leave": False, "delay": 1, "mininterval": interval, "maxinterval": 60}
    return tqdm(items, description, disable=not is_first_process(), **(defaults | options))


def note(message: str) -> None:
    """Print a line for the user."""
    if is_first_process():
        tqdm.write(message, file=sys.stderr)
