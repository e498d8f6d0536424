"""Finished runs, sorted into those that can be compared."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ltood.errors import require
from ltood.evaluation import storage
from ltood.evaluation.results import device_hours
from ltood.evaluation.thresholds import Scores
from ltood.progress import note


@dataclass
class Run:
    folder: Path
    results: dict[str, Any]

    @cached_property
    def scores(self) -> dict[str, Scores]:
        return storage.load_scores(self.folder, self.results)

    @property
    def hardware(self) -> str | None:
        cost = self.results["cost"]
        return f"{cost['devices']} × {cost['device_name']}" if cost["train_seconds"] else None


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # the sample standard deviation over seeds, if there are several

    def show(self, digits: int = 2) -> str:
        return f"{self.mean:.{digits}f}" + ("" if self.deviation is None else f" ± {self.deviation:.{digits}f}")


@dataclass
class Model:
    """Runs that differ only in their seed: one row of a table."""

    label: str
    runs: list[Run]

    @property
    def hardware(self) -> str | None:
        return self.runs[0].hardware

    @property
    def detectors(self) -> list[str]:
        """Those that every seed has."""
        return [d for d in self.runs[0].results["detectors"] if all(d in r.results["detectors"] for r in self.runs)]

    def over_seeds(self, value: Callable[[dict[str, Any]], float | None]) -> Spread | None:
        values: list[Any] = [value(run.results) for run in self.runs]
        if None in values:
            return None
        return Spread(float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None)

    def at(self, *path: str) -> Spread | None:
        return self.over_seeds(lambda results: lookup(results, *path))

    @property
    def hours(self) -> Spread | None:
        return self.over_seeds(lambda results: device_hours(results["cost"]))


def lookup(record: Any, *path: str) -> Any:
    for key in path:
        record = record.get(key) if record else None
    return record


@dataclass
class Comparison:
    """Models that were evaluated on the same images."""

    data: dict[str, Any]
    models: list[Model]

    @property
    def detectors(self) -> list[str]:
        return list(dict.fromkeys(label for model in self.models for label in model.detectors))

    def by_hardware(self) -> dict[str, list[Model]]:
        """The models whose cost is known. Times compare only within one of these."""
        timed = defaultdict(list)
        for model in self.models:
            if model.hardware and model.hours:
                timed[model.hardware].append(model)
        return timed


def find_runs(paths: list[Path]) -> list[Run]:
    """Run folders, or folders of them. What `runs/*` catches besides is named and passed over."""
    runs = []
    for path in paths:
        require(path.exists(), f"{path} does not exist")
        path = path.parent if path.name == storage.RESULTS else path
        found = [path] if (path / storage.RESULTS).exists() else [f.parent for f in sorted(path.glob("*/results.json"))]
        if path.is_dir() and not found:
            note(f"Left out {path}: it has no {storage.RESULTS}, so it is not a finished run.")
        runs += [Run(folder, storage.read_results(folder)) for folder in found]
    require(runs, "None of these is a finished run")
    return runs


def compare(runs: list[Run]) -> list[Comparison]:
    grouped: dict[str, dict[Any, dict[str, Run]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        seeds = grouped[run.results["data"]["id"]][run.results["recipe"], run.hardware]
        # The same weights evaluated twice are one seed, not two that agree.
        same = seeds.setdefault(run.results["model_id"], run)
        if same is not run:
            fewer, seeds[run.results["model_id"]] = sorted((run, same), key=lambda r: len(r.results["detectors"]))
            note(f"Left out {fewer.folder}: another run has the same weights and settings.")
    comparisons = []
    for rows in grouped.values():
        models = [Model("", list(seeds.values())) for seeds in rows.values()]
        methods = Counter(model.runs[0].results["method"] for model in models)
        for model in models:
            results = model.runs[0].results
            model.label = results["method"] + (f" ({results['name']})" if methods[results["method"]] > 1 else "")
        comparisons.append(Comparison(models[0].runs[0].results["data"], models))
    return comparisons
