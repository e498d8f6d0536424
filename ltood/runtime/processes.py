"""Talk between the processes of a job that does not go through the GPUs."""

import fcntl
import functools
import ipaddress
import os
import socket
import struct
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

PATIENCE = timedelta(hours=48)  # for a process that checks images or fits detectors; its death ends the wait at once
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def _address_towards(host: str) -> str | None:
    """Return this node's IPv4 address on its route to `host`. Connecting a datagram socket sends nothing."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0]
    return None


def _interface_with(address: str | None) -> str | None:
    for _, name in socket.if_nameindex():
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            if socket.inet_ntoa(answer[20:24]) == address:
                return name
    return None


def _is_reachable(address: str | None) -> bool:
    return address is not None and not ipaddress.ip_address(address).is_loopback


def gloo_interface(addresses: list[str | None]) -> str | None:
    """Return the network interface that Gloo must be told to use, or None if its own choice will do.

    Gloo listens where the host name resolves to. Many systems resolve it to loopback, which other nodes cannot reach.
    `addresses` has each process's address on its route to the first.
    """
    peer = next(filter(_is_reachable, addresses), None)
    if peer is None or _is_reachable(_address_towards(socket.gethostname())):
        return None
    return _interface_with(_address_towards(peer))


@functools.cache
def _host_group(world: dist.ProcessGroup | None) -> Any:
    addresses: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(addresses, _address_towards(os.environ.get("MASTER_ADDR", "localhost")))
    if interface := gloo_interface(addresses):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def open_host_group() -> None:
    """Open the group that the processes talk over. All call this at about the same time."""
    if rank_and_size()[1] > 1:
        _host_group(dist.group.WORLD)


def gather(value: T) -> list[T]:
    """Return everyone's value on the first process, in rank order; nothing on the others."""
    rank, size = rank_and_size()
    if size == 1:
        return [value]
    values: list[Any] = [None] * size if rank == 0 else []
    dist.gather_object(value, values or None, dst=0, group=_host_group(dist.group.WORLD))
    return values


def gather_everywhere(value: T) -> list[T]:
    """Return everyone's value on every process, in rank order."""
    return from_first(gather(value))


def collect_rows(tensors: dict[str, torch.Tensor], own: range, everywhere: bool = False) -> None:
    """Fill the first process's tensors, or everyone's, with each process's `own` rows. No copy of them is made.

    Those who receive hold tensors of all the rows, with their own in place. The others hold only their own rows.
    """
    rank, size = rank_and_size()
    if size == 1:
        return
    group, shares = _host_group(dist.group.WORLD), gather_everywhere(own)
    for name, shape, dtype in from_first([(name, values.shape, values.dtype) for name, values in tensors.items()]):
        if everywhere and name not in tensors:  # this process had no rows
            tensors[name] = torch.empty(shape, dtype=dtype)
        for sender, rows in enumerate(shares):
            if rows and everywhere:
                dist.broadcast(tensors[name][rows.start : rows.stop], sender, group)
            elif rows and rank == 0 and sender > 0:
                dist.recv(tensors[name][rows.start : rows.stop], sender, group)
            elif rows and rank == sender > 0:
                dist.send(tensors[name], 0, group)


def from_first(value: T) -> T:
    """Return the first process's value, on all of them."""
    box = [value]
    if rank_and_size()[1] > 1:
        dist.broadcast_object_list(box, src=0, group=_host_group(dist.group.WORLD))
    return box[0]


def wait_for_all() -> None:
    """Wait for all processes. Unlike torch's barrier, this involves no device."""
    gather_everywhere(None)
