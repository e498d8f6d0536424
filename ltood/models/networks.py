"""Networks for 32-pixel images that timm lacks."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F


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
    """As `nn.AdaptiveMaxPool2d(1)`, whose backward pass on CUDA is not deterministic."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, x.shape[2:])


class Narrow(nn.Sequential):
    """A small network for CPUs: each stage halves the image at once and adds one residual block."""

    def __init__(self, widths: Sequence[int] = (64, 128, 320)) -> None:
        stages = [_NarrowStage(inputs, width) for inputs, width in pairwise([3, *widths])]
        super().__init__(*stages, _GlobalMaxPool(), nn.Flatten())
        self.feature_info = [{"module": str(i)} for i in range(len(stages))]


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


NETWORKS: dict[str, Callable[..., nn.Module]] = {"narrow": Narrow, "wrn": WideResNet}
