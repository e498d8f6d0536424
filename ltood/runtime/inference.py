"""The state that a model is evaluated in, whatever it was trained in."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ltood.runtime import processes


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turn autocast and TF32 off.

    Only the `fp32_precision` settings are used. They can be read whichever way a program has set TF32, whereas
    torch's older getters raise once it has used these.
    """
    backends: Any = torch.backends
    with ExitStack() as stack:
        for operations in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv):
            stack.enter_context(_setting(operations, "fp32_precision", "ieee"))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run in eval mode and true float32, uncompiled. Modes, settings and random streams are put back afterwards."""
    modes = {module: module.training for module in model.modules()}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(true_float32(device))
        stack.enter_context(_setting(torch.backends.cudnn, "deterministic", True))
        stack.enter_context(_setting(torch.backends.cudnn, "benchmark", False))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it takes a second
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            model.eval()
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


@contextmanager
def first_ranks_buffers(model: nn.Module) -> Iterator[None]:
    """Give every device the first one's BatchNorm statistics for a while, since the checkpoint holds those."""
    buffers = list(model.buffers()) if processes.rank_and_size()[1] > 1 else []
    own = [buffer.clone() for buffer in buffers]
    for buffer in buffers:
        dist.broadcast(buffer, src=0)
    try:
        yield
    finally:
        for buffer, values in zip(buffers, own, strict=True):
            buffer.copy_(values)
