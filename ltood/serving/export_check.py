"""The check of an exported model before it is written: from image files, it must answer as `predict` does."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image

from ltood.data.synthetic import made_up_images
from ltood.errors import require
from ltood.runtime.inference import evaluating
from ltood.serving.predictor import Predictor
from ltood.serving.read_image import read_image

BATCH_SIZES = (1, 3, 4)  # the file is tried at each, and traced at none of them
TOLERANCE = 0.005  # of a score, as a share of the spread of the known images' scores
MOST_BLURRED = 0.01  # the share of held-out images that float32 may move across the threshold

Runner = Callable[[np.ndarray], list[np.ndarray]]


def checked_gap(predictor: Predictor, run: Runner, takes_any_size: bool, in_float32: bool) -> float:
    """Refuse a file that does not answer as `predictor` does on made-up images. Return the scores' largest gap.

    A file that is `in_float32` is held to an int8 model's weights, without the rounding of its activations.
    """
    with tempfile.TemporaryDirectory() as folder:
        paths = _write_files(Path(folder), predictor.model.preprocessing.size)
        seen = list(predictor.look_at(paths))
        ready = np.ascontiguousarray(np.array([one.pixels for one in seen]).transpose(0, 3, 1, 2))
        batches = np.split(ready, np.cumsum(BATCH_SIZES)[:-1])
        if takes_any_size:
            batches += [read_image(str(path), predictor.model.preprocessing.bits) for path in paths]
    labels, scores, accepted, *more = (np.concatenate(parts) for parts in zip(*map(run, batches), strict=True))
    rows = np.arange(len(scores)) % len(seen)

    module = predictor.module
    if in_float32 and predictor.model.int8:
        module = copy.deepcopy(module)
        module.classifier.leave_int8()
    with evaluating(module, predictor.device):
        output = module.classifier.look(images := torch.from_numpy(ready))
        expected, logits = module.decide(images, output).score.numpy()[rows], output.class_logits.numpy()[rows]
    held, threshold = predictor.folder.scores[predictor.label].calibration, predictor.operating_point["value"]
    shortfall = logits.max(1) - logits[np.arange(len(logits)), labels]  # two classes may all but tie
    agrees = np.abs(scores - expected) <= TOLERANCE * held.std() + 1e-4 * np.abs(expected)
    agrees &= (shortfall <= 1e-3 * np.abs(logits).max()) & (accepted == (scores <= np.float32(threshold)))
    if more:
        agrees &= np.abs(more[0] - output.class_logits.softmax(1).amax(1).numpy()[rows]) <= 0.01
        agrees &= np.abs(more[1] - predictor.p_values.of(scores)) <= 0.01
    is_sharp = np.mean((held.astype(np.float32) <= np.float32(threshold)) != (held <= threshold)) <= MOST_BLURRED
    difference = float(np.abs(scores - np.array([one.prediction.score for one in seen])[rows]).max())
    require(
        agrees.all() and is_sharp,
        f"The exported model does not answer as `ltood predict` does (a score differs by {difference:.3g}), so nothing "
        "was written. Try the other format, or another --detector.",
    )
    return difference


def _write_files(folder: Path, size: int) -> list[Path]:
    """Write made-up images of several sizes as users have them: turned by a tag, transparent, grey or 12-bit."""
    probes = made_up_images().spread(sum(BATCH_SIZES))
    shapes = [(2.3, 1.7), (1.2, 2.1), (0.6, 0.8), (1.5, 1.5)]
    wide, tall, small, square, *others = (
        probes.open(index).resize((round(size * shapes[index % 4][0]), round(size * shapes[index % 4][1])))
        for index in range(len(probes))
    )
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    wide.save(folder / "0.jpg", exif=turned)
    tall.putalpha(Image.linear_gradient("L").resize(tall.size))
    tall.save(folder / "1.png")
    Image.fromarray(np.asarray(small.convert("L")).astype(np.uint16) * 16).save(folder / "2.png")
    square.convert("L").save(folder / "3.jpg")
    for number, image in enumerate(others, 4):
        image.save(folder / f"{number}.png")
    return sorted(folder.iterdir())
