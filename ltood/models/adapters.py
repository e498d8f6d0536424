"""Small adapters beside the layers of a frozen transformer, as in AdaptFormer (Chen et al., 2022) and LIFT."""

from typing import Any

from torch import Tensor, nn

from ltood.errors import require


class Adapted(nn.Module):
    """A layer with its scale, plus a bottleneck on the same input. The bottleneck starts by adding nothing."""

    def __init__(self, layer: nn.Module, scale: nn.Module, width: int, inner: int) -> None:
        super().__init__()
        self.layer = layer
        self.scale = scale
        up = nn.Linear(inner, width)
        nn.init.zeros_(up.weight)
        nn.init.zeros_(up.bias)
        self.adapter = nn.Sequential(nn.Linear(width, inner), nn.ReLU(), up)

    def forward(self, tokens: Tensor, *args: object, **kwargs: object) -> Tensor:
        return self.scale(self.layer(tokens, *args, **kwargs)) + self.adapter(tokens)


def add_adapters(backbone: nn.Module, inner: int) -> None:
    """Freeze a vision transformer, and put an adapter beside each block's attention and its MLP."""
    parts = ("attn", "ls1", "mlp", "ls2", "norm2")
    blocks: list[Any] = [block for block in backbone.modules() if all(hasattr(block, part) for part in parts)]
    require(
        blocks, "Adapters need one of timm's vision transformers, such as DINOv2 or CLIP. Use `frozen` for this one."
    )
    backbone.requires_grad_(False)
    for block in blocks:
        width = len(block.norm2.weight)
        block.attn, block.ls1 = Adapted(block.attn, block.ls1, width, inner), nn.Identity()
        block.mlp, block.ls2 = Adapted(block.mlp, block.ls2, width, inner), nn.Identity()
