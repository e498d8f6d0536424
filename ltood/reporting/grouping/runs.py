"""Finished runs. Evaluations of the same weights on the same images are one run, with all their detectors."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ltood.errors import require
from ltood.metrics.thresholds import Scores
from ltood.provenance import Cost
from ltood.reporting.grouping import naming
from ltood.reporting.grouping.rows import MEAN, Part, Row, detector_rows
from ltood.results import Best, DetectorResults, Results, device_hours, les
from ltood.run.folder import RunFolder
from ltood.runtime.progress import note

SAME_FIGURE = 0.05  # two evaluations may differ by this many points through the rounding of another device


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One finished folder, under a name that no other folder in the report has."""

    name: str
    folder: RunFolder

    @property
    def results(self) -> Results:
        return self.folder.results


@dataclass(frozen=True, eq=False)
class Scored:
    """One detector of one evaluation."""

    evaluation: Evaluation
    label: str

    @property
    def record(self) -> DetectorResults:
        return self.evaluation.results["detectors"][self.label]

    @property
    def scores(self) -> Scores:
        return self.evaluation.folder.scores[self.label]

    @cached_property
    def rows(self) -> dict[Part, Row]:
        return detector_rows(self.record, self.scores, self.evaluation.results["data"]["ood_groups"])

    def repeats(self, other: "Scored") -> bool:
        ours, theirs = self.rows[MEAN].figures, other.rows[MEAN].figures
        agree = all(abs(ours.get(key, 0) - theirs.get(key, 0)) <= SAME_FIGURE for key in ("auroc", "id_rejected"))
        return agree and _threshold_settings(self) == _threshold_settings(other)


@dataclass(frozen=True, eq=False)
class Run:
    """One set of weights on one collection of images.

    Attributes:
        evaluations: The one that knows most about the training comes first, and speaks for the run.
        detectors: By names that mean the same settings in every run of the report.
    """

    evaluations: list[Evaluation]
    detectors: dict[str, Scored]

    @property
    def name(self) -> str:
        return self.evaluations[0].name

    @property
    def results(self) -> Results:
        return self.evaluations[0].results

    @property
    def default_detector(self) -> str:
        wanted = (self.evaluations[0], self.results["default_detector"])
        return next(name for name, scored in self.detectors.items() if (scored.evaluation, scored.label) == wanted)

    @property
    def cost(self) -> Cost:
        """A measured cost comes before a stated one, and that before none."""
        costs = [evaluation.results["cost"] for evaluation in self.evaluations]
        return min(
            costs, key=lambda cost: (device_hours(cost) is None, not cost["train_seconds"], cost.get("stated", False))
        )

    @property
    def hardware(self) -> str | None:
        cost = self.cost
        return f"{cost['devices']} × {cost['device_name'] or 'an unnamed device'}" if cost["train_seconds"] else None

    @property
    def uses_outliers(self) -> bool | None:
        """Whether it was trained with auxiliary outliers. None for a model that was trained elsewhere."""
        settings = self.results["settings"]
        return None if settings is None else "data.aux" in settings

    @property
    def best(self) -> Best | None:
        found = [best for evaluation in self.evaluations if (best := evaluation.results["best"])]
        return max(found, key=lambda best: best["auroc"], default=None)

    @property
    def best_auroc(self) -> float | None:
        return self.best["auroc"] if self.best else None

    @property
    def les(self) -> float | None:
        return les(self.best_auroc, self.cost)

    def figure(self, detector: str, part: Part, key: str) -> float | None:
        row = self.detectors[detector].rows.get(part) if detector in self.detectors else None
        return row.figures.get(key) if row else None


def find_folders(paths: Sequence[Path]) -> list[RunFolder]:
    """Run folders, or folders of them. A folder that is passed over is named."""
    found = []
    for path in paths:
        require(path.exists(), f"{path} does not exist")
        if path == RunFolder(path.parent).results_file:
            found.append(RunFolder(path.parent))
        elif path.is_dir():
            found += _finished_in(RunFolder(path))
    require(found, "None of these is a finished run")
    return found


