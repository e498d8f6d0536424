"""Thumbnails of the images that a detector gets most wrong, so that a report needs no data."""

import base64
import io
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ltood.data.images import ImageSet
from ltood.features.bank import Bank
from ltood.features.embedded import Embedded
from ltood.metrics.thresholds import Scores

COUNT, SIDE = 16, 96


def thumbnail(image: Image.Image) -> str:
    """Return an image's central square as a PNG, in base 64."""
    buffer = io.BytesIO()
    side = min(SIDE, *image.size)
    ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def _entry(images: ImageSet, index: int, caption: str, score: float) -> dict[str, object]:
    png = thumbnail(images.open(index, SIDE))
    return {"file": PurePath(images.name(index)).name, "caption": caption, "score": float(score), "png": png}


def worst_mistakes(bank: Bank, tested: Embedded, label: str, scores: Scores, threshold: float) -> dict[str, Any]:
    """Return thumbnails of the known images with the highest scores, and of the OOD images with the lowest."""
    record: dict[str, Any] = {"detector": label, "rejected": [], "accepted": []}
    if tested.images is None:
        return record
    for index in np.argsort(-scores.test, kind="stable")[:COUNT].tolist():
        if scores.test[index] > threshold:
            of = int(scores.labels[index])
            name = bank.classes[of] if bank.classes else f"class {of}"
            caption = f"{name} ({scores.counts[of]})"
            record["rejected"].append(_entry(tested.images, index, caption, scores.test[index]))
    accepted = [
        (values[index], name, index)
        for name, values in scores.ood.items()
        for index in np.flatnonzero((values <= threshold) & (scores.ood_labels[name] < 0)).tolist()
    ]
    for score, name, index in sorted(accepted)[:COUNT]:
        if images := bank.ood[name].images:
            record["accepted"].append(_entry(images, index, name, score))
    return record
