"""A finished run at work on new images."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltood.checkpoints.foreign.custom import Network
from ltood.data.images import THREADS
from ltood.data.loading.loaders import eval_batch_size
from ltood.errors import InputError
from ltood.evaluation.scorer import detector_device
from ltood.metrics.thresholds import p_values
from ltood.run.folder import RunFolder
from ltood.run.reopen import detector_of, model_of
from ltood.runtime.devices import usable_device
from ltood.runtime.inference import evaluating
from ltood.serving.openset import OpenSetClassifier
from ltood.serving.pictures import Picture, each_picture, name_of, opened


class Prediction(NamedTuple):
    """One image's answer. For an image that cannot be read, only `file` and `error` are set.

    Attributes:
        label: The name of the likeliest known class.
        score: The detector's; larger is more OOD.
        confidence: The softmax probability of `label`, from 0 to 1.
        p_value: The share of known images that score at least as high. The image is rejected if it is at most
            `1 - keep / 100`.
    """

    file: str
    label: str | None = None
    score: float | None = None
    accepted: bool | None = None
    error: str | None = None
    confidence: float | None = None
    p_value: float | None = None


class Seen(NamedTuple):
    """A prediction, with what the network was given and what it made of it."""

    prediction: Prediction
    pixels: np.ndarray | None = None  # uint8 (S, S, 3)
    features: Tensor | None = None  # (d,)


class Predictor:
    """Classifies images, and accepts or rejects each. It needs the run's folder and nothing else.

    `operating_point` holds the threshold and the rates that it gave, and `module` is the `nn.Module` at work.

    Args:
        run: A finished run's folder.
        detector: One that the run evaluated; by default the run's default.
        keep: The percentage of ID images to accept; by default the run's, which is 95 unless it was set.
        device: By default the first GPU, if there is one.
        network: The `FILE.py:NAME` that the run was evaluated with, if it was.
    """

    def __init__(
        self,
        run: str | os.PathLike[str] | RunFolder,
        detector: str | None = None,
        keep: float | None = None,
        device: str | None = None,
        network: Network | None = None,
    ) -> None:
        self.folder = run if isinstance(run, RunFolder) else RunFolder(os.path.expanduser(run))
        self.results = self.folder.results
        self.label = detector or self.results["default_detector"]
        self.detector = detector_of(self.folder, self.label)
        scores = self.folder.scores[self.label]
        self.operating_point = scores.operating_point(
            self.results["detectors"][self.label]["threshold"]["keep"] if keep is None else keep
        )
        self.device = usable_device(device)
        self.model = model_of(self.folder, network)
        self.module = OpenSetClassifier(self.model, self.detector, self.operating_point["value"]).eval()
        self.module.to(detector_device(self.device))
        self.model.to(self.device)
        self.classes = self.results["data"]["classes"] or [str(label) for label in range(self.model.num_classes)]
        self._calibration = np.sort(scores.calibration)

    def __call__(self, images: Picture | Iterable[Picture]) -> Iterator[Prediction]:
        """One prediction an image, a batch at a time. Takes files, folders, PIL images, arrays and files' bytes."""
        return (seen.prediction for seen in self.look_at(images))

    def look_at(self, images: Picture | Iterable[Picture]) -> Iterator[Seen]:
        pictures = each_picture(images)
        size = eval_batch_size(self.model.preprocessing, self.device)
        with ThreadPoolExecutor(THREADS) as pool:
            while batch := list(itertools.islice(pictures, size)):
                loaded = list(pool.map(self._load, batch))
                answers = self._answer([seen for seen in loaded if seen.pixels is not None])
                for seen in loaded:
                    yield seen if seen.pixels is None else next(answers)

    def _load(self, picture: Any) -> Seen:
        name, preprocessing = name_of(picture), self.model.preprocessing
        try:
            return Seen(Prediction(name), preprocessing.crop(opened(picture, preprocessing.bits)))
        except InputError as error:
            return Seen(Prediction(name, error=str(error).removeprefix(f"{name}: ")))

    def _answer(self, loaded: list[Any]) -> Iterator[Seen]:
        images = torch.from_numpy(np.stack([seen.pixels for seen in loaded])).to(self.device).permute(0, 3, 1, 2)
        with evaluating(self.module, self.device):
            output = self.model.look(images)
            labels, scores, accepted = (values.tolist() for values in self.module.decide(images, output))
            confidences = output.class_logits.softmax(1).amax(1).tolist()
        features = output.features.cpu()
        for i, p_value in enumerate(p_values(self._calibration, np.array(scores)).tolist()):
            name = loaded[i].prediction.file
            if math.isnan(scores[i]):
                yield Seen(Prediction(name, error=f"{self.label} gives NaN for this image"))
            else:
                prediction = Prediction(
                    name, self.classes[labels[i]], scores[i], accepted[i], None, confidences[i], p_value
                )
                yield Seen(prediction, loaded[i].pixels, features[i])
