"""A finished run at work on new images."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltood.checkpoints.foreign.custom import Network
from ltood.data.images import THREADS
from ltood.data.loading.loaders import eval_batch_size
from ltood.errors import InputError
from ltood.evaluation.scorer import detector_device
from ltood.metrics.thresholds import require_supported_keep
from ltood.run.folder import RunFolder
from ltood.run.reopen import detector_of, model_of
from ltood.runtime.devices import usable_device
from ltood.runtime.inference import evaluating
from ltood.serving.journal import Answer, Journal
from ltood.serving.openset import OpenSetClassifier
from ltood.serving.pictures import Pictures, Taken, can_wait, take_each


class Prediction(NamedTuple):
    """One image's answer. For an image that cannot be read, only `file` and `error` are set.

    Attributes:
        label: The name of the likeliest known class.
        score: The detector's; larger is more OOD.
        confidence: The softmax probability of `label`, from 0 to 1.
        p_value: The share of known images that score at least as high, among common or rare classes.
            Without `max_error`, the image is rejected if it is at most `1 - keep / 100`.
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
    `name` is the run's, with the start of its model's id and the detector.

    Args:
        run: A finished run's folder.
        detector: One that the run evaluated; by default the run's default.
        keep: The percentage of ID images to accept; by default the run's, which is 95 unless it was set. Another
            value is refused if the run has too few held-out images to promise it.
        device: By default the first GPU, if there is one.
        network: The `FILE.py:NAME` that the run was evaluated with, if it was, or the function that builds it.
        max_error: Accept so few images that at most this percentage of the accepted known ones is wrongly classified,
            with 90% confidence. It is refused if the held-out images cannot promise that.
    """

    def __init__(
        self,
        run: str | os.PathLike[str] | RunFolder,
        detector: str | None = None,
        keep: float | None = None,
        device: str | None = None,
        network: Network | None = None,
        max_error: float | None = None,
    ) -> None:
        self.folder = run if isinstance(run, RunFolder) else RunFolder(os.path.expanduser(run))
        self.results = self.folder.results
        self.label = detector or self.results["default_detector"]
        self.detector = detector_of(self.folder, self.label)
        scores = self.folder.scores[self.label]
        own_keep = self.results["detectors"][self.label]["threshold"]["keep"]
        if keep is not None and keep != own_keep:
            require_supported_keep(keep, len(scores.calibration))
        keep = own_keep if keep is None else keep
        self.operating_point = (
            scores.operating_point(keep) if max_error is None else scores.point_within_budget(max_error, keep)
        )
        self.p_values = scores.p_values
        self.name = f"{self.results['name']} {self.results['model_id'][:8]} {self.label}"
        self.device = usable_device(device)
        self.model = model_of(self.folder, network)
        self.module = OpenSetClassifier(self.model, self.detector, self.operating_point["value"]).eval()
        self.module.to(detector_device(self.device))
        self.model.to(self.device)
        self.classes = self.results["data"]["classes"] or [str(label) for label in range(self.model.num_classes)]

    def __call__(self, images: Pictures) -> Iterator[Prediction]:
        """Return one prediction for each image, in order.

        A folder, a list of paths and a generator are read a batch at a time, as the predictions are asked for.
        Anything else has been read when the call returns, so it may then be closed, changed or deleted.

        Args:
            images: A file, a folder, any source that `train` takes, a PIL image, an open file, a file's bytes, or a
                uint8 or uint16 array of one image or of a batch; or any iterable of these.
        """
        predictions = (seen.prediction for seen in self.look_at(images))
        return predictions if can_wait(images) else iter(list(predictions))

    def look_at(self, images: Pictures, journal: Journal | None = None) -> Iterator[Seen]:
        """Yield each image's prediction with its pixels and features. `images` is read as they are asked for.

        An answer that is in the `journal` comes without features, and every other is added to it.
        """
        for batch in self._batches(images):
            loaded = {place: seen.pixels for place, seen in enumerate(batch) if seen.pixels is not None}
            earlier = {place: found for place in loaded if journal and (found := journal.find(loaded[place]))}
            new = [place for place in loaded if place not in earlier]
            answers, features = self.answer([loaded[place] for place in new]) if new else ([], [])
            if journal and new:
                journal.add(zip([loaded[place] for place in new], answers, strict=True))
            for place, answer in earlier.items():
                batch[place] = self._decided(batch[place], answer, None)
            for place, answer, own in zip(new, answers, features, strict=True):
                batch[place] = self._decided(batch[place], answer, own)
            yield from batch

    def _batches(self, images: Pictures) -> Iterator[list[Seen]]:
        """Yield batches of cropped images. If `images` raises an error, the images before it come first."""
        size = eval_batch_size(self.model.preprocessing, self.device)
        pending: list[Future[Seen]] = []
        failure = None
        with ThreadPoolExecutor(THREADS) as pool:
            try:
                for taken in take_each(images, self.model.preprocessing.bits):
                    pending.append(pool.submit(self._crop, taken))
                    wait(pending[-THREADS - 1 : -THREADS])  # so that few images are held at their full size
                    if len(pending) == size:
                        yield [future.result() for future in pending]
                        pending = []
            except Exception as error:  # the caller's generator may raise anything
                failure = error
            yield [future.result() for future in pending]
        if failure is not None:
            raise failure

    def _crop(self, taken: Taken) -> Seen:
        """Return an image's name with its pixels, or with the reason why it cannot be read."""
        try:
            return Seen(Prediction(taken.name), self.model.preprocessing.crop(taken.open()))
        except InputError as error:
            return Seen(Prediction(taken.name, error=str(error).removeprefix(f"{taken.name}: ")))

    def answer(self, crops: list[np.ndarray]) -> tuple[list[Answer], list[Tensor]]:
        """Run the model and the detector on one batch of cropped images, and return the features too."""
        images = torch.from_numpy(np.array(crops)).to(self.device).permute(0, 3, 1, 2)
        with evaluating(self.module, self.device):
            output = self.model.look(images)
            labels, scores, _ = (values.tolist() for values in self.module.decide(images, output))
            confidences = output.class_logits.softmax(1).amax(1).tolist()
        return list(map(Answer, labels, scores, confidences)), list(output.features.cpu())

    def _decided(self, seen: Seen, answer: Answer, features: Tensor | None) -> Seen:
        file, score = seen.prediction.file, answer.score
        if math.isnan(score):
            return Seen(Prediction(file, error=f"{self.label} gives NaN for this image"))
        is_accepted, p_value = score <= self.operating_point["value"], float(self.p_values.of(np.array(score)))
        prediction = Prediction(file, self.classes[answer.label], score, is_accepted, None, answer.confidence, p_value)
        return Seen(prediction, seen.pixels, features)
