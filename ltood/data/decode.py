"""One image file to 8-bit RGB, upright."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ltood.errors import InputError

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm avif".split()  # noqa: SIM905
)
# Pictures that cannot be read. They are listed like the others, so that none is passed over in silence.
UNREADABLE_SUFFIXES = frozenset({".heic", ".heif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef", ".arw"})


@contextmanager
def _opened(file: Path | bytes, name: str) -> Iterator[Image.Image]:
    too_large = f"{name}: larger than the limit of {MAX_PIXELS // 10**6} million pixels"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name}: not an image in a known format ({', '.join(FORMATS)})") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or f"the image is cut off or damaged ({error})"
        raise InputError(f"{name}: {cause}") from error


def decode(file: Path | bytes, name: str, min_side: int | None = None) -> Image.Image:
    """With `min_side`, a JPEG may be decoded at 1/2, 1/4 or 1/8 size, but no smaller than that."""
    with _opened(file, name) as image:
        if min_side:
            image.draft("RGB", (min_side, min_side))
        return upright(image, name)


def check(file: Path | bytes, name: str, tail: bytes) -> None:
    """Raise what `decode` would, without decoding a JPEG or PNG whose last bytes, `tail`, end it."""
    with _opened(file, name) as image:
        if not tail.endswith({"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}.get(image.format or "", ())):
            image.load()


def upright(image: Image.Image, name: str) -> Image.Image:
    """Turned as its EXIF tag says, in 8-bit RGB, with anything transparent on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255, to white
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= top):
            raise InputError(f"{name}: pixel values outside 0 to {top}; save it with 8 or 16 bits")
        image = Image.fromarray((values.astype(np.float32) * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
