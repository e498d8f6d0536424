"""A model's predictions must bear out the order of its classes, since names can be missing or stale."""

import numpy as np
import torch

from ltood.data.images import ImageSet
from ltood.data.splitting.longtail import place_in_class
from ltood.data.splitting.splits import Splits
from ltood.features.extractor import Extractor
from ltood.runtime.inference import evaluating

FEWEST_A_CLASS = 3


def sample_size(image_size: int) -> int:
    """Return about how many images the checks of a model look at."""
    return 1000 if image_size <= 64 else 256


def require_class_orders(extractor: Extractor, splits: Splits, is_stated: bool = False) -> None:
    """Refuse an order of the classes that the predictions for a few images of each contradict.

    The model's own order is beyond doubt if ltood trained it, or the user stated it.
    """
    numbering = splits.numbering
    if numbering is None:
        return
    each = max(sample_size(extractor.model.preprocessing.size) // splits.num_classes, FEWEST_A_CLASS)

    def predicted_sample(images: ImageSet) -> tuple[np.ndarray, ImageSet]:
        sample = images.take(place_in_class(images.labels) < each)
        with evaluating(extractor.model, extractor.device):
            labels = [extractor.model(batch).logits.argmax(1) for batch in extractor.batches(sample, "Checking")]
        return torch.cat(labels).cpu().numpy(), sample

    if not is_stated and extractor.model.provenance.train_fingerprint is None:
        predicted, sample = predicted_sample(splits.train)
        numbering.require_model_order(predicted, sample.labels)
    for key in splits.unnamed:
        numbering.require_set_order(*predicted_sample(splits.by_key()[key]))
