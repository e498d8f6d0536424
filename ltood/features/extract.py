"""The step from a model and its splits to a bank."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ltood.data.duplicates.identity import content_id
from ltood.data.duplicates.roles import spent_outliers, without_copies
from ltood.data.splitting.splits import Splits
from ltood.data.synthetic import made_up_images
from ltood.features.bank import Bank, data_id
from ltood.features.embedded import Embedded
from ltood.features.network import Network, model_id
from ltood.models.classifier import Classifier


def head_of(model: Classifier) -> tuple[Tensor | None, Tensor | None]:
    weight, bias = (None if part is None else part.detach().cpu().clone() for part in model.head.affine())
    return weight, bias


def extract(network: Network, splits: Splits, keep_copies: bool = False) -> Bank | None:
    """Run the network once over every image. All processes take part, and the first gets the bank.

    A large set's images are only now all decoded, so its remaining copies are left out here.
    """
    model, provenance = network.model, network.model.provenance
    splits = replace(splits, aux=None)
    found = {key: network.embed(images, logits=key != "train") for key, images in splits.by_key().items()}
    has_estimate = splits.ood_val or provenance.probe
    made_up = network.embed(made_up_images()) if has_estimate else None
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
        weight=weight,
        bias=bias,
        made_up=made_up,
        provenance=provenance,
        model_id=model_id(model),
    )
    if not keep_copies:
        bank = without_copies(bank, trained_outliers(bank))
    fingerprints = {key: fingerprint_of(embedded) for key, embedded in bank.ranked_sets().items()}
    return replace(bank, fingerprints=fingerprints, format1_id=_format1_id(bank))


def trained_outliers(bank: Bank) -> dict[str, np.ndarray]:
    return spent_outliers(bank.provenance.trained_outliers)


def fingerprint_of(embedded: Embedded) -> str:
    return content_id(embedded.digests, embedded.labels)


def _format1_id(bank: Bank) -> str | None:
    """So that a report can put format 1 runs beside this one. Those counted the copies, so it must have none."""
    ranked = bank.ranked_sets()
    if bank.test is None or ranked.keys() & bank.left_out.keys():
        return None
    return data_id({key: embedded.images.fingerprint() for key, embedded in ranked.items() if embedded.images})
