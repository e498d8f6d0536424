"""Runs sorted into those that can be compared, and those into seeds of one training."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ltood.reporting.grouping import naming
from ltood.reporting.grouping.rows import MEAN, Part
from ltood.reporting.grouping.runs import Evaluation, Run, merged_runs, named_evaluations
from ltood.reporting.tables.sentences import stop_phrase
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
    """Finished runs that differ only in their seed, or one run that stopped early. Tables give it one line."""

    name: str
    runs: list[Run]

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def evaluations(self) -> list[Evaluation]:
        return [evaluation for run in self.runs for evaluation in run.evaluations]

    @property
    def detectors(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.detectors))

    def over_seeds(self, value: Callable[[Run], float | None]) -> Spread | None:
        values = [found for run in self.runs if (found := value(run)) is not None]
        if not values:
            return None
        deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return Spread(float(np.mean(values)), deviation, len(values), len(self.runs))

    def figure(self, detector: str, key: str, part: Part = MEAN) -> Spread | None:
        return self.over_seeds(lambda run: run.figure(detector, part, key))

    def accuracy(self, classes: str = "all") -> Spread | None:
        return self.over_seeds(lambda run: run.results["accuracy"][classes])

    @property
    def best_auroc(self) -> Spread | None:
        return self.over_seeds(lambda run: run.best_auroc)

    @property
    def les(self) -> Spread | None:
        return self.over_seeds(lambda run: run.les)

    @property
    def device_seconds(self) -> Spread | None:
        """None unless the whole cost is known."""
        return self.over_seeds(lambda run: 3600 * hours if (hours := device_hours(run.cost)) else None)


@dataclass(frozen=True)
class Comparison:
    """Everything that was evaluated on the same images."""

    data: DataRecord
    groups: list[SeedGroup]

    def by_hardware(self) -> dict[str, list[SeedGroup]]:
        """The groups whose whole cost is known. Times compare only within one of these."""
        timed = defaultdict(list)
        for group in self.groups:
            if group.first.hardware and group.device_seconds:
                timed[group.first.hardware].append(group)
        return timed


def compare(folders: Sequence[RunFolder]) -> list[Comparison]:
    """One comparison for each collection of images."""
    evaluations = named_evaluations(folders)
    described = [evaluation.results["data"] for evaluation in evaluations]
    # A run that began in format 1 has the old id as its own, and joins a newer run that was on the same images.
    successors = {data["format1_id"]: data["id"] for data in described if data["format1_id"] != data["id"]}
    data_ids = [successors.get(data["id"], data["id"]) for data in described]
    comparisons = []
    for data_id, runs in merged_runs(evaluations, data_ids).items():
        data = next(data for data in described if data["id"] == data_id)
        seeds = sorted(_seeds(runs), key=lambda group: not group[0].uses_outliers)  # as the paper groups them
        comparisons.append(Comparison(data, list(map(SeedGroup, _names(seeds), seeds))))
    return comparisons


def _training(run: Run) -> Hashable:
    return run.results["method"], run.results["recipe"], run.hardware, run.cost.get("stated", False)


def _recorded_epochs(run: Run) -> float | None:
    """How far a run came whose progress was not recorded, as in format 1."""
    if run.results["progress"] is not None:
        return None
    return max((point["epoch"] for point in run.results["history"] if "epoch" in point), default=None)


def _seeds(runs: Sequence[Run]) -> list[list[Run]]:
    """A run joins the others of its training unless it is shorter, or one of them already has its seed."""
    longest: dict[Hashable, float] = defaultdict(float)
    for run in runs:
        longest[_training(run)] = max(longest[_training(run)], _recorded_epochs(run) or 0)
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        key = _training(run)
        seed = run.results["seed"]
        is_short = stopped_early(run.results["progress"]) or _recorded_epochs(run) not in (None, longest[key])
        is_repeat = seed is not None and any(other.results["seed"] == seed for other in groups.get(key, []))
        groups.setdefault(run if is_short or is_repeat else key, []).append(run)
    return list(groups.values())


def _names(seeds: Sequence[list[Run]]) -> list[str]:
    """The method, then whatever it takes to tell the groups apart, the most telling first."""
    firsts = [runs[0] for runs in seeds]
    names: list[naming.Name] = [(run.results["method"],) for run in firsts]
    names = naming.with_differences(names, [run.results["settings"] for run in firsts])
    for place, run in enumerate(firsts):
        if stop := stop_phrase(run.results["progress"]):
            names[place] += (stop,)
    names = naming.with_differences(names, [{"on": run.hardware} for run in firsts])
    epochs = map(_recorded_epochs, firsts)
    names = naming.with_differences(names, [{"to epoch": epoch} if epoch else None for epoch in epochs])
    names = naming.with_differences(names, [{"": run.name} for run in firsts])
    spelled = [naming.spell(name) for name in names]
    uses = Counter(spelled)  # a user may have called a method just what another group is called here
    return [name if uses[name] == 1 else f"{name} in {run.name}" for name, run in zip(spelled, firsts, strict=True)]
