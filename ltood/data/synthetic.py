"""Images that resemble no class. They stand in for far OOD when a default detector is chosen."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

from ltood.data.images import ImageSet, Pixels

EACH_KIND = 8
SIDE = 128


def made_up_images() -> ImageSet:
    """48 images, the same every time: noise, blotches, stripes, plain colours, drawings and rows of marks."""
    rng = np.random.default_rng(0)
    kinds: tuple[Callable[[np.random.Generator], Image.Image], ...] = (
        _noise,
        _blotches,
        _stripes,
        _plain,
        _drawing,
        _page,
    )
    array = np.stack([np.asarray(kind(rng)) for kind in kinds for _ in range(EACH_KIND)])
    return ImageSet.whole(Pixels("made-up images", array), np.full(len(array), -1))


def _colour(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(rng.integers(256, size=3).tolist())


def _cells(rng: np.random.Generator, count: int, resampling: Image.Resampling) -> Image.Image:
    return Image.fromarray(rng.integers(256, size=(count, count, 3), dtype=np.uint8)).resize((SIDE, SIDE), resampling)


def _noise(rng: np.random.Generator) -> Image.Image:
    return _cells(rng, int(rng.choice([16, 32, 64, SIDE])), Image.Resampling.NEAREST)


def _blotches(rng: np.random.Generator) -> Image.Image:
    return _cells(rng, int(rng.integers(3, 12)), Image.Resampling.BICUBIC)


def _stripes(rng: np.random.Generator) -> Image.Image:
    down, across = rng.uniform(-0.5, 0.5, 2)
    is_first = np.sin(np.add.outer(down * np.arange(SIDE), across * np.arange(SIDE))) > 0
    return Image.fromarray(np.where(is_first[..., None], _colour(rng), _colour(rng)).astype(np.uint8))


def _plain(rng: np.random.Generator) -> Image.Image:
    return Image.new("RGB", (SIDE, SIDE), _colour(rng))


def _drawing(rng: np.random.Generator) -> Image.Image:
    image = _plain(rng)
    for _ in range(6):
        ImageDraw.Draw(image).polygon(rng.integers(SIDE, size=6).tolist(), _colour(rng), _colour(rng), 2)
    return image


def _page(rng: np.random.Generator) -> Image.Image:
    """Like a printed page."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    height = int(rng.integers(6, 16))
    for top in range(4, SIDE - height, height):
        for left in range(4, SIDE - height, height):
            if rng.random() < 0.8:
                stroke = rng.integers(height - 2, size=(4, 2)) + np.array([left, top])
                ImageDraw.Draw(image).line(stroke.ravel().tolist(), "black")
    return image
