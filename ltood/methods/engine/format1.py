"""Resuming a run that version 0.1.0 began."""

from typing import Any


def restart_scheduler(scheduler: Any, step: int) -> None:
    """Format 1 stored no scheduler: it kept each group's peak rate, and worked the rate out at every step."""
    for index, group in enumerate(scheduler.optimizer.param_groups):
        scheduler.base_lrs[index] = group["initial_lr"] = group.pop("peak_lr")
        group["lr"] = group["initial_lr"] * scheduler.lr_lambdas[index](step)
    scheduler.last_epoch = step
