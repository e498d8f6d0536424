"""Fitting detectors to a model's training features, scoring sets with them, and tuning them on validation data."""

import itertools
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ltood.detectors import Detector, ImageDetector, NotApplicable, Training, create_detector, open_sweep
from ltood.features.embedded import Embedded
from ltood.features.extractor import Extractor
from ltood.metrics.metrics import auroc
from ltood.results import Trial, Tuning
from ltood.runtime.devices import free_memory

DetectorConfig = dict[str, Any]  # a detector's `name`, and the parameters that are given
Problems = dict[str, Exception]  # by detector, what stopped it


@contextmanager
def caught(problems: Problems, label: str) -> Iterator[None]:
    """Note what stops one detector, and let the others go on."""
    try:
        yield
    except Exception as error:  # a plug-in may raise anything
        traceback.clear_frames(error.__traceback__)  # they would keep its tensors
        problems[label] = error


def cause_of(error: Exception) -> str:
    """Describe a crash in one line, with the place where it happened."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {message}, in {PurePath(frame.filename).name}, line {frame.lineno}"


def detector_device(device: torch.device | str) -> torch.device:
    """Return where detectors work. They need float64, which other accelerators than CUDA lack."""
    return torch.device(device if torch.device(device).type == "cuda" else "cpu")


class Scorer:
    """Fits detectors to one training set, and scores other sets with them. The detectors share its statistics.

    `extractor` is needed only by the detectors that run the network themselves.
    """

    def __init__(
        self,
        train: Embedded,
        weight: Tensor | None,
        bias: Tensor | None,
        extractor: Extractor | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.train = train
        self.extractor = extractor
        self.device = detector_device(device)
        if 3 * sum(values.nbytes for values in train.outputs.values()) > free_memory(self.device):
            self.device = torch.device("cpu")  # a GPU must hold the outputs, and a detector's work on them
        outputs = {name: values.to(self.device) for name, values in train.outputs.items()}
        self.training = Training(outputs, train.labels, weight, bias)

    def fit(self, config: DetectorConfig) -> Detector:
        detector = create_detector(**config)
        if isinstance(detector, ImageDetector) and self.extractor and self.train.images:
            batches = self.extractor.batches(self.train.images, f"Fitting {detector.name} to")
            return detector.fit_images(self.extractor.model.in_float32(), batches, torch.from_numpy(self.train.labels))
        return detector.fit_on(self.training)

    def score(self, detector: Detector, embedded: Embedded) -> np.ndarray:
        if not isinstance(detector, ImageDetector):
            return detector.score(**embedded.outputs).numpy()
        if not (self.extractor and embedded.images):
            raise NotApplicable("it needs the network and the images, not only their features")
        batches = self.extractor.batches(embedded.images, f"{detector.name} on")
        model = self.extractor.model.in_float32()
        scores = torch.cat([detector.score_images(model, batch) for batch in batches]).cpu()
        if not scores.isfinite().all():
            raise NotApplicable("its scores overflow on this model")
        return scores.numpy()

    def outlier_scores(self, detector: Detector, embedded: Embedded) -> np.ndarray:
        """Return the scores of the images that do not count as ID."""
        return self.score(detector, embedded)[embedded.labels < 0]

    def mean_auroc(self, detector: Detector, known: Embedded, outliers: Iterable[Embedded]) -> float:
        id_scores = self.score(detector, known)
        return float(np.mean([auroc(id_scores, self.outlier_scores(detector, embedded)) for embedded in outliers]))

    def tune(self, config: DetectorConfig, val: Embedded, ood_val: dict[str, Embedded]) -> Tuning | None:
        """Search the parameters that `config` leaves open. It is handed no test data, so it can see none."""
        sweep = open_sweep(config)
        grid = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
        tried: list[Trial] = []
        for params in [{}, *grid] if sweep else []:  # the defaults go first, and win ties
            try:
                tried.append(
                    {"params": params, "auroc": self.mean_auroc(self.fit(config | params), val, ood_val.values())}
                )
            except NotApplicable:
                continue
        if not tried:
            return None
        best = max(tried, key=lambda trial: trial["auroc"])
        on = {"id": "val", "ood": [f"ood_val.{name}" for name in ood_val]}
        return {"on": on, "chosen": best["params"], "auroc": best["auroc"], "tried": tried}