def _finished_in(folder: RunFolder) -> list[RunFolder]:
    if folder.is_finished:
        return [folder]
    inner = _subfolders(folder)
    finished = [one for one in inner if one.is_finished]
    for one in inner if finished else [folder]:
        if one.is_finished:
            continue
        if any(deeper.is_finished for deeper in _subfolders(one)):
            note(f"Left out the runs inside {one}; name that folder to include them.")
        elif one is folder or one.config_file.exists():
            note(f"Left out {one}: it has no {one.results_file.name}, so it is not a finished run.")
    return finished


def _subfolders(folder: RunFolder) -> list[RunFolder]:
    return [RunFolder(path) for path in sorted(folder.path.glob("*/")) if path.is_dir()]


def named_evaluations(folders: Sequence[RunFolder]) -> list[Evaluation]:
    """A folder that is given twice counts once."""
    by_path = {folder.path.resolve(): folder for folder in folders}
    return list(map(Evaluation, naming.folder_names(list(by_path)), by_path.values()))


def merged_runs(evaluations: Sequence[Evaluation], data_ids: Sequence[str]) -> dict[str, list[Run]]:
    """The runs on each collection of images. `data_ids` says which one each evaluation is on."""
    by_weights = defaultdict(list)
    for evaluation, data_id in zip(evaluations, data_ids, strict=True):
        by_weights[data_id, evaluation.results["model_id"]].append(evaluation)
    families = [sorted(family, key=_knowledge, reverse=True) for family in by_weights.values()]
    by_family = [list(_detectors_of(family)) for family in families]
    everything = [scored for detectors in by_family for scored in detectors]
    names = dict(zip(everything, _detector_names(everything), strict=True))
    kept = [_without_repeats(detectors, names) for detectors in by_family]
    # AUROC does not depend on the threshold, so that enters a name only where one run holds several.
    doubled = {name for run in kept for name, count in Counter(names[one] for one in run).items() if count > 1}
    thresholds = [_threshold_settings(one) if names[one] in doubled else None for one in everything]
    names = dict(zip(everything, naming.with_differences(list(names.values()), thresholds), strict=True))
    runs = defaultdict(list)
    for (data_id, _), family, detectors in zip(by_weights, families, kept, strict=True):
        runs[data_id].append(Run(family, _by_name(detectors, names)))
    return runs


def _knowledge(evaluation: Evaluation) -> tuple[int, ...]:
    results = evaluation.results
    return results["settings"] is not None, results["progress"] is not None, results["format"]


def _detectors_of(family: Sequence[Evaluation]) -> Iterator[Scored]:
    return (Scored(evaluation, label) for evaluation in family for label in evaluation.results["detectors"])


def _detector_names(everything: Sequence[Scored]) -> list[naming.Name]:
    """Labels, with the settings that were given. A value that the fit derived is no setting."""
    params = defaultdict(list)
    for scored in everything:
        params[scored.label].append(scored.record["params"])
    settings = []
    for scored in everything:
        record = scored.record
        # A value that every namesake ran with tells nothing apart, even if only one of them spelled it out.
        given = {
            key: value
            for key, value in record["given"].items()
            if any(other.get(key) != value for other in params[scored.label])
        }
        settings.append({"": record["name"], **given, "tuned": "" if record["tuned"] else None})
    return naming.with_differences([(scored.label,) for scored in everything], settings)


def _threshold_settings(scored: Scored) -> dict[str, Any]:
    return {
        "keep": scored.record["threshold"]["keep"],
        "threshold from": scored.evaluation.results["calibration"]["on"],
    }


def _without_repeats(detectors: Sequence[Scored], names: dict[Scored, naming.Name]) -> list[Scored]:
    kept: list[Scored] = []
    for scored in detectors:
        if not any(names[earlier] == names[scored] and scored.repeats(earlier) for earlier in kept):
            kept.append(scored)
    return kept


def _by_name(detectors: Sequence[Scored], names: dict[Scored, naming.Name]) -> dict[str, Scored]:
    """Where equal settings gave other figures, the later ones are named by their folder."""
    by_name: dict[str, Scored] = {}
    for scored in detectors:
        name = names[scored]
        if naming.spell(name) in by_name:
            name += (f"in {scored.evaluation.name}",)
        by_name[naming.spell(name)] = scored
    return by_name
