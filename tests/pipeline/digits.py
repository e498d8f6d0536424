"""Handwritten digits as folders of files, and the quickest models that learn them."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import ltood

_DIGITS = load_digits()
PIXELS = (_DIGITS.images * 255 / 16).round().astype(np.uint8)
QUIET = {"wandb": {"mode": "disabled"}, "trainer": {"accelerator": "cpu", "precision": "32-true"}}
NETWORK = {"backbone": "narrow", "backbone_args": {"widths": [8, 32]}, "image_size": 8}
TRAINED = QUIET | {"model": NETWORK | {"augment": {"flip": False, "trivial": 0}}, "data": {"batch_size": 16}}
TRAINED |= {"trainer": QUIET["trainer"] | {"max_epochs": 4}, "detectors": ["hpm"]}
FROZEN = ["frozen", QUIET | {"model": NETWORK | {"pretrained": False}, "detectors": ["guarded_msp", "hpm"]}]


def put(folder, label, rows, change=lambda pixels: pixels):
    """The digit's images in the slice `rows`, in the sub-folder of its letter."""
    (place := Path(folder) / "abcdefghij"[label]).mkdir(parents=True, exist_ok=True)
    for row in np.flatnonzero(_DIGITS.target == label)[rows]:
        Image.fromarray(change(PIXELS[row])).save(place / f"{row:04}.png")


def photos(folder, sizes=(40, 30, 20, 10), start=0, **options):
    for label, size in enumerate(sizes):
        put(folder, label, slice(start, start + size), **options)
    return folder


def recorded(run, key):
    """The files of one set, from the run's own record."""
    import pyarrow.parquet as pq

    return [row["image"] for row in pq.read_table(Path(run) / "images.parquet").to_pylist() if row["set"] == key]


def accuracy_of(run, files):
    """What `predict` gets, in percent."""
    return 100 * np.mean([answer.label == Path(answer.file).parent.name for answer in ltood.Predictor(run)(files)])
