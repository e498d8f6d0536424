"""Runs sorted into those that can be compared, and those into seeds of one training."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ltood.errors import require
from ltood.provenance import Progress
from ltood.reporting.grouping import naming
from ltood.reporting.grouping.presentation import COLUMNS, DEFAULT, OWN, Presentation, require_known
from ltood.reporting.grouping.runs import MEAN, EvaluatedModel, Part, evaluated_models, name_detectors
from ltood.results import DataRecord, device_hours, stopped_early
from ltood.run.folder import RunFolder


class Spread(NamedTuple):
    """A figure over seeds."""

    mean: float
    deviation: float | None  # the sample standard deviation, if several seeds have the figure
    seeds: int  # how many have it
    all_seeds: int


@dataclass(frozen=True, eq=False)
class SeedGroup:
    """Models that differ only in their seed, or one that stopped early. Tables give the group one line."""

    name: str
    models: list[EvaluatedModel]

    @property
    def first(self) -> EvaluatedModel:
        return self.models[0]

    @property
    def detectors(self) -> list[str]:
        return list(dict.fromkeys(name for model in self.models for name in model.detectors))

    def over_seeds(self, value: Callable[[EvaluatedModel], float | None]) -> Spread | None:
        values = [found for model in self.models if (found := value(model)) is not None]
        if not values:
            return None
        deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return Spread(float(np.mean(values)), deviation, len(values), len(self.models))

    def figure(self, detector: str, key: str, part: Part = MEAN) -> Spread | None:
        return self.over_seeds(lambda model: model.figure(detector, key, part))

    def accuracy(self, classes: str = "all") -> Spread | None:
        return self.over_seeds(lambda model: model.results["accuracy"][classes])

    def shifted_accuracy(self, name: str) -> Spread | None:
        return self.over_seeds(lambda model: model.shifted.get(name))

    def scored_by(self, score: str) -> dict[EvaluatedModel, str]:
        """Return the detector that `score` stands for in each seed. One with other settings or code is left out."""
        found = {model: name for model in self.models if (name := model.detector_for(score))}
        by_label: dict[str, str] = {score: score} if score in found.values() else {}
        return {
            one: name for one, name in found.items() if by_label.setdefault(one.detectors[name].label, name) == name
        }

    def auroc(self, score: str | None) -> Spread | None:
        """Return the mean AUROC of `score`, or without one that of the best of the paper's six."""
        if score is None:
            return self.over_seeds(lambda model: model.best["auroc"] if model.best else None)
        detectors = self.scored_by(score)
        return self.over_seeds(lambda model: model.figure(detectors.get(model), "auroc"))

    @property
    def les(self) -> Spread | None:
        return self.over_seeds(lambda model: model.les)

    @property
    def device_seconds(self) -> Spread | None:
        """The cost, or None unless all of it is known."""
        return self.over_seeds(lambda model: 3600 * hours if (hours := device_hours(model.cost)) else None)


@dataclass(frozen=True)
class Comparison:
    """Everything that was evaluated on the same images, under a name that no other collection of images has."""

    name: str
    data: DataRecord
    groups: list[SeedGroup]
    shown: Presentation = field(default_factory=Presentation)
    baseline: SeedGroup | None = None

    def by_hardware(self) -> dict[str, list[SeedGroup]]:
        """Return the groups whose whole cost is known, by their hardware. Times compare only within one kind."""
        timed = defaultdict(list)
        for group in self.groups:
            if group.first.hardware and group.device_seconds:
                timed[group.first.hardware].append(group)
        return timed


def compare(folders: Sequence[RunFolder]) -> list[Comparison]:
    """Return one comparison for each collection of images. A folder that is given twice counts once."""
    by_path = {folder.path.resolve(): folder for folder in folders}
    described = [folder.results["data"] for folder in by_path.values()]
    # A run that began in format 1 has the old id as its own, and joins a newer run that was on the same images.
    successors = {data["format1_id"]: data["id"] for data in described if data["format1_id"] != data["id"]}
    by_data: dict[str, dict[str, RunFolder]] = defaultdict(dict)
    for name, folder, data in zip(naming.folder_names(list(by_path)), by_path.values(), described, strict=True):
        by_data[successors.get(data["id"], data["id"])][name] = folder
    detector_names = name_detectors(by_path.values())
    records = [next(data for data in described if data["id"] == data_id) for data_id in by_data]
    names = naming.with_differences(
        [(one["name"],) for one in records], [{"imbalance": imbalance(one)} for one in records]
    )
    names = naming.with_differences(names, [{"data": one["id"]} for one in records])
    comparisons = []
    for data_name, data, named in zip(map(naming.spell, names), records, by_data.values(), strict=True):
        seeds = _seeds(list(evaluated_models(named, detector_names)))
        seeds.sort(key=lambda models: not models[0].uses_outliers)  # as the HPM paper orders them
        comparisons.append(Comparison(data_name, data, list(map(SeedGroup, _names(seeds), seeds))))
    return comparisons


