"""The mid-level output: which layer of a backbone it comes from, and what is kept of it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@contextmanager
def inspecting(module: nn.Module) -> Iterator[None]:
    """Run a module in eval mode and without gradients, then leave each of its parts in the mode that it had."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def _maps(output: object) -> Tensor | None:
    """Return a layer's feature maps or tokens. Some transformer blocks return them first in a tuple."""
    first = output[0] if isinstance(output, tuple) and output else output
    return first if isinstance(first, Tensor) and first.ndim in (3, 4) else None


def pool_midlevel(output: object, channels_last: bool = False) -> Tensor | None:
    """Take each channel's mean and deviation over the positions: maps (N, C, H, W) or tokens (N, T, C) to (N, 2C).

    Example:
        >>> pool_midlevel(torch.tensor([[[[1.0, 5.0]]]]))
        tensor([[3., 2.]])
    """
    maps = _maps(output)
    if maps is None:
        return None
    if maps.ndim == 4 and not channels_last:
        maps = maps.permute(0, 2, 3, 1)
    maps = maps.detach().flatten(1, -2)
    mean = maps.mean(1, keepdim=True)
    return torch.cat([mean[:, 0], (maps - mean).square().mean(1).sqrt()], 1)


@dataclass
class Middle:
    """What is kept of the mid-level layer's output. Both are None until it has been read.

    Attributes:
        pooled: `pool_midlevel`'s values.
        summary: (N, C), for a whitened head: the mean over the positions, and of tokens also the first, the class's.
    """

    pooled: Tensor | None = None
    summary: Tensor | None = None

    def read(self, output: object, channels_last: bool = False) -> None:
        maps, self.pooled = _maps(output), pool_midlevel(output, channels_last)
        if maps is not None and self.pooled is not None:
            mean = F.normalize(self.pooled[:, : self.pooled.shape[1] // 2])
            self.summary = mean + F.normalize(maps[:, 0].detach()) if maps.ndim == 3 else mean


@contextmanager
def tapping(backbone: nn.Module, layer: str | None) -> Iterator[Middle]:
    """Read the named layer whenever the backbone runs inside this context."""
    middle, channels_last = Middle(), getattr(backbone, "output_fmt", "NCHW") == "NHWC"
    with ExitStack() as hooks:
        if layer:
            module = backbone.get_submodule(layer)
            hooks.enter_context(module.register_forward_hook(lambda _, __, maps: middle.read(maps, channels_last)))
        yield middle


def _three_quarters_up(blocks: list[str]) -> str:
    return blocks[3 * len(blocks) // 4 - 1]


def listed_midlevel(backbone: nn.Module) -> str | None:
    """Name the last stage but one in `feature_info`, or in a transformer the block three quarters of the way up."""
    names = [entry["module"] for entry in getattr(backbone, "feature_info", [])]
    if len(names) < 2:
        return None
    name = names[-2] if len(names) <= 6 else _three_quarters_up(names)
    return name if name in dict(backbone.named_modules()) else None


def find_midlevel(backbone: nn.Module, size: int) -> str | None:
    """Name the mid-level layer of a network that lists no stages, from the shapes that its layers give."""
    shapes = _output_shapes(backbone, size)
    stacks = [
        [f"{name}.{key}".removeprefix(".") for key, _ in module.named_children()]
        for name, module in backbone.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and len({type(child) for child in module.children()}) == 1
    ]
    token_stacks = [names for names in stacks if all(len(shapes.get(name, ())) == 3 for name in names)]
    blocks = max(token_stacks, key=len, default=[])
    if len(blocks) >= 2:
        return _three_quarters_up(blocks)
    sides = {name: shape[2] for name, shape in shapes.items() if len(shape) == 4 and shape[2] == shape[3] > 1}
    if not sides:
        return None
    levels = sorted(set(sides.values()))
    names = [name for name, side in sides.items() if side == levels[min(1, len(levels) - 1)]]
    # A whole stage has a shorter name than its parts, and than the first layers of the next stage.
    outermost = [name for name in names if name.count(".") == min(other.count(".") for other in names)]
    return outermost[-1] if len(levels) > 1 else outermost[(len(outermost) - 1) // 2]


def _output_shapes(backbone: nn.Module, size: int) -> dict[str, torch.Size]:
    """Return the output shapes of the layers that run once and give maps or tokens, in the order of finishing."""
    shapes = {}
    calls: Counter[str] = Counter()

    def record(name: str, layer: nn.Module, inputs: object, output: object) -> None:
        calls[name] += 1
        maps = _maps(output)
        if maps is not None and len(maps) == 1:  # which leaves out windows and sequence-first tokens
            shapes[name] = maps.shape

    with ExitStack() as hooks, inspecting(backbone):
        for name, layer in backbone.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        backbone(torch.zeros(1, 3, size, size))
    return {name: shape for name, shape in shapes.items() if calls[name] == 1}
