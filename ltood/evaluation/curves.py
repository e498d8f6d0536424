"""A quick evaluation on validation data, for curves while a model trains."""

import numpy as np

from ltood.data.splitting.splits import Splits
from ltood.evaluation.default_detector import preferred
from ltood.evaluation.protocol import predictions
from ltood.evaluation.scorer import Config, Scorer, skipping
from ltood.features.extract import head_of
from ltood.features.network import Network
from ltood.runtime.inference import evaluating, first_ranks_buffers


def validation_aurocs(network: Network, splits: Splits, detectors: dict[str, Config]) -> dict[str, float]:
    """`val/accuracy`, and with `ood_val` each detector's AUROC. All processes take part, and the first gets them."""
    assert splits.val is not None
    with evaluating(network.model, network.device), first_ranks_buffers(network.model):
        val = network.embed(splits.val)
        outliers = [network.embed(images) for images in splits.ood_val.values()]
        train = network.embed(splits.train, logits=False) if outliers else None
        if val is None:
            return {}
        point = {"val/accuracy": 100 * float(np.mean(predictions(val) == val.labels))}
        if train is None:
            return point
        scorer = Scorer(train, *head_of(network.model), network, network.device)
        aurocs = {}
        for label, config in detectors.items():
            with skipping(lambda reason: None):  # the final evaluation says why
                aurocs[label] = scorer.mean_auroc(scorer.fit(config), val, filter(None, outliers))
    if aurocs:
        point["val/auroc"] = aurocs[preferred(list(aurocs))]
    return point | {f"val/{label}/auroc": value for label, value in aurocs.items()}
