"""Networks written as their projects write them, and apart from ltood's own, for tests to compare with."""

import re
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F

import ltood

QUARTER = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}


class Block(nn.Module):
    def __init__(self, inputs, width, stride, projection):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.shortcut = None
        self.pad = None  # a function in place of the usual shortcut without weights
        if projection and stride == 2:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width))

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.shortcut:
            x = self.shortcut(x)
        elif x.shape != out.shape and self.pad:
            x = self.pad(x)
        elif x.shape != out.shape:
            zeros = torch.zeros_like(out[:, : out.shape[1] // 4])
            x = torch.cat([zeros, x[:, :, ::2, ::2], zeros], 1)
        return F.relu(out + x)


class ResNet(nn.Module):
    """With `head` None it gives features."""

    def __init__(self, blocks=1, width=8, projection=False, head=None, pool=False):
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.pool = pool
        for stage, (inputs, outputs) in enumerate([(1, 1), (1, 2), (2, 4)]):
            first = Block(inputs * width, outputs * width, outputs // inputs, projection)
            rest = [Block(outputs * width, outputs * width, 1, projection) for _ in range(blocks - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(first, *rest))
        self.linear = head

    def forward(self, x):
        x = F.relu(self.bn1(self.conv1(x)))
        x = self.layer3(self.layer2(self.layer1(F.max_pool2d(x, 3, 2, 1) if self.pool else x)))
        features = F.avg_pool2d(x, x.size(3)).view(x.size(0), -1)
        return features if self.linear is None else self.linear(features)


class NormedLinear(nn.Module):
    """LDAM's, whose weight is (d, K)."""

    def __init__(self, width, classes):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, classes))

    def forward(self, x):
        return F.normalize(x, dim=1).mm(F.normalize(self.weight, dim=0))


class Cosine(nn.Module):
    def __init__(self, width, classes, scale, stored=True, unit_features=True):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(classes, width))
        self.scale = nn.Parameter(torch.tensor(scale)) if stored else scale
        self.unit_features = unit_features

    def forward(self, x):
        return self.scale * (F.normalize(x) if self.unit_features else x) @ F.normalize(self.weight).T


class DenseLayer(nn.Module):
    def __init__(self, inputs, growth, new_first):
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, 4 * growth, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(4 * growth)
        self.conv2 = nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False)
        self.new_first = new_first

    def forward(self, x):
        new = self.conv2(F.relu(self.bn2(self.conv1(F.relu(self.bn1(x))))))
        return torch.cat([new, x] if self.new_first else [x, new], 1)


def densenet(layers, growth, reduction, classes, kuangliu=False):
    """With DICE's names, or with kuangliu's names and order of channels."""
    width = 2 * growth
    parts = OrderedDict(conv1=nn.Conv2d(3, width, 3, padding=1, bias=False))
    bn, conv = ("bn", "conv") if kuangliu else ("bn1", "conv1")
    for i in (1, 2, 3):
        block = nn.Sequential(*(DenseLayer(width + j * growth, growth, kuangliu) for j in range(layers)))
        parts[f"dense{i}" if kuangliu else f"block{i}"] = block if kuangliu else nn.Sequential(OrderedDict(layer=block))
        width += layers * growth
        if i < 3:
            steps = {bn: nn.BatchNorm2d(width), "relu": nn.ReLU()}
            steps[conv] = nn.Conv2d(width, width := int(width * reduction), 1, bias=False)
            parts[f"trans{i}"] = nn.Sequential(OrderedDict(steps, pool=nn.AvgPool2d(2)))
    parts |= {bn: nn.BatchNorm2d(width), "relu": nn.ReLU(), "pool": nn.AvgPool2d(8), "flat": nn.Flatten()}
    return nn.Sequential(OrderedDict(parts, fc=nn.Linear(width, classes)))


@torch.no_grad()
def seasoned(network):
    """In eval mode, with BatchNorms that do something."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values, low, high in [(module.running_var, 0.3, 0.6), (module.weight, 0.7, 1.3)]:
                values.uniform_(low, high)
            module.running_mean.normal_(0, 0.1)
            module.bias.normal_(0, 0.1)
    return network.eval()


def renamed(network, patterns):
    """The network's state dict, under another project's names."""
    state = network.state_dict()
    for pattern, replacement in patterns.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


def load(tmp_path, content, **options):
    torch.save(content, tmp_path / "weights.pth")
    return ltood.load_classifier(tmp_path / "weights.pth", **options)


@torch.no_grad()
def assert_gives(model, logits_of):
    """The model gives these logits, and so do the weight and bias that it hands to the detectors."""
    size = model.preprocessing.size
    images = F.interpolate(torch.rand(3, 3, 6, 6), size)
    out = model(images)
    torch.testing.assert_close(out.logits, logits_of((images - model.mean) / model.std), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(F.linear(out.features, *model.head.affine()), out.logits)
    return out
