"""One image to 8-bit RGB, upright.

`bits` says how many of a 16-bit image's bits are in use, from 8 to 16. Below 16 a sample becomes
`min(sample >> (bits - 8), 255)`, and at 16 the file's whole range is scaled to 0 to 255. None takes the image's own
`bits_used`. It changes nothing in an 8-bit image.
"""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps

from ltood.data.decoding import depth
from ltood.data.decoding.formats import explained, opened
from ltood.data.decoding.memory import Share, strips
from ltood.errors import require

_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\0;"}
_LATE_ROTATION = (b"eXIf", b"profile type exif", b"com.adobe.xmp")  # PNG chunks that may follow the pixels
_MAX_EXIF_BYTES = 70_000


@dataclass(frozen=True)
class Header:
    width: int  # after the EXIF rotation, like the height
    height: int
    is_jpeg: bool
    is_deep: bool  # its samples are whole numbers of more than 8 bits


def decode(file: Path | bytes, name: str, min_side: int | None = None, bits: int | None = None) -> Image.Image:
    """Return the picture in a file or in its bytes. Errors call it `name`.

    With `min_side`, a JPEG may be decoded at 1/2, 1/4 or 1/8 size, but no smaller than that.
    """
    with opened(file, name) as image:
        if min_side:
            image.draft("RGB", (min_side, min_side))
        share = Share(image.width * image.height)
        picture = upright(image, name, bits, in_place=True)
        weakref.finalize(picture, id, share)  # keeps the share for as long as the picture
        return picture


def upright(image: Image.Image, name: str, bits: int | None = None, in_place: bool = False) -> Image.Image:
    """Return the image turned as its EXIF tag says, in 8-bit RGB, with anything transparent on white.

    It is a copy, unless `in_place` allows `image` itself to be changed and returned.
    """
    with explained(name):
        is_garbled = depth.is_garbled_by_pillow(image)
        if is_garbled or (bits != depth.FULL_BITS and depth.is_deep(image)):
            values = depth.samples(image, name)
            mode = "L" if values.ndim == 2 else image.mode
            bits = bits or depth.bits_of(values, mode)
            if is_garbled or bits < depth.FULL_BITS:
                return _to_rgb(_from_bytes(depth.to_8_bits(values, mode, bits), mode))
        if in_place:
            ImageOps.exif_transpose(image, in_place=True)
        else:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255, to white
            image = Image.fromarray(depth.rescale(depth.grey_samples(image, name), depth.white_level(image)))
        return _to_rgb(image)


def from_array(array: ArrayLike, name: str, bits: int | None = None) -> Image.Image:
    """Convert a uint8 or uint16 array of shape (H, W), (H, W, C) or (C, H, W), where C is 1, 3 (RGB) or 4 (RGBA).

    >>> from_array(np.full((3, 20, 30), 400, np.uint16), "scan", bits=10).getpixel((29, 19))
    (100, 100, 100)
    """
    values = np.asarray(array)
    shape = values.shape
    require(
        values.dtype.kind == "u" and values.itemsize <= 2,
        f"{name}: an array must hold uint8 or uint16 pixels, not {values.dtype}",
    )
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and shape[-1] not in _MODE_OF_CHANNELS:
        values = values.transpose(1, 2, 0)
    require(
        values.ndim == 3 and values.size and values.shape[-1] in _MODE_OF_CHANNELS,
        f"{name}: an image has the shape (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4 channels, not {shape}",
    )
    mode = _MODE_OF_CHANNELS[values.shape[-1]]
    if values.itemsize == 2:
        bits = bits or depth.bits_of(values, mode)
        values = depth.to_8_bits(values, mode, bits) if bits < depth.FULL_BITS else depth.rescale(values, 2**bits - 1)
    return _to_rgb(_from_bytes(values, mode))


def bits_used(image: Path | bytes | Image.Image, name: str) -> int:
    """Return how many bits the image's brightest sample needs, from 8 to 16.

    >>> bits_used(Image.new("I;16", (4, 4), 4095), "scan")
    12
    """
    if not isinstance(image, Image.Image):
        with opened(image, name) as in_file:
            _share = Share(in_file.width * in_file.height)
            return bits_used(in_file, name)
    with explained(name):
        return depth.bits_of(depth.samples(image, name), image.mode) if depth.is_deep(image) else 8


def inspect(file: Path | bytes, name: str) -> Header:
    """Raise what `decode` would. It decodes the pixels only if the file's length or end leaves a doubt."""
    with opened(file, name) as image:
        is_deep = depth.is_deep(image)
        width, height = image.size
        has_free_range = image.mode in ("I", "F") and image.format != "PPM"
        if has_free_range or not _is_whole(image, file):
            image.draft(None, (1, 1))  # a JPEG is read to its end even at an eighth of its size
            _share = Share(image.width * image.height)
            image.load()
            if has_free_range:
                depth.grey_samples(image, name)
        # Pillow reports a TIFF's size upright already, and its PNG class would decode the pixels to look for EXIF.
        if image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            width, height = height, width
        return Header(width, height, image.format in ("JPEG", "MPO"), is_deep)


def _is_whole(image: Any, file: Path | bytes) -> bool:
    """Return whether the file surely has all its pixels, and nothing after them that turns the picture."""
    length = len(file) if isinstance(file, bytes) else os.path.getsize(file)
    if image.format == "WEBP":
        return True  # libwebp has checked the length of every chunk on opening it
    if image.format in _ENDINGS:
        image.fp.seek(max(length - (_MAX_EXIF_BYTES if image.format == "PNG" else 2), image.tile[0].offset))
        tail = image.fp.read()
        return tail.endswith(_ENDINGS[image.format]) and not any(chunk in tail for chunk in _LATE_ROTATION)
    if image.format == "TIFF":
        starts = image.tag_v2.get(ExifTags.Base.StripOffsets, ())
        sizes = image.tag_v2.get(ExifTags.Base.StripByteCounts, ())
        return len(starts) == len(sizes) > 0 and np.add(starts, sizes).max() <= length
    if image.format == "BMP" and image.tile[0].codec_name == "raw":
        bytes_a_row = image.tile[0].args[1]
        return image.tile[0].offset + bytes_a_row * image.height <= length
    if image.format == "PPM" and image.tile[0].codec_name != "ppm_plain" and image.mode in ("L", "I", "RGB"):
        bytes_a_pixel = len(image.getbands()) * (2 if depth.is_deep(image) else 1)
        return image.tile[0].offset + bytes_a_pixel * image.width * image.height <= length
    return False


def _from_bytes(values: np.ndarray, mode: str) -> Image.Image:
    return Image.frombytes(mode, (values.shape[1], values.shape[0]), np.ascontiguousarray(values).data)


def _to_rgb(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    on_white = Image.new("RGB", image.size)
    for box in strips(*image.size):
        strip = image.crop(box).convert("RGBA")
        on_white.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), box)
    return on_white
