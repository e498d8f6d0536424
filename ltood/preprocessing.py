"""How an image becomes a network's input. Every model carries its own."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ltood.errors import require

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_SIZE = 1024


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `resize`, crop the central `size` square, divide by 255, normalise.

    With `squash` both sides are resized, so the aspect ratio is not kept. `bits` is how many bits of a 16-bit
    file the data set uses; with None, each such file's brightest pixel decides.
    """

    size: int
    resize: int | None = None
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    interpolation: str = "bilinear"
    squash: bool = False
    bits: int | None = None

    def __post_init__(self) -> None:
        require(8 <= self.size <= MAX_SIZE, f"The image size must be 8 to {MAX_SIZE}, not {self.size}")
        require(self.size <= self.side <= 2 * MAX_SIZE, f"Cannot crop {self.size} from {self.side} pixels")
        require(len(self.mean) == len(self.std) == 3 and min(self.std) > 0, "mean and std need 3 values")
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))

    @property
    def side(self) -> int:
        return self.resize or self.size

    def crop(self, image: Image.Image) -> np.ndarray:
        """An RGB image as uint8 (size, size, 3), to the pixel as torchvision's Resize and CenterCrop."""
        if self.squash:
            target = (self.side, self.side)
        else:
            short = min(image.size)
            if max(image.size) > 16 * short:  # a strip would be enlarged to gigabytes before its crop
                image = _centre(image, min(image.width, 16 * short), min(image.height, 16 * short))
            target = (self.side * image.width // short, self.side * image.height // short)
        image = image.resize(target, Image.Resampling[self.interpolation.upper()])
        return np.asarray(_centre(image, self.size, self.size))

    def __str__(self) -> str:
        mean, std = (", ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return f"{self.size} pixels, mean ({mean}), std ({std})"


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
