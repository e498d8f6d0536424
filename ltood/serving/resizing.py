"""`Preprocessing.crop` as tensor operations that can be exported, with Pillow's result to the last bit.

ONNX's own Resize rounds in other places. One grey level in a few pixels is enough to change an int8 model's answer to
a borderline image, so Pillow's fixed-point weights are worked out here in whole numbers.
"""

import PIL
import torch
from torch import Tensor

from ltood.data.preprocessing import Preprocessing

FILTERS = ("bilinear", "bicubic")
ONE = 1 << 22  # a weight of 1
_SOMETIMES_GOES_DOWN_FIRST = int(PIL.__version__.partition(".")[0]) >= 13


def cropped(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Return uint8 images (N, 3, H, W) as (N, 3, S, S). Those that have that size already are left as they are."""
    size, side = preprocessing.size, preprocessing.side
    rows, columns = (torch.arange(length) for length in images.shape[2:])
    height, width = rows[-1] + 1, columns[-1] + 1
    is_ready = (height == size) & (width == size)
    weights, shrinkages = [], []
    for places, length in ((rows, height), (columns, width)):
        target = side * length // (length if preprocessing.squash else torch.minimum(height, width))
        target = torch.where(is_ready, size, target)
        corner, is_odd = (target - size) // 2, (target - size) % 2
        corner = corner if preprocessing.round_down else corner + is_odd * (corner % 2)  # a half goes to the even side
        weights.append(_weights(places, length, corner + torch.arange(size), target, preprocessing.interpolation))
        shrinkages.append(length - target)
    (down, across), pixels = weights, images.float()
    resized = _applied(_applied(pixels, across).transpose(2, 3), down).transpose(2, 3)
    if _SOMETIMES_GOES_DOWN_FIRST:  # each pass rounds, so their order matters
        goes_down_first = (shrinkages[0] > 0) & (shrinkages[0] > 2 * shrinkages[1])
        resized = torch.where(
            goes_down_first, _applied(_applied(pixels.transpose(2, 3), down).transpose(2, 3), across), resized
        )
    return resized.to(torch.uint8)


def _weights(places: Tensor, length: Tensor, kept: Tensor, target: Tensor, interpolation: str) -> Tensor:
    """Return the weights (length, S) that resize a line to `target` pixels, of which those at `kept` are wanted."""
    unit = 2 * torch.maximum(length, target)
    x = ((2 * places[:, None] + 1) * target - (2 * kept + 1) * length).abs()  # a distance, times `unit`
    if interpolation == "bilinear":
        values = unit - torch.minimum(x, unit)
    else:
        x = torch.minimum(x, 2 * unit)
        near = (3 * x - 5 * unit) * x * x + 2 * unit * unit * unit
        values = torch.where(x < unit, near, (unit - x) * (x - 2 * unit) * (x - 2 * unit))
    # ONE * values / total, rounded. A float's guess is off by one at most, and the remainder says which way. The two
    # products may overflow, and their difference is right all the same.
    total, sizes = values.sum(0), values.abs()
    guess = (sizes.float() / total.float() * ONE).round().long()
    remainder = 2 * ONE * sizes - 2 * guess * total
    return values.sign() * (guess + (remainder >= total).long() - (remainder < -total).long())


def _applied(pixels: Tensor, weights: Tensor) -> Tensor:
    """Return `round(pixels @ weights / ONE)` from 0 to 255. In two parts, every sum is exact in float32."""
    high = (weights.float() / 256).round()
    low = weights.float() - 256 * high
    sums = pixels @ high + ((pixels @ low + ONE // 2) / 256).floor()
    return (sums / (ONE // 256)).floor().clamp(0, 255)
