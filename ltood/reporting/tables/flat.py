"""The rows for programs to read: records for a CSV file or a W&B table, and a logger's flat keys."""

from typing import Any

from ltood.reporting.grouping.comparison import Comparison
from ltood.reporting.grouping.rows import MEAN, METRICS
from ltood.reporting.grouping.runs import Run
from ltood.reporting.tables import sentences
from ltood.results import Results, device_hours, stopped_early


def _warnings(results: Results) -> str:
    return " ".join(filter(None, [results["verdict"], *sentences.cautions(results)]))


def records(comparison: Comparison) -> list[dict[str, Any]]:
    """One for each run, detector and OOD set, and one for the mean over the sets, at full precision."""
    found = []
    for group in comparison.groups:
        for run in group.runs:
            for detector, scored in run.detectors.items():
                results = scored.evaluation.results
                for part, row in scored.rows.items():
                    if part.kind not in ("mean", "sets"):
                        continue
                    record = {
                        "data": comparison.data["name"],
                        "model": group.name,
                        "run": run.name,
                        "hardware": run.hardware,
                        "detector": detector,
                        "ood_set": part.name,
                        **dict.fromkeys(METRICS),
                        "seed": run.results["seed"],
                        "accuracy": run.results["accuracy"]["all"],
                        "train_seconds": run.cost["train_seconds"],
                        "les": run.les,
                        "id_images": row.id_images,
                        "ood_images": row.ood_images,
                        "tested_on": results["data"]["tested_on"],
                        "copies_left_out": sentences.copies_left_out(results["data"]),
                        "stopped_early": stopped_early(run.results["progress"]),
                        "cost_stated": run.cost.get("stated", False),
                        "cost_excludes": run.cost.get("excludes"),
                        "warnings": _warnings(results),
                        "data_id": comparison.data["id"],
                    }
                    found.append(record | row.figures)
    return found


def summary(run: Run) -> dict[str, Any]:
    """The keys that `train` and `evaluate` both log. A value that is not known is left out."""
    results = run.results
    data = results["data"]
    flat: dict[str, Any] = {}
    for detector, scored in run.detectors.items():
        for part, row in scored.rows.items():
            prefix = detector if part == MEAN else f"{detector}/{part.kind}/{part.name}"
            flat |= {f"{prefix}/{key}": value for key, value in row.figures.items()}
    # The default detector may differ from run to run. Under these keys one panel shows it for all of them.
    default = run.detectors[run.default_detector]
    flat |= {f"default/{key}": value for key, value in default.rows[MEAN].figures.items()}
    flat |= {f"default/{group}/rejected": rate for group, rate in default.record["threshold"]["id_rejected"].items()}
    flat |= {f"best/{key}": value for key, value in (run.best or {}).items()}
    flat |= {f"cost/{key}": value for key, value in run.cost.items()}
    flat |= {f"accuracy/{group}": value for group, value in results["accuracy"].items()}
    flat["accuracy/without_mirror"] = results.get("accuracy_without_mirror", {}).get("all")
    flat |= {f"data/images/{name}": count for name, count in data["sizes"].items()}
    flat |= {f"progress/{key}": value for key, value in (results["progress"] or {}).items()}
    flat |= {
        "les": run.les,
        "cost/device_hours": device_hours(run.cost),
        "default/detector": run.default_detector,
        "default/reason": results["default_reason"],
        "default/worst_classes": sentences.worst_classes(data, default.record["threshold"]),
        "data/copies_left_out": sentences.copies_left_out(data),
        "data/tested_on": data["tested_on"],
        "stopped_early": stopped_early(results["progress"]),
        "verdict": results["verdict"],
        "evidence": (results["evidence"] or {}).get("summary"),
        "warnings": _warnings(results) or None,
    }
    return {key: value for key, value in flat.items() if value is not None}
