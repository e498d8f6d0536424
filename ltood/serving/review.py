"""A page of the rejected images, each beside its nearest known one, grouped so that a new class stands out."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.cluster.hierarchy import fcluster, linkage
from torch.nn import functional as F

from ltood import files
from ltood.data.duplicates.identity import pixel_digest
from ltood.data.splitting.make import list_splits
from ltood.errors import InputError
from ltood.evaluation.mistakes import SIDE, thumbnail
from ltood.features.bankfile import load_bank
from ltood.features.embedded import Embedded
from ltood.features.extractor import Extractor
from ltood.reporting.outputs.html import render_page
from ltood.run.reopen import sources_of
from ltood.runtime.inference import evaluating
from ltood.serving.predictor import Prediction, Predictor, Seen

MOST_SHOWN = 1000
MOST_KNOWN = 2000  # of the training images, where the run has kept no features and they are embedded now
FEWEST_IN_A_GROUP = 3
GROUP_PERCENTILE = 75  # a group is as tight as three quarters of the pairs inside known classes

_Rejected = tuple[Prediction, str, torch.Tensor]  # with its thumbnail and its features


class Review:
    """Collects the rejected images of a stream of predictions. It keeps those with the highest scores."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.images = 0
        self.rejected = 0
        self._kept: list[_Rejected] = []

    def add(self, seen: Seen) -> None:
        if seen.pixels is None:
            return
        self.images += 1
        if not seen.prediction.accepted:
            self.rejected += 1
            features = self.predictor.answer([seen.pixels])[1][0] if seen.features is None else seen.features
            self._kept.append((seen.prediction, thumbnail(Image.fromarray(seen.pixels)), features.clone()))
            if len(self._kept) >= 2 * MOST_SHOWN:
                self._kept = self._highest()

    def _highest(self) -> list[_Rejected]:
        return sorted(self._kept, key=lambda kept: -(kept[0].score or 0))[:MOST_SHOWN]

    def write(self, path: Path) -> None:
        kept = self._highest()
        known = self._known() if kept else None
        entries: list[dict[str, Any]] = [
            {"prediction": p, "file": PurePath(p.file).name, "png": png, "nearest": None} for p, png, _ in kept
        ]
        groups = np.zeros(0, dtype=int)
        if kept:
            directions = F.normalize(torch.stack([features for *_, features in kept]))
            groups = _grouped(directions, _class_width(known) if known else 0.3)
            if known:
                nearest = (directions @ F.normalize(known.features).T).argmax(1).tolist()
                shown = {index: self._known_entry(known, index) for index in set(nearest)}
                for entry, index in zip(entries, nearest, strict=True):
                    entry["nearest"] = shown[index]
        members = [[entries[i] for i in np.flatnonzero(groups == group)] for group, _ in Counter(groups).most_common()]
        page = render_page(
            "review.html",
            run=self.predictor.results["name"],
            detector=self.predictor.label,
            keep=self.predictor.operating_point["keep"],
            images=self.images,
            rejected=self.rejected,
            shown=len(kept),
            has_pictures=all(entry["nearest"] and entry["nearest"]["png"] for entry in entries),
            groups=[_group_view(group) for group in members if len(group) >= FEWEST_IN_A_GROUP],
            others=[entry for group in members if len(group) < FEWEST_IN_A_GROUP for entry in group],
        )
        files.write(path, page.encode(errors="backslashreplace").decode())  # a file's name may be no UTF-8

    def _known(self) -> Embedded | None:
        """Return the training images' features, with the images themselves if they still lie where they lay."""
        model, folder = self.predictor.model, self.predictor.folder
        images = None
        with suppress(InputError):
            sources = sources_of(folder)
            sources.given |= {"ood": {}, "ood_val": {}, "shifted": {}}
            images = list_splits(sources, model.data_request()).train
        if folder.bank_file.exists() and not (bank := load_bank(folder.bank_file)).has_feature_digests:
            return replace(bank.train, images=images if images and len(images) == len(bank.train) else None)
        with suppress(InputError), evaluating(model, self.predictor.device):
            return Extractor(model).embed(images.spread(MOST_KNOWN), logits=False) if images else None
        return None

    def _known_entry(self, known: Embedded, index: int) -> dict[str, object]:
        png = None
        with suppress(InputError):
            if known.images and pixel_digest(image := known.images.open(index)) == known.digests[index]:
                png = thumbnail(image.resize((SIDE, SIDE)) if self.predictor.model.preprocessing.squash else image)
        return {"label": self.predictor.classes[known.labels[index]], "png": png}


def _class_width(known: Embedded) -> float:
    """Return a cosine distance that most pairs inside a known class keep to. Every class counts alike."""
    widths = []
    for label in np.unique(known.labels):
        rows = np.flatnonzero(known.labels == label)
        directions = F.normalize(known.features[rows[:: 1 + len(rows) // 40]])
        if len(directions) > 1:
            widths.append(np.percentile(torch.pdist(directions).square() / 2, GROUP_PERCENTILE))
    return float(np.median(widths)) if widths else 0.3


def _grouped(directions: torch.Tensor, width: float) -> np.ndarray:
    """Return a group number for each image, by average linkage on the cosine distance."""
    if len(directions) < 2:
        return np.zeros(len(directions), dtype=int)
    return fcluster(linkage((torch.pdist(directions).square() / 2).double().numpy(), "average"), width, "distance")


def _group_view(entries: list[dict[str, Any]]) -> dict[str, object]:
    taken_for = Counter(entry["prediction"].label for entry in entries).most_common(3)
    return {"entries": entries, "taken_for": ", ".join(f"{name} ({count})" for name, count in taken_for)}
