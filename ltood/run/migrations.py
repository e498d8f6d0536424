"""Reading the results and configs that earlier releases stored, in today's shape. No figure changes."""

from typing import Any

import numpy as np

from ltood.metrics.thresholds import Scores, group_names
from ltood.settings import Settings, recipe_of, training_settings

_OLD_FUSION = {"cosine_weight": 0.0, "by_class": False, "margin": 1.0}  # so that it is never averaged with today's


def upgraded_config(config: Settings) -> Settings:
    """Return a stored config with the options that its release lacked, set to what that release did."""
    if "stored_format" in config:
        return config
    stored_format = 2 if "plugin" in config else 1
    if stored_format == 1 and (optimizer := config.get("model", {}).get("init_args", {}).get("optimizer")):
        optimizer.setdefault("least_warmup_steps", 0)
    keep = None if config.get("keep") == 95 else config.get("keep")  # they spelled the default out
    return config | {"stored_format": stored_format, "keep": keep}


def from_format2(results: Any) -> None:
    """Add what format 2 worked out anew each time."""
    results["data"].setdefault("shot_groups", group_names(_shot_groups(np.array(results["data"]["class_counts"]))))
    results.pop("began_in_format", None)
    if (settings := results.get("settings")) and settings.get("model.mirror") is False:  # which is its default
        is_plain_recipe = results["recipe"].partition(",")[0] == recipe_of(settings)
        del settings["model.mirror"]
        results["recipe"] = recipe_of(settings) if is_plain_recipe else results["recipe"]


def _shot_groups(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return the groups as formats 1 and 2 drew them."""
    sizes = np.sort(counts[counts > 0])[::-1]
    largest, smallest = sizes[[0, -1]]
    is_imbalanced = largest >= 2 * smallest
    if len(sizes) > 100 and (not is_imbalanced or (largest > 100 and smallest < 20)):
        many, few = counts > 100, counts < 20
    else:
        many, few = counts > sizes[34 * len(sizes) // 100], counts < sizes[67 * len(sizes) // 100]
    if is_imbalanced:
        many, few = many | (counts == largest), few | (counts == smallest)
    return {"many": many, "medium": ~many & ~few, "few": few}


def from_format1(old: Any, scores: dict[str, Scores], config: Settings | None) -> Any:
    """Return results of format 1 with the keys that format 2 added."""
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
