"""Finished runs as a report reads them: one model for each set of weights, with a row for each of its figures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from ltood.errors import require
from ltood.metrics.thresholds import Scores
from ltood.provenance import Cost
from ltood.reporting.grouping import naming
from ltood.reporting.grouping.presentation import DEFAULT, OWN
from ltood.results import PAPER_SIX, Best, DetectorResults, Results, device_hours, les
from ltood.run.folder import RunFolder
from ltood.runtime.progress import note

METRICS = ("auroc", "fpr95", "fpr95_id", "aupr_in", "aupr_out")
SAME_FIGURE = 0.05  # two evaluations may differ by this many points through the rounding of another device


class Part(NamedTuple):
    """Which images a row is about: all, one group of OOD sets, one OOD set, or one group of ID classes.

    With shifted images on the known side, the name is `mean`, `ood_groups/NAME` or `sets/NAME`.
    """

    kind: Literal["mean", "ood_groups", "sets", "shots", "full_spectrum"]
    name: str


MEAN = Part("mean", "mean")


class Row(NamedTuple):
    """One detector on one part of the images. A figure that is not known has no key."""

    id_images: int
    ood_images: int
    figures: dict[str, float]


@dataclass(frozen=True)
class DetectorEntry:
    """One detector's entry in one folder's results."""

    folder: RunFolder
    label: str

    @property
    def record(self) -> DetectorResults:
        return self.folder.results["detectors"][self.label]

    @property
    def scores(self) -> Scores:
        return self.folder.scores[self.label]

    @cached_property
    def rows(self) -> dict[Part, Row]:
        """The figures that every view draws from. The row `MEAN` also holds the threshold's rates and the estimate."""
        record, scores, point = self.record, self.scores, self.record["threshold"]
        outliers = {name: len(values) for name, values in scores.outliers().items()}
        overall = {
            **(record["mean"] or {}),
            "aurc": record.get("aurc"),
            "keep": point["keep"],
            "id_rejected": point["id_rejected"]["all"],
            "worst_class_rejected": max((worst["rejected"] for worst in point["worst_classes"]), default=0.0),
            "accepted_error": point.get("error"),
            "ood_recall": point["ood_recall"]["mean"],
            "estimate/ood_recall": point.get("estimated_recall"),
            **{f"estimate/{key}": value for key, value in (record["estimate"] or {}).items()},
        }
        rows = {MEAN: _row(len(scores.test), sum(outliers.values()), overall)}
        for name, metrics in record["sets"].items():
            known = len(scores.test) + len(scores.ood[name]) - outliers[name]  # SC-OOD counts some of a set as ID
            figures = {**metrics, "ood_recall": point["ood_recall"]["sets"][name]}
            rows[Part("sets", name)] = _row(known, outliers[name], figures)
        group_of = self.folder.results["data"]["ood_groups"]
        for name, metrics in record["ood_groups"].items():
            images = sum(count for member, count in outliers.items() if group_of.get(member) == name)
            rows[Part("ood_groups", name)] = _row(len(scores.test), images, metrics)
        for name, classes in scores.groups.items():
            if shot := record["shots"].get(name):
                rows[Part("shots", name)] = _row(int(classes[scores.labels].sum()), sum(outliers.values()), shot)
        if full := record.get("full_spectrum"):
            shifted = {Part("sets", name): one for name, one in full["sets"].items()}
            shifted |= {Part("ood_groups", name): one for name, one in full["ood_groups"].items()}
            for part, found in (shifted | {MEAN: full["mean"] or {}}).items():
                name = "mean" if part == MEAN else "/".join(part)
                rows[Part("full_spectrum", name)] = _row(rows[part].id_images, rows[part].ood_images, found)
        return rows

    def agrees_with(self, other: "DetectorEntry") -> bool:
        ours, theirs = self.rows[MEAN].figures, other.rows[MEAN].figures
        return all(abs(ours.get(key, 0) - theirs.get(key, 0)) <= SAME_FIGURE for key in ("auroc", "id_rejected"))


def _row(id_images: int, ood_images: int, figures: Mapping[str, object]) -> Row:
    return Row(id_images, ood_images, {key: value for key, value in figures.items() if isinstance(value, int | float)})


