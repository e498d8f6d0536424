"""Images with more than 8 bits a sample. Cameras and scanners often use only the lowest 10 to 14 of a file's 16."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from ltood.data.decoding.memory import strips
from ltood.errors import require

FULL_BITS = 16

_NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"
_OTHER_ORDER = {"L": "B", "B": "L"}


def is_deep(image: Image.Image) -> bool:
    """Return whether the samples are whole numbers of over 8 bits. Pillow forgets this of a loaded colour image."""
    return image.mode.startswith("I") or _is_deep_ppm(image) or _is_deep_colour(image)


def is_garbled_by_pillow(image: Image.Image) -> bool:
    """Return whether this is an uncompressed 16-bit TIFF with a plane a colour, which Pillow reads as 8-bit."""
    return _is_deep_colour(image) and ";16" not in _first_arguments(image)[0]


def samples(image: Image.Image, name: str) -> np.ndarray:
    """Return a deep image's values as its file has them, upright: (H, W), or (H, W, C) with the bands of its mode."""
    if _is_deep_ppm(image):
        return _ppm_samples(image)
    if _is_deep_colour(image):
        return _colour_samples(image, name)
    return grey_samples(ImageOps.exif_transpose(image), name)


def grey_samples(image: Image.Image, name: str) -> np.ndarray:
    values = _as_array(image)
    top = white_level(image)
    require(
        values.min() >= 0 and values.max() <= top, f"{name}: pixel values outside 0 to {top}; save it with 8 or 16 bits"
    )
    return values


def white_level(image: Image.Image) -> int:
    return 1 if image.mode == "F" else 2**FULL_BITS - 1


def bits_of(values: np.ndarray, mode: str) -> int:
    """Return how many bits the brightest sample needs, and at least 8. Opacity is no brightness.

    >>> bits_of(np.array([[0, 1020]]), "L")
    10
    """
    colours = values[..., :3] if mode == "RGBA" else values
    return max(int(colours.max()).bit_length(), 8)


def rescale(values: np.ndarray, white: int) -> np.ndarray:
    """Return round(255 * value / white), as uint8."""
    return _in_strips(values, lambda strip: (strip.astype(np.float32) * (255 / white)).round())


def to_8_bits(values: np.ndarray, mode: str, bits: int) -> np.ndarray:
    """Return min(value >> (bits - 8), 255), as uint8.

    >>> to_8_bits(np.array([[4, 1020, 5000]]), "L", bits=10).tolist()
    [[1, 255, 255]]
    """
    narrow = _in_strips(values, lambda strip: np.minimum(strip >> (bits - 8), 255))
    if mode == "RGBA" and values[..., 3].max() >= 2**bits:  # opacity usually has the full range even so
        narrow[..., 3] = values[..., 3] >> 8
    return narrow


def _in_strips(values: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    narrow = np.empty(values.shape, np.uint8)
    for _, top, _, bottom in strips(values.shape[1], len(values)):
        narrow[top:bottom] = convert(values[top:bottom])
    return narrow


def _first_arguments(image: Image.Image) -> tuple:
    """Return what Pillow will tell its decoder: the layout of the bytes (its "raw mode") first."""
    tiles = getattr(image, "tile", None)
    return _as_tuple(tiles[0].args) if tiles else (None,)


def _as_tuple(arguments: object) -> tuple:
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _is_deep_ppm(image: Image.Image) -> bool:
    """Return whether this is a PPM of over 8 bits, which Pillow would stretch to the range that its header allows."""
    arguments = _first_arguments(image)
    return image.format == "PPM" and len(arguments) == 2 and arguments[1] > 255


def _ppm_samples(image: Any) -> np.ndarray:
    shape = (image.height, image.width) if image.mode == "I" else (image.height, image.width, len(image.getbands()))
    count = int(np.prod(shape))
    image.fp.seek(image.tile[0].offset)
    if image.tile[0].codec_name == "ppm_plain":
        return np.array(re.sub(rb"#[^\r\n]*", b"", image.fp.read()).split()[:count]).astype(np.uint16).reshape(shape)
    return np.frombuffer(image.fp.read(2 * count), ">u2").reshape(shape)


def _is_deep_colour(image: Image.Image) -> bool:
    if (
        image.format not in ("PNG", "TIFF")
        or image.mode not in ("RGB", "RGBA", "CMYK")
        or not getattr(image, "tile", None)
    ):
        return False
    if isinstance(image, TiffImageFile):
        return image.tag_v2[ExifTags.Base.BitsPerSample][0] == FULL_BITS
    return ";16" in _first_arguments(image)[0]


def _colour_samples(image: Any, name: str) -> np.ndarray:
    """Decode 16-bit colour twice: Pillow keeps each high byte, and the low one if told the other byte order."""
    layout = _first_arguments(image)[0]
    if layout == "LA;16B":  # four bytes a pixel, which fit into RGBA as they are
        grey_and_opacity = _read_as(image, ["RGBA"]).view(">u2")
        return grey_and_opacity[..., [0, 0, 0, 1]]
    order = layout[-1].replace("N", _NATIVE_ORDER)
    if is_garbled_by_pillow(image):
        order = "L" if image.tag_v2.prefix == b"II" else "B"
    bands = [_as_tuple(tile.args)[0].partition(";")[0].replace("RGBa", "RGBA") for tile in image.tile]
    high = _read_as(image, [f"{band};16{order}" for band in bands])
    if image.tile[0].codec_name == "libtiff" and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        require(
            high[..., :3].max() >= 128,
            f"{name}: Pillow cannot read the low bits of a compressed 16-bit TIFF with a plane for each colour; "
            "save it as PNG or without compression",
        )
        return high.astype(np.uint16) * 257
    high = np.left_shift(high, 8, dtype=np.uint16)
    high |= _read_as(image, [f"{band};16{_OTHER_ORDER[order]}" for band in bands])
    return high


def _read_as(image: Any, layouts: list[str]) -> np.ndarray:
    """Decode the file afresh, with one layout for each of its tiles. `image` itself stays unloaded."""
    again = Image.open(image.fp, formats=[image.format])
    again.seek(image.tell())
    again.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        for tile, layout in zip(again.tile, layouts, strict=True)
    ]
    ImageOps.exif_transpose(again, in_place=True)
    return _as_array(again)


def _as_array(image: Image.Image) -> np.ndarray:
    """Return what `np.asarray` does, without its two further copies."""
    corner = np.asarray(image.crop((0, 0, 1, 1)))
    values = np.empty((image.height, image.width, *corner.shape[2:]), corner.dtype)
    for box in strips(*image.size):
        values[box[1] : box[3]] = image.crop(box)
    return values
