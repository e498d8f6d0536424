"""Augmentation of a whole batch on its device, with a separate random draw for every image.

torchvision's transforms draw once per call, so they would give a whole batch the same crop.
Nothing here reads a value back to the host or copies one to the device.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.errors import require

TRIVIAL_OPERATIONS = (
    "identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate", "brightness",
    "saturation", "contrast", "sharpness", "posterize", "solarize", "autocontrast",
)  # fmt: skip


@dataclass
class Augment:
    """How training images are altered.

    Args:
        crop: `pad` shifts by up to an eighth of the side; `resized` is a random resized crop.
            Images that stream from disk always get the resized crop, in the loader.
        min_area: Smallest share of the image that a resized crop keeps.
        flip: Mirror half of the images.
        trivial: Strength of one TrivialAugment operation per image; 1 is its wide range, 0 is off.
        jitter: Chance of colour jitter (brightness, contrast and saturation 0.4, hue 0.1).
        greyscale: Chance of losing all colour.
        cutout: Side of a blanked square, as a share of the image's side.
        padding: What a shift or a rotation brings in from beyond the border; by default the image's reflection.
    """

    crop: Literal["pad", "resized", "none"] = "pad"
    min_area: float = 0.2
    flip: bool = True
    trivial: float = 0.4
    jitter: float = 0.0
    greyscale: float = 0.0
    cutout: float = 0.0
    padding: Literal["black"] | None = None

    def __post_init__(self) -> None:
        for name in ("min_area", "trivial", "jitter", "greyscale", "cutout"):
            require(0 <= getattr(self, name) <= 1, f"augment.{name} must be between 0 and 1")

    def apply(self, images: Tensor, *, cropped: bool = False, size: int | None = None) -> Tensor:
        """Alter uint8 (N, 3, S, S), and return float32 in [0, 1], `size` pixels a side (by default S)."""
        x = images.float().div_(255)
        levels = _draw_levels(len(x), self.trivial, x.device)
        x = self._warp(x, levels, "none" if cropped else self.crop)
        if size is not None and size != x.shape[-1]:
            x = F.interpolate(x, size=(size, size), mode="bilinear", antialias=True)
        if self.trivial:
            x = recolour(x, levels)
        if self.jitter:
            x = _jitter(x, self.jitter)
        if self.greyscale:
            x = torch.where(_uniform(x) < self.greyscale, _grey(x), x)
        if self.cutout:
            x = x * ~random_boxes(x, torch.full((len(x),), self.cutout, device=x.device))
        return x.contiguous(memory_format=torch.channels_last)

    def _warp(self, x: Tensor, levels: dict[str, Tensor], crop: str) -> Tensor:
        """Crop, flip and the geometric operations, composed into one resampling."""
        side = x.shape[-1]
        draw = torch.rand(5, len(x), 1, 1, device=x.device)
        if crop == "none" and not self.trivial:  # nothing to resample
            return torch.where(draw[0, :, None] < 0.5, x.flip(-1), x) if self.flip else x
        centres = (torch.arange(side, device=x.device) * 2 + 1) / side - 1
        u, v = warp_points(centres[None, None, :], centres[None, :, None], levels)
        if self.flip:
            u = torch.where(draw[0] < 0.5, -u, u)
        if crop == "pad":
            pad = side // 8
            shift = ((draw[1:3] * (2 * pad + 1)).floor() - pad) * (2 / side)
            u, v = u + shift[0], v + shift[1]
        elif crop == "resized":
            area = self.min_area + (1 - self.min_area) * draw[3]
            aspect = (4 / 3) ** (2 * draw[4] - 1)
            width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
            u = u * width + (1 - width) * (2 * draw[1] - 1)
            v = v * height + (1 - height) * (2 * draw[2] - 1)
        grid = torch.stack(torch.broadcast_tensors(u, v), dim=-1)
        is_black = self.padding == "black" and crop != "resized"  # a resized crop lies inside the image
        return F.grid_sample(x, grid, padding_mode="zeros" if is_black else "reflection", align_corners=False)


def _draw_levels(n: int, strength: float, device: torch.device) -> dict[str, Tensor]:
    """Return each operation's signed magnitude (N, 1, 1): zero for the images that drew another one."""
    count = len(TRIVIAL_OPERATIONS)
    chosen = torch.randint(count, (n,), device=device) == torch.arange(count, device=device)[:, None]
    levels = chosen * (torch.rand(n, device=device) * 2 - 1) * strength
    return dict(zip(TRIVIAL_OPERATIONS, levels[:, :, None, None], strict=True))


def warp_points(u: Tensor, v: Tensor, levels: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return where output points (u, v) in [-1, 1] are read from, under the geometric operations."""
    angle = levels["rotate"] * math.radians(135)
    cos, sin = angle.cos(), angle.sin()
    return (
        cos * u + ((0.99 * levels["shear_x"] - sin) * v + 2 * levels["translate_x"]),
        cos * v + ((0.99 * levels["shear_y"] + sin) * u + 2 * levels["translate_y"]),
    )


def recolour(x: Tensor, levels: dict[str, Tensor]) -> Tensor:
    """Apply TrivialAugment's colour operations; each leaves an image alone where its level is zero."""
    level = {name: value[:, None] for name, value in levels.items()}
    grey = _grey(x)
    smooth = x.lerp(F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), 9 / 13)
    x = x + 0.99 * (
        level["brightness"] * x
        + level["saturation"] * (x - grey)
        + level["contrast"] * (x - grey.mean((2, 3), keepdim=True))
        + level["sharpness"] * (x - smooth)
    )
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    stretch = (level["autocontrast"] != 0) & (high > low)
    x = ((x - low * stretch) / torch.where(stretch, high - low, 1)).clamp_(0, 1)
    step = (6 * level["posterize"].abs()).round().exp2() / 255
    x = torch.where(level["posterize"] != 0, (x / step + 1e-3).floor() * step, x)
    return torch.where(x > 1 - level["solarize"].abs(), 1 - x, x)


def random_boxes(x: Tensor, sides: Tensor) -> Tensor:
    """Return a mask (N, 1, S, S) of one square an image: `sides` (N,) of S wide, clipped at the border."""
    size = x.shape[-1]
    centre = torch.randint(size, (2, len(x), 1), device=x.device)
    half = (sides * size / 2).floor()[:, None]
    offset = torch.arange(size, device=x.device) - centre
    inside = (offset >= -half) & (offset < half)
    return inside[0, :, None, :, None] & inside[1, :, None, None, :]


def _uniform(x: Tensor) -> Tensor:
    return torch.rand(len(x), 1, 1, 1, device=x.device)


def _grey(x: Tensor) -> Tensor:
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def _jitter(x: Tensor, chance: float) -> Tensor:
    draw = (torch.rand(4, len(x), 1, 1, 1, device=x.device) * 2 - 1) * (_uniform(x) < chance)
    x = (x * (1 + 0.4 * draw[0])).clamp_(0, 1)
    x = torch.lerp(x, _grey(x).mean((2, 3), keepdim=True), -0.4 * draw[1]).clamp_(0, 1)
    x = torch.lerp(x, _grey(x), -0.4 * draw[2]).clamp_(0, 1)
    # A hue shift is a rotation about the grey axis of the colour cube.
    angle, mean = draw[3] * 0.2 * math.pi, x.mean(1, keepdim=True)
    across = (x.roll(1, 1) - x.roll(-1, 1)) / math.sqrt(3)
    return (mean + (x - mean) * angle.cos() + across * angle.sin()).clamp_(0, 1)
