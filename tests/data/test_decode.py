import hashlib
import io
import struct
import time
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFile, PngImagePlugin

import ltood
from ltood.data.decoding import memory
from ltood.data.decoding.decode import Header, bits_used, decode, from_array, inspect, upright
from ltood.data.duplicates.identity import pixel_digest

COLOUR = np.random.default_rng(0).integers(256, size=(20, 24, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def rgb(values):
    return np.dstack([values] * 3) if values.ndim == 2 else values


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


# Pillow cannot write 16-bit colour, so these follow the formats' specifications.
def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png16(values, last=b""):
    colour_type = {2: 4, 3: 2, 4: 6}[values.shape[2]] if values.ndim == 3 else 0
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + last + chunk(b"IEND", b"")


def tiff16(values, order="<", deflate=False, planes=False):
    parts = values.transpose(2, 0, 1) if planes else [values]
    strips = [part.astype(f"{order}u2").tobytes() for part in parts]
    strips = [zlib.compress(strip) for strip in strips] if deflate else strips
    sizes = [len(strip) for strip in strips]
    tags = {256: [values.shape[1]], 257: [len(values)], 258: [16] * 3, 259: [8 if deflate else 1], 262: [2]}
    tags |= {273: np.cumsum([8, *sizes[:-1]]).tolist(), 277: [3], 278: [len(values)], 279: sizes}
    tags |= {284: [2 if planes else 1]}
    body = b"".join(strips)
    entries = b""
    for tag, numbers in tags.items():
        entries += struct.pack(f"{order}HHII", tag, 4, len(numbers), numbers[0] if len(numbers) == 1 else 8 + len(body))
        body += struct.pack(f"{order}{len(numbers)}I", *numbers)
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def ppm16(values, largest=65535, plain=False):
    kind = (2 if values.ndim == 2 else 3) + (0 if plain else 3)
    body = " ".join(map(str, values.flat)).encode() if plain else values.astype(">u2").tobytes()
    return f"P{kind} {values.shape[1]} {len(values)} {largest}\n".encode() + body


WRITERS = {
    "grey png": (GREY, png16),
    "grey tiff": (GREY, lambda values: encoded(values, "TIFF")),
    "grey tiff, 32 bits": (GREY, lambda values: encoded(values.astype(np.int32), "TIFF")),
    "grey png with opacity": (GREY, lambda values: png16(np.dstack([values, np.full_like(values, 65535)]))),
    "pgm": (GREY, ppm16),
    "pgm that states 14 bits": (GREY, lambda values: ppm16(values, 16383)),
    "plain pgm": (GREY, lambda values: ppm16(values, plain=True)),
    "png": (COLOUR, png16),
    "png with opacity": (COLOUR, lambda values: png16(np.dstack([values, np.full_like(values[..., 0], 65535)]))),
    "tiff": (COLOUR, tiff16),
    "big-endian tiff": (COLOUR, lambda values: tiff16(values, ">")),
    "compressed tiff": (COLOUR, lambda values: tiff16(values, deflate=True)),
    "compressed big-endian tiff": (COLOUR, lambda values: tiff16(values, ">", deflate=True)),
    "tiff in planes": (COLOUR, lambda values: tiff16(values, planes=True)),
    "ppm": (COLOUR, ppm16),
    "plain ppm": (COLOUR, lambda values: ppm16(values, 16383, plain=True)),
}


@pytest.mark.parametrize("bits", [8, 10, 14])
@pytest.mark.parametrize("kind", WRITERS)
def test_narrow_16_bit_files_give_the_8_bit_picture(kind, bits):
    picture, write = WRITERS[kind]
    file = write(picture.astype(np.uint16) << (bits - 8))
    assert bits_used(file, "a") == bits
    assert inspect(file, "a") == Header(24, 20, is_jpeg=False, is_deep=True)
    assert np.array_equal(decode(file, "a"), rgb(picture))
    assert np.array_equal(decode(file, "a", bits=bits + 1), rgb(picture) // 2)
    given = Image.open(io.BytesIO(file))
    assert bits_used(given, "a") == bits and np.array_equal(upright(given, "a", bits), rgb(picture))


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind not in ("pgm that states 14 bits", "plain ppm")])
def test_files_that_use_all_16_bits(kind):
    picture, write = WRITERS[kind]
    file = write(picture.astype(np.uint16) * 257)
    assert np.array_equal(decode(file, "a"), rgb(picture)) and np.array_equal(decode(file, "a", bits=16), rgb(picture))


def test_one_scale_keeps_dark_images_dark_and_clips_brighter_ones():
    file = png16(np.array([[0, 40, 400, 4000]]))
    assert np.asarray(decode(file, "a", bits=10))[0, :, 0].tolist() == [0, 10, 100, 255]
    assert np.asarray(decode(file, "a", bits=16))[0, :, 0].tolist() == [0, 0, 2, 16]
    assert np.array_equal(decode(encoded(COLOUR), "a", bits=10), COLOUR)


def test_low_bits_that_cannot_be_read_are_not_dropped():
    with pytest.raises(ltood.InputError, match="a: Pillow cannot read the low bits"):
        decode(tiff16(COLOUR.astype(np.uint16) * 4, deflate=True, planes=True), "a")
    assert np.array_equal(decode(tiff16(COLOUR.astype(np.uint16) * 257, deflate=True, planes=True), "a"), COLOUR)


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (4, 4), 90), "JPEG", (90, 90, 90)),
        (Image.new("RGBA", (4, 4), (9, 99, 199, 255)), "PNG", (9, 99, 199)),
        (Image.new("RGBA", (4, 4), (9, 99, 199, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGB", (4, 4), (9, 99, 199)).quantize(), "GIF", (9, 99, 199)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
        (Image.new("F", (4, 4), 0.2), "TIFF", (51, 51, 51)),
        (Image.new("1", (4, 4), 1), "BMP", (255, 255, 255)),
        *[(Image.new("RGB", (4, 4), (9, 99, 199)), kind, (9, 99, 199)) for kind in ("TGA", "PCX", "SGI", "JPEG2000")],
    ],
)
def test_every_mode_and_format_gives_the_colour_that_a_viewer_shows(image, kind, colour):
    assert decode(encoded(image, kind), "a").getpixel((1, 1)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_rotation_is_applied(kind):
    file = encoded(np.rot90(COLOUR), kind, exif=turned(), lossless=True)
    assert inspect(file, "a") == Header(24, 20, is_jpeg=kind == "JPEG", is_deep=False)
    assert decode(file, "a").size == (24, 20)
    assert kind == "JPEG" or np.array_equal(decode(file, "a"), COLOUR)


def test_a_rotation_that_follows_a_deep_pngs_pixels():
    file = png16(np.rot90(COLOUR).astype(np.uint16) * 4, last=chunk(b"eXIf", turned().tobytes()[6:]))
    assert inspect(file, "a").width == 24 and np.array_equal(decode(file, "a"), COLOUR)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"])
def test_inspect_decodes_no_whole_file_and_finds_a_cut_off_one(kind, monkeypatch):
    file = encoded(np.tile(COLOUR, (4, 4, 1)), kind)
    with pytest.raises(ltood.InputError, match=r"cut\.jpg: .*cut off"):
        inspect(file[:-300], "cut.jpg")
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_end", None)
    assert inspect(file, "a").height == 80


def test_a_jpeg_with_a_trailer_keeps_its_size():
    assert inspect(encoded(COLOUR, "JPEG") + b"a phone's own data", "a") == Header(24, 20, True, False)


@pytest.mark.parametrize("read", [decode, inspect])
def test_what_cannot_be_read_is_named(read):
    preview = encoded(COLOUR, "TIFF", tiffinfo={254: 1, 330: 8})
    for file, name, message in [
        (encoded(Image.new("1", (9000, 9000)))[:200], "big.png", "larger than the limit"),
        (b"raw", "a.CR3", "a camera raw file"),
        (preview, "a.nef", "only the preview"),
        (encoded(COLOUR, "EPS"), "a.eps", "a drawing"),
        (encoded(np.array([[-5, 5]], np.int32), "TIFF"), "a.tif", "outside 0 to 65535"),
    ]:
        with pytest.raises(ltood.InputError, match=f"{name}: .*{message}"):
            read(file, name)


def test_a_strip_is_not_blown_up():
    assert ltood.Preprocessing(224, 256).crop(Image.new("RGB", (1, 4_000_000))).shape == (224, 224, 3)


def test_arrays():
    deep = COLOUR.astype(np.uint16)
    for array in (COLOUR, COLOUR.transpose(2, 0, 1), deep * 16, deep * 257, np.dstack([COLOUR, GREY | 255])):
        assert np.array_equal(from_array(array, "a"), COLOUR)
    for array in (GREY, GREY[None], GREY[..., None]):
        assert np.array_equal(from_array(array, "a"), rgb(GREY))
    for array, message in ((COLOUR / 255, "float64"), (COLOUR[None], "shape"), (COLOUR[..., :2], "shape")):
        with pytest.raises(ltood.InputError, match=message):
            from_array(array, "a")


@pytest.fixture
def room_for_two(monkeypatch):
    monkeypatch.setattr(memory, "_SMALL", 0)
    monkeypatch.setattr(memory, "BUDGET", 2 * GREY.size)


def test_threads_hold_no_more_pixels_than_the_budget(room_for_two):
    file = encoded(COLOUR)
    alive = []

    def count_while_holding(_):
        image = decode(file, "a")
        alive.append(weakref.ref(image))
        time.sleep(0.01)
        return sum(reference() is not None for reference in list(alive))

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(count_while_holding, range(24))) == 2


def test_images_that_are_kept_block_nobody_for_good(room_for_two, monkeypatch):
    monkeypatch.setattr(memory, "PATIENCE_SECONDS", 0.05)
    kept = [decode(encoded(COLOUR), "a") for _ in range(4)]
    with ThreadPoolExecutor(1) as pool:
        assert np.array_equal(pool.submit(decode, encoded(COLOUR), "a").result(timeout=20), kept[0])


def test_working_in_strips_changes_no_pixel_and_no_identity(monkeypatch):
    files = [encoded(np.dstack([COLOUR, GREY])), png16(COLOUR.astype(np.uint16) * 4), png16(GREY * np.uint16(257))]
    files.append(encoded(Image.fromarray(COLOUR).quantize(8), transparency=3))
    whole = [np.asarray(decode(file, "a")) for file in files]
    monkeypatch.setattr(memory, "_STRIP", 7 * 24)
    assert all(np.array_equal(decode(file, "a"), pixels) for file, pixels in zip(files, whole, strict=True))
    expected = hashlib.sha256(b"(24, 20)" + COLOUR.tobytes()).digest()
    assert pixel_digest(Image.fromarray(COLOUR)) == int.from_bytes(expected[:8]) >> 1


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_may_lack_its_end_but_no_pixels(options):
    file = encoded(np.tile(COLOUR, (3, 3, 1)), "JPEG", **options)
    for missing in (1, 2):
        assert np.array_equal(decode(file[:-missing], "a"), decode(file, "a"))
        assert inspect(file[:-missing], "a").is_jpeg
    for missing in range(6, len(file) // 8, 7):
        with pytest.raises(ltood.InputError, match="cut off"):
            inspect(file[:-missing], "a")


def test_heic_is_read_upright():
    picture = Image.new("RGB", (64, 32), "red")
    picture.paste("blue", (32, 0, 64, 32))
    pillow_heif.register_heif_opener()
    file = encoded(picture.transpose(Image.Transpose.ROTATE_90), "HEIF", exif=turned().tobytes())
    assert inspect(file, "a") == Header(64, 32, is_jpeg=False, is_deep=False)
    assert np.abs(np.asarray(decode(file, "a"), int) - picture)[:, [4, 60]].max() < 8
