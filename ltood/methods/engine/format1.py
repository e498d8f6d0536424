"""Reading the optimiser of an unfinished checkpoint of format 1."""

from typing import Any


def migrate_rates(scheduler: Any, step: int) -> None:
    """Start the scheduler at `step` if its optimiser's state is of format 1, which kept only each group's peak rate."""
    for index, group in enumerate(scheduler.optimizer.param_groups):
        if "peak_lr" in group:
            scheduler.base_lrs[index] = group["initial_lr"] = group.pop("peak_lr")
            group["lr"] = group["initial_lr"] * scheduler.lr_lambdas[index](step)
            scheduler.last_epoch = step
