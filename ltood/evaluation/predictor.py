"""A finished run at work on new images."""

import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ltood.data import decode
from ltood.data.folders import walk
from ltood.data.loaders import eval_batch_size
from ltood.detectors import ImageDetector
from ltood.errors import InputError, require, unknown
from ltood.evaluation import storage
from ltood.evaluation.extraction import frozen
from ltood.models.checkpoints import load_classifier

Picture = str | os.PathLike[str] | Image.Image


class Prediction(NamedTuple):
    """For a file that cannot be read, only `file` and `error` are set."""

    file: str
    label: str | None = None
    score: float | None = None
    accepted: bool | None = None
    error: str | None = None


class Predictor:
    """Needs the run's folder and nothing else. `operating_point` holds the threshold and the rates it gave.

    Args:
        detector: One that the run evaluated; by default `fusion`, or else `hpm`.
        keep: The percentage of ID images to accept; by default the run's, which is 95 unless it was set.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        detector: str | None = None,
        keep: float | None = None,
        device: str | None = None,
    ) -> None:
        folder = Path(run)
        self.results = storage.read_results(folder)
        self.label = detector or self.results["default_detector"]
        if self.label not in self.results["detectors"]:
            raise unknown(f"detector of {folder}", self.label, self.results["detectors"])
        require((folder / storage.MODEL).exists(), f"{folder} has no {storage.MODEL}; a feature bank holds no model")
        path = storage.detector_path(folder, self.label)
        require(path.exists(), f"{path} is missing; a very large detector is not saved, so choose another")
        if keep is None:
            keep = self.results["detectors"][self.label]["threshold"]["keep"]
        self.operating_point = storage.load_scores(folder, self.results)[self.label].operating_point(keep)
        try:
            self.device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"The device '{device}' cannot be used: {error}") from error
        self.model = load_classifier(folder / storage.MODEL).to(self.device)
        self.detector = storage.load_detector(path).to(self.device if self.device.type == "cuda" else "cpu")
        self.classes = self.results["data"]["classes"] or [str(i) for i in range(self.model.num_classes)]

    def __call__(self, images: Picture | Iterable[Picture]) -> Iterator[Prediction]:
        """One prediction an image, a batch at a time. Takes files, folders and PIL images."""
        pictures = _expand([images] if isinstance(images, str | os.PathLike | Image.Image) else images)
        size = eval_batch_size(self.model.preprocessing, self.device)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            while batch := list(itertools.islice(pictures, size)):
                loaded = list(pool.map(self._load, batch))
                answers = iter(self._answer([pixels for _, pixels in loaded if not isinstance(pixels, str)]))
                for name, pixels in loaded:
                    yield (
                        Prediction(name, error=pixels) if isinstance(pixels, str) else Prediction(name, *next(answers))
                    )

    def _load(self, picture: Any) -> tuple[str, np.ndarray | str]:
        """The name, and the pixels or what is wrong."""
        if isinstance(picture, tuple):
            return picture
        given = isinstance(picture, Image.Image)
        name = str(getattr(picture, "filename", "") if given else picture)
        try:
            image = decode.upright(picture, name) if given else decode.decode(picture, name)
        except InputError as error:
            return name, str(error).removeprefix(f"{name}: ")
        return name, self.model.preprocessing.crop(image)

    def _answer(self, pixels: list[Any]) -> list[Any]:
        if not pixels:
            return []
        batch = torch.from_numpy(np.stack(pixels)).to(self.device).permute(0, 3, 1, 2)
        with frozen(self.model):
            output = self.model(batch)
            if isinstance(self.detector, ImageDetector):
                scores = self.detector.score_images(self.model, batch)
            else:
                scores = self.detector.score(output.features, **output.extras())
        pairs = zip(output.logits.argmax(1).tolist(), scores.tolist(), strict=True)
        return [(self.classes[label], score, score <= self.operating_point["value"]) for label, score in pairs]


def _expand(pictures: Iterable[Picture]) -> Iterator[Any]:
    """Images and files; a (name, cause) pair for a folder that cannot be listed."""
    for picture in pictures:
        if isinstance(picture, Image.Image):
            yield picture
        elif not os.path.isdir(picture):
            yield Path(picture)
        else:
            yield from _folder(Path(picture))


def _folder(folder: Path) -> Iterator[Any]:
    failures: list[tuple[str, str]] = []
    empty = True
    for path in walk(folder, on_error=failures.append):
        empty = False
        yield path
    yield from failures or ([(str(folder), "the folder holds no images")] if empty else [])
