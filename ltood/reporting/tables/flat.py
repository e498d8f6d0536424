"""The figures for programs to read: records for a CSV file or a W&B table, and a logger's flat keys."""

from collections.abc import Iterator, Mapping

from ltood.reporting.grouping.comparison import Comparison
from ltood.reporting.grouping.presentation import OWN
from ltood.reporting.grouping.runs import MEAN, METRICS, EvaluatedModel, Part, Row
from ltood.reporting.tables import sentences
from ltood.results import Results, device_hours, stopped_early


def _warnings(results: Results) -> str:
    return " ".join([*sentences.verdicts(results), *sentences.cautions(results)])


def _figures(rows: Mapping[Part, Row]) -> dict[str, float]:
    """Return the rows' figures under keys such as `auroc` for the mean, and `sets/svhn/auroc`."""
    return {
        key if part == MEAN else "/".join([*part, key]): value
        for part, row in rows.items()
        for key, value in row.figures.items()
    }


def _of_model(model: EvaluatedModel) -> dict[str, float | None]:
    """Return the figures that do not depend on the detector."""
    return {
        **{f"accuracy/{group}": value for group, value in model.results["accuracy"].items()},
        "accuracy/without_mirror": model.results.get("accuracy_without_mirror", {}).get("all"),
        "calibration_error": model.results.get("calibration_error"),
        **{f"shifted/{name}/accuracy": value for name, value in model.shifted.items()},
    }


def records(comparison: Comparison) -> list[dict[str, object]]:
    """Return a record for each run, detector and OOD set, and one for the mean over the sets, at full precision.

    That of the mean also has the figures for groups of sets, groups of classes and the full spectrum.
    """
    return [
        {"data": comparison.data["name"], "model": group.name, **record, "data_id": comparison.data["id"]}
        for group in comparison.groups
        for model in group.models
        for record in _records(model)
    ]


def _records(model: EvaluatedModel) -> Iterator[dict[str, object]]:
    for detector, entry in model.detectors.items():
        results = entry.folder.results
        others = {part: row for part, row in entry.rows.items() if part.kind not in ("mean", "sets")}
        for part, row in entry.rows.items():
            if part not in others:
                yield {
                    "run": model.name,
                    "hardware": model.hardware,
                    "detector": detector,
                    "ood_set": part.name,
                    **dict.fromkeys(METRICS),
                    "seed": model.results["seed"],
                    "accuracy": model.results["accuracy"]["all"],
                    "train_seconds": model.cost["train_seconds"],
                    "les": model.les,
                    "id_images": row.id_images,
                    "ood_images": row.ood_images,
                    "tested_on": results["data"]["tested_on"],
                    "copies_left_out": sentences.copies_left_out(results["data"]),
                    "stopped_early": stopped_early(model.results["progress"]),
                    "cost_stated": model.cost.get("stated", False),
                    "cost_excludes": model.cost.get("excludes"),
                    "warnings": _warnings(results),
                    "data_id": None,
                    **row.figures,
                    **_of_model(model),
                    "device_hours": device_hours(model.cost),
                    "tuned": bool(entry.record["tuning"]),
                    "is_own": detector == model.detector_for(OWN),
                    "is_default": detector == model.default_detector,
                    **(_figures(others) if part == MEAN else {}),
                }


def summary(model: EvaluatedModel) -> dict[str, object]:
    """Return the keys that `train` and `evaluate` both log. A value that is not known is left out."""
    results = model.results
    data = results["data"]
    point = model.default.record["threshold"]
    flat: dict[str, object] = {**_of_model(model)}
    for detector, entry in model.detectors.items():
        flat |= {f"{detector}/{key}": value for key, value in _figures(entry.rows).items()}
    # The default detector may differ from run to run. Under these keys one panel shows it for all of them.
    flat |= {f"default/{key}": value for key, value in model.default.rows[MEAN].figures.items()}
    flat |= {f"default/{group}/rejected": rate for group, rate in point["id_rejected"].items()}
    flat |= {f"best/{key}": value for key, value in (model.best or {}).items()}
    flat |= {f"cost/{key}": value for key, value in model.cost.items()}
    flat |= {f"data/images/{name}": count for name, count in data["sizes"].items()}
    flat |= {f"progress/{key}": value for key, value in (results["progress"] or {}).items()}
    flat |= {
        "les": model.les,
        "cost/device_hours": device_hours(model.cost),
        "default/detector": model.default_detector,
        "default/reason": results["default_reason"],
        "default/worst_classes": sentences.worst_classes(data, point),
        "data/copies_left_out": sentences.copies_left_out(data),
        "data/tested_on": data["tested_on"],
        "stopped_early": stopped_early(results["progress"]),
        "verdict": results["verdict"],
        "failed": ", ".join(sorted(model.failed)) or None,
        "evidence": (results["evidence"] or {}).get("summary"),
        "warnings": _warnings(results) or None,
    }
    return {key: value for key, value in flat.items() if value is not None}
