"""A quick evaluation on validation data, for curves while a model trains."""

import numpy as np

from ltood.data.splitting.splits import Splits
from ltood.evaluation.calibration import predictions
from ltood.evaluation.default_detector import preferred
from ltood.evaluation.scorer import DetectorConfig, Scorer, caught
from ltood.features.extract import head_of
from ltood.features.extractor import Extractor
from ltood.runtime.inference import evaluating, first_ranks_buffers


def validation_aurocs(extractor: Extractor, splits: Splits, detectors: dict[str, DetectorConfig]) -> dict[str, float]:
    """Return `val/accuracy`, and with `ood_val` each detector's AUROC. Only the first process gets them."""
    assert splits.val is not None
    with evaluating(extractor.model, extractor.device), first_ranks_buffers(extractor.model):
        val = extractor.embed(splits.val)
        outliers = [extractor.embed(images) for images in splits.ood_val.values()]
        train = extractor.embed(splits.train, logits=False) if outliers else None
        if val is None:
            return {}
        point = {"val/accuracy": 100 * float(np.mean(predictions(val) == val.labels))}
        if train is None:
            return point
        scorer = Scorer(train, *head_of(extractor.model), extractor, extractor.device)
        aurocs = {}
        for label, config in detectors.items():
            with caught({}, label):  # the final evaluation says why
                aurocs[label] = scorer.mean_auroc(scorer.fit(config), val, filter(None, outliers))
    if aurocs:
        point["val/auroc"] = aurocs[preferred(list(aurocs))]
    return point | {f"val/{label}/auroc": value for label, value in aurocs.items()}