@dataclass(frozen=True, eq=False)
class EvaluatedModel:
    """One set of weights on one collection of images, however often it was evaluated there.

    Attributes:
        folders: By their names in the report. The first knows most about the training, and speaks for the model.
        detectors: By names that mean the same settings throughout the report.
    """

    folders: dict[str, RunFolder]
    detectors: dict[str, DetectorEntry]

    @property
    def name(self) -> str:
        return next(iter(self.folders))

    @property
    def results(self) -> Results:
        return self.folders[self.name].results

    @property
    def default_detector(self) -> str:
        return next(name for name, entry in self.detectors.items() if entry.label == self.results["default_detector"])

    @property
    def default(self) -> DetectorEntry:
        return self.detectors[self.default_detector]

    @property
    def cost(self) -> Cost:
        """A measured cost if there is one, and else a stated one."""
        costs = [folder.results["cost"] for folder in self.folders.values()]
        return min(
            costs, key=lambda cost: (not device_hours(cost), not cost["train_seconds"], bool(cost.get("stated")))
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
    def shifted(self) -> dict[str, float]:
        """The accuracy on each set of shifted images."""
        return {name: value for name, value in self.results.get("shifted", {}).items() if value is not None}

    @property
    def failed(self) -> set[str]:
        """The labels of the detectors that crashed, and that no other evaluation of these weights made up for."""
        crashed = {label for folder in self.folders.values() for label in folder.results.get("failed", {})}
        return crashed - {entry.label for entry in self.detectors.values()}

    @property
    def best(self) -> Best | None:
        """The best of the paper's six scores. It is not known if one of them crashed."""
        found = [best for folder in self.folders.values() if (best := folder.results["best"])]
        return max(found, key=lambda best: best["auroc"]) if found and self.failed.isdisjoint(PAPER_SIX) else None

    @property
    def best_among(self) -> frozenset[str]:
        """Those of the paper's six scores that it has. The best of fewer is no match for the best of all."""
        return frozenset(PAPER_SIX).intersection(entry.label for entry in self.detectors.values())

    @property
    def les(self) -> float | None:
        return les(self.best["auroc"], self.cost) if self.best else None

    def detector_for(self, score: str) -> str | None:
        """Return the name of the detector that `own`, `default` or a name stands for, if the model has it."""
        if score == OWN:
            score = self.results["own_detector"] or DEFAULT
        if score == DEFAULT:
            return self.default_detector
        if score in self.detectors:
            return score
        return next((name for name, entry in self.detectors.items() if entry.label == score), None)

    def figure(self, detector: str | None, key: str, part: Part = MEAN) -> float | None:
        row = self.detectors[detector].rows.get(part) if detector in self.detectors else None
        return row.figures.get(key) if row else None


def find_folders(paths: Sequence[Path]) -> list[RunFolder]:
    """Return the finished runs among run folders, or folders of them, and name each one that is left out."""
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


def evaluated_models(
    folders: Mapping[str, RunFolder], detector_names: Mapping[DetectorEntry, naming.Name]
) -> Iterator[EvaluatedModel]:
    """Join the folders that hold the same weights, so that they never count as seeds. All are on the same images."""
    by_weights = defaultdict(list)
    for name, folder in folders.items():
        by_weights[folder.results["model_id"]].append(name)
    for names in by_weights.values():
        names.sort(key=lambda name: _metadata_rank(folders[name].results), reverse=True)
        detectors: dict[str, DetectorEntry] = {}
        for name in names:
            for label in folders[name].results["detectors"]:
                entry = DetectorEntry(folders[name], label)
                _add(detectors, detector_names[entry], entry, name)
        yield EvaluatedModel({name: folders[name] for name in names}, detectors)


def _metadata_rank(results: Results) -> tuple[int, ...]:
    return results["settings"] is not None, results["progress"] is not None, results["format"]


def name_detectors(folders: Iterable[RunFolder]) -> dict[DetectorEntry, naming.Name]:
    """Name each entry by its label, and by the code and the given parameters in which its namesakes differ."""
    entries = [DetectorEntry(folder, label) for folder in folders for label in folder.results["detectors"]]
    params = defaultdict(list)
    for entry in entries:
        params[entry.label].append(entry.record["params"])
    settings = []
    for entry in entries:
        record = entry.record
        # A value that every namesake ran with tells nothing apart, even if only one of them spelled it out.
        given = {k: v for k, v in record["given"].items() if any(other.get(k) != v for other in params[entry.label])}
        tuned = "" if record["tuned"] else None
        settings.append({"": record["name"], **given, "tuned": tuned, "code": record.get("code")})
    return dict(zip(entries, naming.with_differences([(entry.label,) for entry in entries], settings), strict=True))


def _add(detectors: dict[str, DetectorEntry], name: naming.Name, entry: DetectorEntry, folder: str) -> None:
    """Add an entry, unless it only repeats a namesake. One with another `keep` or other figures says so in its name."""
    keep = entry.record["threshold"]["keep"]
    if detectors.setdefault(naming.spell(name), entry).record["threshold"]["keep"] != keep:
        name += (f"keep {keep:g}",)
    if not detectors.setdefault(naming.spell(name), entry).agrees_with(entry):
        detectors[naming.spell((*name, f"in {folder}"))] = entry
