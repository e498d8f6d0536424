"""Networks for 32-pixel images that timm lacks. Each maps (N, 3, S, S) to features (N, d).

`feature_info` is timm's way of listing a network's stages; the mid-level output comes from one of them.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ltood.errors import require


class _NarrowStage(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        # Pooling comes before the normalisation, which then has a quarter of the work.
        self.down = nn.Sequential(
            nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.ReLU(True)
        )
        self.branch = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.activation = nn.ReLU(True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.activation(self.branch(x) + x)


class _GlobalMaxPool(nn.Module):
    """The maximum over all positions. `nn.AdaptiveMaxPool2d(1)` has no deterministic backward pass on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, x.shape[2:])


class Narrow(nn.Sequential):
    """A small network for CPUs: each stage halves the image at once and adds one residual block."""

    def __init__(self, widths: Sequence[int] = (64, 128, 320)) -> None:
        stages = [_NarrowStage(inputs, width) for inputs, width in pairwise([3, *widths])]
        super().__init__(*stages, _GlobalMaxPool(), nn.Flatten())
        self.feature_info = [{"module": str(i)} for i in range(len(stages))]

    def forward(self, x: Tensor) -> Tensor:
        """Run the layers in turn. Of `nn.Sequential`'s own loop, torch 2.11 would compile a graph for each stage."""
        for layer in self:
            x = layer(x)
        return x


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.relu = nn.ReLU(True)
        self.convShortcut = nn.Conv2d(inputs, width, 1, stride, bias=False) if inputs != width else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.relu(self.bn1(x))
        skip = x if self.convShortcut is None else self.convShortcut(activated)
        return skip + self.conv2(self.relu(self.bn2(self.conv1(activated))))


class WideResNet(nn.Module):
    """Zagoruyko and Komodakis's network, with the names that Outlier Exposure's checkpoints use."""

    def __init__(self, depth: int = 40, widen: int = 2) -> None:
        super().__init__()
        require(depth >= 10 and depth % 6 == 4, f"A wide ResNet's depth is 6n + 4, such as 28 or 40, not {depth}")

        def group(inputs: int, width: int, stride: int) -> nn.Module:
            rest = [_WideBlock(width, width, 1) for _ in range((depth - 4) // 6 - 1)]
            return nn.Sequential(OrderedDict(layer=nn.Sequential(_WideBlock(inputs, width, stride), *rest)))

        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.block1 = group(16, 16 * widen, 1)
        self.block2 = group(16 * widen, 32 * widen, 2)
        self.block3 = group(32 * widen, 64 * widen, 2)
        self.bn1 = nn.BatchNorm2d(64 * widen)
        self.feature_info = [{"module": f"block{i}"} for i in (1, 2, 3)]

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn1(self.block3(self.block2(self.block1(self.conv1(x)))))).mean((2, 3))


SHORTCUTS = ("centred", "appended", "pooled_centred", "pooled_appended")


class PaddedShortcut(nn.Module):
    """He et al.'s option A, which has no weights, in one of the `SHORTCUTS`.

    It takes every other pixel, or if pooled the mean of each 2 x 2. The new channels are zeros, which are appended, or
    put on both sides of the old ones.
    """

    def __init__(self, added: int, stride: int, kind: str) -> None:
        super().__init__()
        self.added = added
        self.stride = stride
        self.kind = kind

    def forward(self, x: Tensor) -> Tensor:
        if self.kind.startswith("pooled"):
            x = F.avg_pool2d(x, self.stride, ceil_mode=True)
        else:
            x = x[:, :, :: self.stride, :: self.stride]
        before = self.added // 2 if self.kind.endswith("centred") else 0
        return F.pad(x, (0, 0, 0, 0, before, self.added - before))


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, projection: bool, shortcut: str) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        self.bottleneck = bottleneck
        self.conv1 = _conv(inputs, width, 1) if bottleneck else _conv(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, stride if bottleneck else 1)
        self.bn2 = nn.BatchNorm2d(width)
        if bottleneck:
            self.conv3 = _conv(width, self.outputs, 1)
            self.bn3 = nn.BatchNorm2d(self.outputs)
        self.downsample: nn.Module
        if stride == 1 and inputs == self.outputs:
            self.downsample = nn.Identity()
        elif projection:
            self.downsample = nn.Sequential(_conv(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs))
        else:
            self.downsample = PaddedShortcut(self.outputs - inputs, stride, shortcut)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.bottleneck:
            branch = self.bn3(self.conv3(branch.relu_()))
        return (branch + self.downsample(x)).relu_()


