"""The first screen of a run on one's own images, in words that need no background."""

from typing import NamedTuple

import numpy as np

from ltood.reporting.grouping.runs import MEAN, EvaluatedModel
from ltood.reporting.tables import decisions, sentences
from ltood.results import Results

POOR_ACCURACY = 88.0  # as a mean over the classes; under it, adapters are worth their time
FEW_IMAGES = 20
_BASES = {
    "test": "test images",
    "val": "validation images",
    "half of test": "test images",
    "part of train": "images that were kept out of the training",
    "cross-validation": "training images, each judged by a model that had not seen it",
}


class Card(NamedTuple):
    title: str
    figure: str
    text: str


def is_for_use(results: Results) -> bool:
    """Return whether a run is on somebody's own images: it starts from a pretrained backbone, or has no OOD set."""
    has_sets = next(iter(results["detectors"].values()))["sets"]
    return (results["source"] or "").startswith(("the pretrained", "the backbone")) or not has_sets


def basis(model: EvaluatedModel) -> str:
    data = model.results["data"]
    learnt = f"It learnt {len(data['class_counts']):,} classes from {data['sizes']['train']:,} images."
    return f"{learnt} These figures come from {len(model.default.scores.test):,} {_BASES[data['tested_on']]}."


def cards(model: EvaluatedModel) -> list[Card]:
    """Return what the model gets right, what it rejects, and what it will miss."""
    accuracy, point = model.results["accuracy"], model.default.record["threshold"]
    found = []
    if accuracy["all"] is not None:
        text = "of known images get the right class" + _of_the_rarest(accuracy["few"])
        if (error := point.get("error")) is not None:
            text += f" Among those that it accepts, {error:.1f}% are wrong."
        found.append(Card("What it gets right", f"{accuracy['all']:.0f}%", text))
    if (rejected := point["id_rejected"]["all"]) is not None:
        text = "of known images are set aside as unknown" + _of_the_rarest(point["id_rejected"]["few"])
        found.append(Card("What it rejects", f"{rejected:.0f}%", text))
    passing = "of images that belong to none of its classes are accepted all the same."
    if (caught := point["ood_recall"]["mean"]) is not None:
        count = sentences.counted(model.default.rows[MEAN].ood_images, "such image")
        missed = f"{100 - caught:.0f}%", f"{passing} That was measured on {count}."
    elif (caught := point.get("estimated_recall")) is not None:
        missed = f"About {100 - caught:.0f}%", f"{passing} That is an estimate, and yours may be easier or harder."
    else:
        missed = "Not known", "No image that belongs to none of its classes was at hand to try."
    return [*found, Card("What it will miss", *missed)]


def _of_the_rarest(rate: float | None) -> str:
    return "." if rate is None else f", and {rate:.0f}% in the rarest classes."


def next_step(model: EvaluatedModel) -> str:
    """Return the one thing that would help most."""
    results, point = model.results, model.default.record["threshold"]
    rows = [row for row in decisions.class_rows(model) if row.accuracy is not None]
    is_poor = bool(rows) and np.mean([row.accuracy or 0 for row in rows]) < POOR_ACCURACY
    has_adapt = results["method"] == "frozen" and (is_poor or results["verdict"])
    adapt = "train again with `--config adapt`, which takes longer and learns what is special to these images."
    if sure := results.get("suspects", {}).get("sure"):
        first = "image" if sure == 1 else f"{sure:,} images"
        looked = f"Look at the first {first} in suspects.csv, which may be mislabelled or junk."
        return f"{looked} Then {adapt}" if has_adapt else looked
    if has_adapt:
        return f"Its figures are poor, so {adapt}"
    if not is_poor and point["ood_recall"]["mean"] is None and point.get("estimated_recall") is None:
        return (
            "Collect some images that belong to no class, and try them with `ltood extend RUN --data.ood.mine FOLDER`."
        )
    weakest = min(rows, key=lambda row: (row.accuracy or 0, row.training_images), default=None)
    if weakest and (weakest.accuracy or 0) < POOR_ACCURACY:
        found = f"it has {weakest.training_images:,}, and {weakest.accuracy:.0f}% come out right"
        return f"Add images of {weakest.name}: {found}."
    if weakest and weakest.training_images < FEW_IMAGES:
        return f"Add images of {weakest.name}, which has only {weakest.training_images:,}."
    return "Try it on images from another day or place with `ltood predict`, which says whether they differ."
