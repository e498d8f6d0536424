"""Finished runs to report on, made by editing a stored one, since training them would take far longer."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np

from ltood.metrics.by_detector import detector_metrics
from ltood.run.folder import RunFolder
from tests.support import REFERENCE

SETTINGS = {"model.tau": 1.0, "model.optimizer.lr": 0.02, "trainer.max_epochs": 8}
CLASSES = ["apple", "pear", "plum", "fig", "lime", "kiwi", "date"]
SIX_SETS = dict.fromkeys(["cifar10", "tiny_imagenet"], "near") | dict.fromkeys(
    ["svhn", "textures", "lsun", "places365"], "far"
)
BY_CLASS = {
    "test_images": [48, 52, 50, 50, 51, 52, 51],
    "accuracy": [99.0, 98.0, 97.0, 96.0, 95.0, 61.5, 93.0],
    "confusions": [{"label": 5, "predicted": 3, "images": 17}],
}


@cache
def stored():
    return RunFolder(REFERENCE / "format1")


def made(
    path, *, detectors=None, settings=None, cost=None, data=None, auroc=None, ood_images=None, sets=None, **changes
):
    """A format 2 run with weights of its own.

    `detectors` gives, by label, changes to the record of the stored `hpm`. `auroc` sets the best and every mean.
    `ood_images` cuts the OOD set down, and 0 removes it. `sets` replaces it by random ones, in the groups given.
    """
    results = copy.deepcopy(stored().results)
    settings = SETTINGS | (settings or {})
    results |= {"format": 2, "model_id": str(path), "settings": settings, "recipe": str(settings), "by_class": BY_CLASS}
    results |= {"progress": {"steps": 80, "planned_steps": 80}, "geometry": None}
    results["cost"] = {"train_seconds": 36, "devices": 1, "device_name": "GPU A"} | (cost or {})
    results["data"] |= {"id": "new", "format1_id": None, "classes": CLASSES} | (data or {})
    scores = stored().scores["hpm"]
    record = results["detectors"]["hpm"] | {"given": {}, "tuned": False}
    if sets:
        rng = np.random.default_rng(list(str(path.name).encode()))
        ood = {name: rng.choice(scores.ood["digits"], 80) * rng.uniform(0.8, 1.2) for name in sets}
        scores = replace(scores, ood=ood, ood_labels={name: np.full(80, -1) for name in sets})
        record |= detector_metrics(scores, sets, 95)
        results["data"]["ood_groups"] = sets
        results["best"]["auroc"] = record["mean"]["auroc"]
    if auroc:
        record["mean"]["auroc"] = results["best"]["auroc"] = auroc
    if ood_images is not None:
        sets = list(scores.ood) if ood_images else []
        ood, labels = ({name: whole[name][:ood_images] for name in sets} for whole in (scores.ood, scores.ood_labels))
        scores = replace(scores, ood=ood, ood_labels=labels)
    if ood_images == 0:
        shots = {group: shot | {"auroc": None, "fpr95": None} for group, shot in record["shots"].items()}
        record |= {"mean": None, "sets": {}, "ood_groups": {}, "shots": shots}
        results |= {"best": None, "les": None}
    results["detectors"] = {}
    for label, own in (detectors or {"hpm": {}}).items():
        point = scores.operating_point(own.get("keep", 95))
        params = record["params"] | own.get("given", {})
        results["detectors"][label] = record | {"name": label, "threshold": point, "params": params} | own
    results["default_detector"] = next(iter(results["detectors"]))
    folder = RunFolder(path)
    folder.write_scores(dict.fromkeys(results["detectors"], scores))
    folder.write_results(results | changes)
    return folder


def as_text(table):
    """The rows, each as a dictionary from a column's title to its plain text."""
    titles = [title.value for title in table.header]
    return [dict(zip(titles, map(str, row), strict=True)) for row in table.rows]
