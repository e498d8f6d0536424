"""The step from a model and its splits to a bank."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ltood.data.duplicates.identity import content_id
from ltood.data.duplicates.roles import without_copies
from ltood.data.splitting.folds import ALWAYS_TRAINED, assign_folds
from ltood.data.splitting.make import aux_digests
from ltood.data.splitting.splits import Splits
from ltood.data.synthetic import made_up_images
from ltood.features.bank import Bank, data_id
from ltood.features.embedded import Embedded
from ltood.features.extractor import Extractor, model_id
from ltood.models.classifier import Classifier
from ltood.provenance import Provenance


def head_of(model: Classifier) -> tuple[Tensor | None, Tensor | None]:
    """Return a copy of the head's weight and bias, if it is affine."""
    weight, bias = (None if part is None else part.detach().cpu().clone() for part in model.head.affine())
    return weight, bias


def extract(extractor: Extractor, splits: Splits) -> Bank | None:
    """Run the network once over every image. All processes take part, and the first gets the bank.

    A large set's images are only now all decoded, so its remaining copies are left out here.
    """
    model, provenance = extractor.model, extractor.model.provenance
    splits = replace(splits, aux=None)
    found = {key: extractor.embed(images, logits=key != "train") for key, images in splits.by_key().items()}
    has_estimate = splits.ood_val or can_cross_validate(splits, provenance)
    made_up = extractor.embed(made_up_images()) if has_estimate else None
    sets = {key: embedded for key, embedded in found.items() if embedded is not None}
    if not sets:
        return None
    weight, bias = head_of(model)
    left_out = dict(splits.left_out)
    if provenance.exposure and provenance.exposure["left_out"]:
        left_out["aux"] = provenance.exposure["left_out"]
    bank = Bank(
        **splits.arranged(sets),
        left_out=left_out,
        name=splits.name,
        num_classes=splits.num_classes,
        classes=splits.classes,
        ood_groups=splits.ood_groups,
        held_out=splits.held_out,
        is_own_train=splits.changed_since_training is None,
        folds=_folds(splits, sets["train"]) if can_cross_validate(splits, provenance) else None,
        weight=weight,
        bias=bias,
        made_up=made_up,
        provenance=provenance,
        model_id=model_id(model),
    )
    bank = without_copies(bank, aux_digests(provenance.trained_outliers))
    fingerprints = {key: fingerprint_of(embedded) for key, embedded in bank.ranked_sets().items()}
    return replace(bank, fingerprints=fingerprints, format1_id=_format1_id(bank))


def can_cross_validate(splits: Splits, provenance: Provenance) -> bool:
    """Return whether images of `train` can be scored by a head that was not fitted to them.

    A frozen backbone's head is fitted again without them if they are its own, and needs no new fit if they are new.
    """
    has_unseen = splits.unseen is not None and bool(splits.unseen.any())
    return provenance.probe is not None and (splits.changed_since_training is None or has_unseen)


def _folds(splits: Splits, train: Embedded) -> np.ndarray:
    """Return the recorded folds, or else draw some among the images that can be held out."""
    if splits.folds is not None:
        return splits.folds
    folds = np.full(len(train), ALWAYS_TRAINED)
    rows = slice(None) if splits.unseen is None else splits.unseen
    groups = None if train.groups is None else train.groups[rows]
    folds[rows] = assign_folds(train.features.numpy()[rows], train.labels[rows], groups)
    return folds


def fingerprint_of(embedded: Embedded) -> str:
    """Return a digest of a set's images and classes, in any order."""
    return content_id(embedded.digests, embedded.labels)


def _format1_id(bank: Bank) -> str | None:
    """Return the id that format 1 gave these sets, so that a report can put its runs beside this one.

    Those counted the copies, so there is none if a copy was left out.
    """
    ranked = bank.ranked_sets()
    if bank.test is None or ranked.keys() & bank.left_out.keys():
        return None
    return data_id({key: embedded.images.fingerprint() for key, embedded in ranked.items() if embedded.images})
