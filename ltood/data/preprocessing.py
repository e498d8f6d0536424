"""How an image becomes a network's input. Every model carries its own."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image

from ltood.data.decoding.decode import upright
from ltood.errors import InputError, require, unknown

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_SIZE = 1024
MAX_UNCROPPED = 64  # images up to this size are by custom evaluated whole
INTERPOLATIONS = tuple(member.name.lower() for member in Image.Resampling)


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `resize`, crop the central `size` square, divide by 255, and normalise.

    Attributes:
        size: The side of the network's input, in pixels.
        resize: The shorter side before the crop; by default `size`.
        mean: What is subtracted from red, green and blue, on the scale 0 to 1.
        std: What they are then divided by.
        interpolation: One of Pillow's filters, such as `bilinear` or `bicubic`.
        squash: Resize both sides, so that the aspect ratio is not kept.
        bits: How many bits of a 16-bit file the data set uses. With None, each file's brightest pixel decides.
        round_down: Round the crop's corner down, as transformers does, and not to the nearest, as torchvision does.

    Example:
        >>> Preprocessing(224, resize=256).crop(Image.new("L", (640, 480))).shape
        (224, 224, 3)
    """

    size: int
    resize: int | None = None
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    interpolation: str = "bilinear"
    squash: bool = False
    bits: int | None = None
    round_down: bool = False

    def __post_init__(self) -> None:
        size = _whole_number("The image size", self.size, 8, MAX_SIZE)
        checked = {
            "size": size,
            "mean": _per_channel("mean", self.mean),
            "std": _per_channel("std", self.std),
            "interpolation": str(self.interpolation).strip().lower(),
        }
        if self.resize is not None:
            checked["resize"] = _whole_number(f"To crop {size} pixels, resize", self.resize, size, 2 * MAX_SIZE)
        if self.bits is not None:
            checked["bits"] = _whole_number("bits", self.bits, 8, 16)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        require(min(self.std) > 0, f"std must be above 0, not {list(self.std)}")
        if self.interpolation not in INTERPOLATIONS:
            raise unknown("interpolation", self.interpolation, INTERPOLATIONS)
        for name in ("squash", "round_down"):
            require(isinstance(getattr(self, name), bool), f"{name} must be true or false, not {getattr(self, name)!r}")

    @property
    def side(self) -> int:
        return self.resize or self.size

    def changed(self, values: Mapping[str, Any]) -> "Preprocessing":
        """Return a copy with other values. `resize` follows a new `size`, and up to 64 pixels nothing is cropped.

        Example:
            >>> [Preprocessing(224, resize=256).changed({"size": size}).side for size in (32, 112, 448)]
            [32, 128, 512]
        """
        known = [field.name for field in fields(self)]
        for key in values:
            if key not in known:
                raise unknown("key of preprocessing", key, known)
        size = _whole_number("The image size", values.get("size", self.size), 8, MAX_SIZE)
        resize = self.resize
        if resize and size != self.size:
            resize = round(size * resize / self.size) if size > MAX_UNCROPPED else None
        return replace(self, **{"resize": resize, **values})

    def crop(self, image: Image.Image) -> np.ndarray:
        """Return an image as RGB uint8 (size, size, 3), to the pixel as torchvision's Resize and CenterCrop."""
        if image.mode != "RGB" or image.has_transparency_data:
            image = upright(image, "the image", self.bits)
        if self.squash:
            target = (self.side, self.side)
        else:
            short = min(image.size)
            if max(image.size) > 16 * short:  # a strip would be enlarged to gigabytes before its crop
                image = self._centre(image, min(image.width, 16 * short), min(image.height, 16 * short))
            target = (self.side * image.width // short, self.side * image.height // short)
        image = image.resize(target, Image.Resampling[self.interpolation.upper()])
        return np.asarray(self._centre(image, self.size, self.size))

    def _centre(self, image: Image.Image, width: int, height: int) -> Image.Image:
        rounded = math.floor if self.round_down else round
        left, top = rounded((image.width - width) / 2), rounded((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))

    def __str__(self) -> str:
        mean, std = (", ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return f"{self.size} pixels, mean ({mean}), std ({std})"


def _whole_number(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not low <= int(value) <= high:
        raise InputError(f"{name} must be {low} to {high}, as a whole number, not {value!r}")
    return int(value)


def _per_channel(name: str, values: Iterable[float]) -> tuple[float, ...]:
    wanted = f"{name} needs 3 values, numbers for red, green and blue, not {values!r}"
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError) as error:
        raise InputError(wanted) from error
    require(len(numbers) == 3 and not isinstance(values, str) and all(map(math.isfinite, numbers)), wanted)
    hint = ": divide these by 255" if max(numbers) > 1 else ""
    require(min(numbers) >= 0 and max(numbers) <= 1, f"{name} is on the scale 0 to 1, and cannot be {values!r}{hint}")
    return numbers
