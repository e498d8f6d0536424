"""Reading what version 0.1.0 stored."""

from typing import Any

from ltood.metrics.thresholds import Scores
from ltood.results import Results
from ltood.settings import recipe_of, training_settings

_OLD_FUSION = {"cosine_weight": 0.0, "by_class": False, "margin": 1.0}  # so that it is never averaged with today's


def upgraded_results(old: Any, scores: dict[str, Scores], config: dict[str, Any] | None) -> Results:
    """Format 1 results in today's shape. No figure changes, and `format` stays 1."""
    added = dict.fromkeys(("settings", "progress", "evidence", "by_class", "default_reason", "verdict"))
    results: Any = added | old
    results["data"] = {"format1_id": old["data"]["id"], "left_out": {}, "tested_on": "test"} | old["data"]
    entries = [dict(entry) for entry in (config or {}).get("detectors", []) if isinstance(entry, dict)]
    given = {entry.pop("label", None) or entry["name"]: entry for entry in entries}
    given = {label: {key: value for key, value in entry.items() if key != "name"} for label, entry in given.items()}
    for label, record in results["detectors"].items():
        record.setdefault("estimate", None)
        record.setdefault("given", (_OLD_FUSION if record["name"] == "fusion" else {}) | given.get(label, {}))
        record.setdefault("tuned", bool(config["tune"] if config else record["tuning"]))
        record["threshold"].setdefault("worst_classes", scores[label].worst_classes(record["threshold"]["value"]))
    cost = results["cost"]
    if cost["train_seconds"] and "precision" not in cost:  # only a measured cost had a precision
        cost["stated"] = True
    if config and "model" in config and results["settings"] is None:  # format 1's recipe also held GPU indices
        settings = training_settings(config, cost["devices"], cost.get("precision"))
        if settings.get("model.use_aux"):
            settings["data.aux"] = config["data"]["aux"]
        results |= {"settings": settings, "recipe": recipe_of(settings)}
    if old["data"]["identified_by"] == "labels and sizes":  # such a bank's id left out its head
        results["model_id"] = recipe_of({key: old[key] for key in ("model_id", "source", "accuracy")})
    return results
