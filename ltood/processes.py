"""Talk between the processes of a job that does not go through the GPUs."""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist

PATIENCE = timedelta(hours=48)  # the others wait this long for the first to fit detectors; its death ends it at once


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


@functools.cache
def _host_group(world: Any) -> Any:
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def gather(value: Any) -> list[Any]:
    """Everyone's value on the first process, in rank order; nothing on the others."""
    rank, size = rank_and_size()
    if size == 1:
        return [value]
    values: list[Any] = [None] * size if rank == 0 else []
    dist.gather_object(value, values or None, dst=0, group=_host_group(dist.group.WORLD))
    return values


def gather_everywhere(value: Any) -> list[Any]:
    """Everyone's value on every process, in rank order."""
    return from_first(gather(value))


def from_first(value: Any) -> Any:
    """The first process's value, on all of them."""
    box = [value]
    if rank_and_size()[1] > 1:
        dist.broadcast_object_list(box, src=0, group=_host_group(dist.group.WORLD))
    return box[0]
