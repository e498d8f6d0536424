"""Reading a file for an exported model. The guide shows this function, and every export is checked through it."""

import numpy as np
from PIL import Image, ImageOps


def read_image(path: str, bits: int | None) -> np.ndarray:
    """Return a file as uint8 (1, 3, H, W): upright, on white, and at the model's bit depth."""
    with Image.open(path) as file:
        depth = file.tag_v2.get(258, [8])[0] if hasattr(file, "tag_v2") else 16 if ";16" in str(file.tile) else 8
        if file.mode == "F" or (depth > 8 and not file.mode.startswith("I")):
            raise ValueError(f"{path}: Pillow cannot give all its bits; convert it to 8 bits, or use `ltood predict`")
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # grey, with more than 8 bits
        values = np.asarray(image)
        bits = bits or max(int(values.max()).bit_length(), 8)
        values = (values / 257).round() if bits == 16 else np.minimum(values >> (bits - 8), 255)
        image = Image.fromarray(values.astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)[None].copy()