class CifarResNet(nn.Module):
    """He et al.'s ResNet for CIFAR: a 3 x 3 stem, then stages that each halve the image, but for the first.

    Args:
        blocks: The number of blocks in each stage. Three stages of n make the ResNet of depth 6n + 2.
        widths: Each stage's channels; by default 16, 32, 64 and so on.
        projection: Where the shape changes, the shortcut is a 1 x 1 convolution, and not padding with zeros.
        bottleneck: Blocks of three convolutions, whose output is four times as wide.
        stem_width: The first convolution's channels; by default the first stage's.
        shortcut: Without `projection`, one of `SHORTCUTS`; see `PaddedShortcut`.

    Example:
        >>> CifarResNet(blocks=(5, 5, 5))(torch.zeros(2, 3, 32, 32)).shape
        torch.Size([2, 64])
    """

    def __init__(
        self,
        blocks: Sequence[int] = (5, 5, 5),
        widths: Sequence[int] | None = None,
        projection: bool = False,
        bottleneck: bool = False,
        stem_width: int | None = None,
        shortcut: str = "centred",
    ) -> None:
        super().__init__()
        require(shortcut in SHORTCUTS, f"shortcut is one of {', '.join(SHORTCUTS)}, not '{shortcut}'")
        widths = widths or [16 * 2**stage for stage in range(len(blocks))]
        require(len(widths) == len(blocks), "blocks and widths need one value each for every stage")
        inputs = stem_width or widths[0]
        self.conv1 = _conv(3, inputs, 3)
        self.bn1 = nn.BatchNorm2d(inputs)
        self.maxpool: nn.Module = nn.Identity()
        self.feature_info = []
        for number, (count, width) in enumerate(zip(blocks, widths, strict=True), start=1):
            stage = nn.Sequential()
            for index in range(count):
                stride = 2 if index == 0 and number > 1 else 1
                block = _ResidualBlock(inputs, width, stride, bottleneck, projection, shortcut)
                stage.append(block)
                inputs = block.outputs
            self.add_module(f"layer{number}", stage)
            self.feature_info.append({"module": f"layer{number}"})

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        for stage in self.feature_info:
            x = getattr(self, stage["module"])(x)
        return x.mean((2, 3))


class _DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int, bottleneck: bool, new_first: bool) -> None:
        super().__init__()
        self.bottleneck, self.new_first = bottleneck, new_first
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv(inputs, 4 * growth, 1) if bottleneck else _conv(inputs, growth, 3)
        if bottleneck:
            self.bn2 = nn.BatchNorm2d(4 * growth)
            self.conv2 = _conv(4 * growth, growth, 3)

    def forward(self, x: Tensor) -> Tensor:
        new = self.conv1(self.bn1(x).relu_())
        if self.bottleneck:
            new = self.conv2(self.bn2(new).relu_())
        return torch.cat([new, x] if self.new_first else [x, new], 1)


class DenseNet(nn.Module):
    """Huang et al.'s DenseNet for CIFAR, with the names that ODIN's and OpenOOD's checkpoints use.

    Args:
        blocks: The number of layers in each block. Three blocks of n make the DenseNet-BC of depth 6n + 4.
        growth: The channels that each layer adds.
        compression: The share of the channels that a transition between blocks keeps.
        bottleneck: Each layer starts with a 1 x 1 convolution.
        stem_width: The first convolution's channels; by default twice `growth`.
        new_first: A layer puts its channels before the old ones, and not after them.

    Example:
        >>> DenseNet(blocks=(16, 16, 16), growth=12).bn1.num_features
        342
    """

    def __init__(
        self,
        blocks: Sequence[int] = (16, 16, 16),
        growth: int = 12,
        compression: float = 0.5,
        bottleneck: bool = True,
        stem_width: int | None = None,
        new_first: bool = False,
    ) -> None:
        super().__init__()
        width = stem_width or 2 * growth
        self.conv1 = _conv(3, width, 3)
        for number, count in enumerate(blocks, start=1):
            layers = [_DenseLayer(width + i * growth, growth, bottleneck, new_first) for i in range(count)]
            self.add_module(f"block{number}", nn.Sequential(OrderedDict(layer=nn.Sequential(*layers))))
            width += count * growth
            if number < len(blocks):
                kept = int(width * compression)
                parts = OrderedDict(
                    bn1=nn.BatchNorm2d(width), relu=nn.ReLU(True), conv1=_conv(width, kept, 1), pool=nn.AvgPool2d(2)
                )
                self.add_module(f"trans{number}", nn.Sequential(parts))
                width = kept
        self.bn1 = nn.BatchNorm2d(width)
        self.feature_info = [{"module": f"block{number + 1}"} for number in range(len(blocks))]

    def forward(self, x: Tensor) -> Tensor:
        for part in self.children():
            x = part(x)
        return x.relu_().mean((2, 3))


def _conv(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Conv2d:
    convolution = nn.Conv2d(inputs, outputs, side, stride, padding=side // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return convolution


NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "narrow": Narrow,
    "wrn": WideResNet,
    "densenet_bc": DenseNet,
    "cifar_resnet": CifarResNet,
    **{f"resnet{6 * n + 2}": partial(CifarResNet, blocks=(n, n, n)) for n in (3, 5, 7, 9, 18)},
}
