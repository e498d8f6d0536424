"""Fitting detectors to a model's training features, scoring sets, and tuning on validation data."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ltood.detectors import Detector, ImageDetector, NotApplicable, create_detector
from ltood.detectors.base import need
from ltood.evaluation.bank import Embedded
from ltood.evaluation.extraction import Network
from ltood.evaluation.metrics import auroc


@dataclass
class Scorer:
    train: Embedded
    weight: Tensor | None
    bias: Tensor | None
    network: Network | None = None
    device: torch.device | str = "cpu"

    def __post_init__(self) -> None:
        if torch.device(self.device).type != "cuda":  # other accelerators have no float64
            self.device = "cpu"

    def fit(self, config: dict[str, Any]) -> Detector:
        detector, train = create_detector(**config), self.train
        if isinstance(detector, ImageDetector) and self.network and train.images:
            batches = self.network.batches(train.images, f"Fitting {detector.name} to")
            return detector.fit_images(self.network.model, batches, torch.from_numpy(train.labels))
        features = train.features.to(self.device)
        return detector.fit(features, train.labels, self.weight, self.bias, midlevel=train.midlevel)

    def score(self, detector: Detector, embedded: Embedded) -> np.ndarray:
        if not (isinstance(detector, ImageDetector) and self.network and embedded.images):
            return detector.score(embedded.features, **embedded.extras()).numpy()
        batches = self.network.batches(embedded.images, f"{detector.name} on")
        scores = torch.cat([detector.score_images(self.network.model, batch) for batch in batches]).cpu()
        need(scores.isfinite().all(), "its scores overflow on this model")
        return scores.numpy()

    def mean_auroc(self, detector: Detector, known: Embedded, outliers: Iterable[Embedded]) -> float:
        id_scores = self.score(detector, known)
        return float(np.mean([auroc(id_scores, self.score(detector, s)[s.labels < 0]) for s in outliers]))

    def tune(
        self, config: dict[str, Any], val: Embedded, ood_val: dict[str, Embedded]
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """The best config over the parameters that `config` leaves open, and a record of the search.

        It is handed the validation sets alone, so it cannot see test data.
        """
        settled = {*config, *(_REPLACES[key] for key in config.keys() & _REPLACES.keys())}
        sweep = {key: values for key, values in create_detector(**config).sweep.items() if key not in settled}
        grid = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
        tried: list[dict[str, Any]] = []
        for params in [{}, *grid] if sweep else []:  # the defaults go first, and win ties
            try:
                score = self.mean_auroc(self.fit(config | params), val, ood_val.values())
            except NotApplicable:
                continue
            tried.append({"params": params, "auroc": score})
        if not tried:
            return config, None
        best = max(tried, key=lambda trial: trial["auroc"])
        on = {"id": "val", "ood": [f"ood_val.{name}" for name in ood_val]}
        return config | best["params"], {"on": on, "chosen": best["params"], "auroc": best["auroc"], "tried": tried}


_REPLACES = {"ridge": "relative_ridge", "dim": "variance_ratio"}
