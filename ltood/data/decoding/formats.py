"""Which files are images, and opening one with Pillow so that every failure names the file."""

import io
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ltood.data.decoding.memory import Share, strips
from ltood.errors import InputError, require

MAX_PIXELS = 80_000_000

_JPEG_END = b"\xff\xd9"
_COMMON_FORMATS = ("JPEG", "PNG", "WEBP")
# Pillow recognises these without decoding them itself. It hands EPS to Ghostscript, and IPTC may wrap an EPS.
_LEFT_OUT_FORMATS = {"EPS", "WMF", "IPTC", "MPEG", "BUFR", "GRIB", "HDF5"}

# Pictures that Pillow may be unable to read. They are listed like the others, so that each is read or named.
_OTHER_PICTURES = {
    "a camera raw file": "3fr ari arw bay cr2 cr3 crw dcr dng erf fff gpr iiq k25 kdc mef mos mrw nef nrw orf pef "
    "raf raw rw2 rwl sr2 srf srw x3f",
    "a HEIF or AVIF file": "heic heics heif heifs hif avif",
    "a JPEG XL or JPEG XR file": "jxl jxr wdp",
    "a medical or microscope file": "dcm dicom nii nii.gz nrrd mha czi lif nd2 ndpi svs",
    "a high dynamic range file": "exr hdr",
    "a drawing": "svg svgz eps wmf emf xcf",
}
_KIND_OF_SUFFIX = {f".{suffix}": kind for kind, suffixes in _OTHER_PICTURES.items() for suffix in suffixes.split()}
# How JPEG, PNG, TIFF, HEIF, AVIF, Canon's and Fujifilm's raw files, JPEG XL and DICOM start.
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|II\*\0|MM\0\*|.{4}ftyp(hei|mif|avi|crx)|FUJIFILMCCD|.{4}JXL |.{128}DICM", re.DOTALL
)


@cache
def _formats() -> tuple[str, ...]:
    from pillow_heif import register_heif_opener

    Image.init()
    register_heif_opener()
    return (*_COMMON_FORMATS, *(name for name in Image.ID if name not in {*_COMMON_FORMATS, *_LEFT_OUT_FORMATS}))


@cache
def _suffixes() -> frozenset[str]:
    formats = (*_formats(), "MPO")
    readable = [suffix for suffix, name in Image.registered_extensions().items() if name in formats]
    return frozenset((*readable, *_KIND_OF_SUFFIX))


def has_image_suffix(name: str) -> bool:
    name = name.lower()
    return name[name.rfind(".") :] in _suffixes() or name.endswith(".nii.gz")


def holds_image(file: Path) -> bool:
    """Return whether a file's content shows a picture, even a damaged one. A file that cannot be read may be one."""
    try:
        with open(file, "rb") as stream:
            if _SIGNATURE.match(stream.read(132)):
                return True
    except OSError:
        return True
    try:
        with opened(file, file.name):
            return True
    except InputError:
        return False


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn whatever Pillow raises into an InputError about the image called `name`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(_too_large(name)) from error
    except UnidentifiedImageError as error:
        if kind := _KIND_OF_SUFFIX.get(os.path.splitext(name)[1].lower()):
            raise InputError(f"{name}: {kind}, which Pillow cannot read; convert it to PNG or JPEG") from error
        raise InputError(f"{name}: not an image in a known format (JPEG, PNG, TIFF or another of Pillow's)") from error
    except Exception as error:  # each of Pillow's plug-ins fails in its own way on a damaged file
        cause = getattr(error, "strerror", None) or f"the image is cut off or damaged ({error})"
        raise InputError(f"{name}: {cause}") from error


@contextmanager
def opened(file: Path | bytes, name: str) -> Iterator[ImageFile.ImageFile]:
    """Open an image, with its header read, and its pixels not yet."""
    with explained(name):
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_formats())
        with image:
            require(image.width * image.height <= MAX_PIXELS, _too_large(name))
            require(
                not _is_preview(image),
                f"{name}: a camera raw file, of which Pillow reads only the preview; convert it to PNG or JPEG",
            )
            if image.format == "JPEG" and (whole := _with_its_end(image)):
                with Image.open(io.BytesIO(whole), formats=["JPEG"]) as mended:
                    yield mended
            else:
                yield image


def _with_its_end(image: ImageFile.ImageFile) -> bytes | None:
    """Return a JPEG that lacks its end marker, with that marker, if no pixel is missing too.

    libjpeg fills in whatever is missing, so two different paddings give the same pixels only if nothing is.
    """
    stream = image.fp
    assert stream is not None
    start = stream.tell()  # Pillow has read up to the pixels, and so past any thumbnail
    stream.seek(-2, os.SEEK_END)
    if stream.read() == _JPEG_END:
        return None
    stream.seek(0)
    content = stream.read().rstrip(b"\xff")
    if content.find(_JPEG_END, start) >= 0:  # it has a trailer
        return None
    _share = Share(image.width * image.height)
    checksums = set()
    for filler in (b"\x24" * 16, b"\x9a" * 16):
        padding = filler + b"".join(bytes([0xFF, restart]) + filler for restart in range(0xD0, 0xD8))
        with Image.open(io.BytesIO(content + padding + _JPEG_END), formats=["JPEG"]) as padded:
            checksums.add(tuple(zlib.crc32(padded.crop(box).tobytes()) for box in strips(*padded.size)))
    return content + _JPEG_END if len(checksums) == 1 else None


def _is_preview(image: Image.Image) -> bool:
    """Return whether this is the thumbnail at the start of a raw file, whose photograph lies in a sub-directory."""
    tags = getattr(image, "tag_v2", {})
    return ExifTags.Base.SubIFDs in tags and tags.get(ExifTags.Base.NewSubfileType) == 1


def _too_large(name: str) -> str:
    return f"{name}: larger than the limit of {MAX_PIXELS // 10**6} million pixels"