def presented(comparisons: Sequence[Comparison], shown: Presentation) -> list[Comparison]:
    """Order and rename the rows as the user chose. Refuse a name that stands for nothing in these runs."""
    groups = [group for comparison in comparisons for group in comparison.groups]
    rows = [name for group in groups for name in (group.name, group.first.results["method"])]
    entries = [pair for group in groups for model in group.models for pair in model.detectors.items()]
    detectors = [name for own, entry in entries for name in (own, entry.label)]
    sets = [part.name for _, entry in entries for part in entry.rows if part.kind in ("sets", "ood_groups")]
    others = [
        *sets,
        *(one.data["name"] for one in comparisons),
        *(name for one in groups for name in one.first.shifted),
    ]
    require_known("score", [shown.score], [OWN, DEFAULT, *detectors])
    require_known("row", [*shown.order, shown.baseline], rows)
    require_known("name to replace", shown.names, rows + detectors + others)
    require_known("column", shown.columns, [*COLUMNS, *sets])
    return [_presented(comparison, shown) for comparison in comparisons]


def _presented(comparison: Comparison, shown: Presentation) -> Comparison:
    def called(name: str | None) -> list[SeedGroup]:
        exact = [group for group in comparison.groups if group.name == name]
        return exact or [group for group in comparison.groups if group.first.results["method"] == name]

    ordered = [*(group for name in shown.order for group in called(name)), *comparison.groups]
    renamed = {group: replace(group, name=shown.display(group.name)) for group in ordered}
    [(name, uses)] = Counter(group.name for group in renamed.values()).most_common(1)
    require(uses == 1, f"--names would call several rows '{name}'")
    baselines = called(shown.baseline)
    require(len(baselines) < 2, f"--baseline is one row. Choose among: {'; '.join(one.name for one in baselines)}")
    baseline = renamed[baselines[0]] if baselines else None
    return Comparison(shown.display(comparison.name), comparison.data, list(renamed.values()), shown, baseline)


def imbalance(data: DataRecord) -> str:
    """Write the size of the largest class over that of the smallest."""
    counts = [count for count in data["class_counts"] if count]
    return f"{round(max(counts) / min(counts), 1):g}"


def stop_phrase(progress: Progress | None) -> str | None:
    """Say where a training stopped, if it stopped early."""
    if not progress or not stopped_early(progress):
        return None
    planned = f" of {progress['planned_steps']:,}" if progress["planned_steps"] else ""
    return f"stopped early at step {progress['steps']:,}{planned}"


def _training(model: EvaluatedModel) -> Hashable:
    results = model.results
    code = (results["settings"] or {}).get("plugin.code")
    return results["method"], results["recipe"], str(code), model.hardware, model.cost.get("stated", False)


def _recorded_epochs(model: EvaluatedModel) -> float | None:
    """Return how far a training came whose progress was not recorded, as in format 1."""
    if model.results["progress"] is not None:
        return None
    return max((point["epoch"] for point in model.results["history"] if "epoch" in point), default=None)


def _seeds(models: Sequence[EvaluatedModel]) -> list[list[EvaluatedModel]]:
    """Group the models by their training. One that is shorter, or repeats another's seed, stands alone."""
    longest: dict[Hashable, float] = defaultdict(float)
    for model in models:
        longest[_training(model)] = max(longest[_training(model)], _recorded_epochs(model) or 0)
    groups: dict[Hashable, list[EvaluatedModel]] = {}
    for model in models:
        key = _training(model)
        seed = model.results["seed"]
        is_short = stopped_early(model.results["progress"]) or _recorded_epochs(model) not in (None, longest[key])
        is_repeat = seed is not None and any(other.results["seed"] == seed for other in groups.get(key, []))
        groups.setdefault(model if is_short or is_repeat else key, []).append(model)
    return list(groups.values())


def _names(seeds: Sequence[list[EvaluatedModel]]) -> list[str]:
    """Name each group by its method, and then by whatever tells it from the others, the most telling first."""
    firsts = [models[0] for models in seeds]
    names: list[naming.Name] = [(model.results["method"],) for model in firsts]
    names = naming.with_differences(names, [model.results["settings"] for model in firsts])
    for place, model in enumerate(firsts):
        if stop := stop_phrase(model.results["progress"]):
            names[place] += (stop,)
    names = naming.with_differences(names, [{"on": model.hardware} for model in firsts])
    epochs = map(_recorded_epochs, firsts)
    names = naming.with_differences(names, [{"to epoch": epoch} if epoch else None for epoch in epochs])
    names = naming.with_differences(names, [{"": model.name} for model in firsts])
    spelled = [naming.spell(name) for name in names]
    uses = Counter(spelled)  # a user may have called a method just what another group is called here
    return [name if uses[name] == 1 else f"{name} in {one.name}" for name, one in zip(spelled, firsts, strict=True)]
