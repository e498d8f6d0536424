"""What is refused before the long work, because the evaluation after it would fail or mislead."""

import numpy as np
import torch

from ltood.data.images import ImageSet
from ltood.data.splitting.folds import require_divisible
from ltood.data.splitting.longtail import place_in_class
from ltood.data.splitting.splits import Splits
from ltood.errors import require
from ltood.evaluation.calibration import NOTHING_HELD_OUT
from ltood.evaluation.score import NO_TUNING_DATA, ScoringOptions
from ltood.features.extractor import Extractor, can_cross_validate
from ltood.models.classifier import Classifier
from ltood.models.heads import HEADS
from ltood.models.probe import probe_bytes
from ltood.runtime.devices import memory_limit
from ltood.runtime.inference import evaluating

FEWEST_A_CLASS = 3


def require_evaluable(model: Classifier, splits: Splits, options: ScoringOptions) -> None:
    """Refuse a model, data and options that could give no run."""
    cross_validates = not splits.val and can_cross_validate(splits, model.provenance)
    change = splits.changed_since_training
    require(
        splits.val or splits.test or cross_validates,
        f"data.train is not what the model was trained on: {change}. Give data.val or data.test to measure it on."
        if change
        else NOTHING_HELD_OUT,
    )
    if cross_validates:
        require_divisible(splits.train)
        sizes = np.bincount(splits.train.labels)
        options.keep_for(int(sizes[sizes > 1].sum()))  # a class's only image is never held out
    else:
        options.keep_for(len(splits.val or range(0, len(splits.test or ()), 2)))
    require(not options.tune or (splits.val and splits.ood_val), NO_TUNING_DATA)
    require_registered_head(model)
    _require_memory(model, splits)


def require_registered_head(model: Classifier) -> None:
    """Refuse a head that the model's checkpoint would not build again."""
    if model.architecture is not None:
        kind = type(model.head).__name__
        require(
            type(model.head) is HEADS[model.architecture.head],
            f"The head is a {kind}, but the run's checkpoint would open with a {model.architecture.head} one. Put "
            f'@ltood.register_head on that class, and give the method `head = "{kind.lower()}"`.',
        )


def _require_memory(model: Classifier, splits: Splits) -> None:
    """Refuse outputs that cannot fit. The training images' are held twice, while a detector or a fold works on them."""
    size = model.preprocessing.size
    with evaluating(model, model.mean.device):
        outputs = model.look(torch.zeros(1, 3, size, size, dtype=torch.uint8, device=model.mean.device)).named()
    each = sum(values.nbytes for values in outputs.values())
    of_classes = sum(outputs[name].nbytes for name in ("logits", "mirrored", "voted") if name in outputs)
    others = sum(len(images) for key, images in splits.by_key().items() if key not in ("train", "aux"))
    needed = 2 * len(splits.train) * (each - of_classes) + others * each
    if model.provenance.probe:
        needed += probe_bytes(len(splits.train), splits.num_classes, model.head.width)
    require(
        needed <= (limit := memory_limit()),
        f"The outputs for {len(splits.train) + others:,} images in {splits.num_classes:,} classes need "
        f"{needed / 1e9:.1f} GB of memory, and this process can have {limit / 1e9:.1f} GB. Give a source a `limit`, or "
        "use a narrower backbone or a larger machine.",
    )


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
