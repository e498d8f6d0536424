"""Adding detectors, OOD sets or a cost to a finished run."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ltood.checkpoints.foreign.custom import Network
from ltood.data.classes.numbering import Numbering
from ltood.data.duplicates.roles import Sets, without_copies
from ltood.data.images import CORES
from ltood.data.splitting import format2
from ltood.data.splitting.make import Sources, aux_digests, make_splits, ood_groups
from ltood.detectors import ImageDetector, create_detector
from ltood.errors import InputError, require
from ltood.evaluation.calibration import calibrate
from ltood.evaluation.score import Scoring, ScoringOptions, code_of, predicted_by_set, score
from ltood.evaluation.scorer import DetectorConfig, Scorer
from ltood.evaluation.summary import best_of, verdict_of
from ltood.features.bank import BY_PIXELS, Bank, data_id
from ltood.features.bankfile import load_bank
from ltood.features.embedded import Embedded
from ltood.features.extractor import Extractor, extract, fingerprint_of
from ltood.metrics.by_detector import averaged, detector_metrics
from ltood.metrics.thresholds import Scores
from ltood.pipeline.finish import require_no_failure
from ltood.pipeline.proof import prove_detectors
from ltood.provenance import Cost
from ltood.reporting.publish import write_run_report
from ltood.results import FORMAT, DetectorResults, Results, les
from ltood.run.folder import RunFolder
from ltood.run.images import add_images, as_recorded
from ltood.run.lock import locked
from ltood.run.reopen import detector_of, model_of, require_its_code, sources_of
from ltood.run.write import write_bank, write_detectors
from ltood.runtime.inference import evaluating


@dataclass(frozen=True)
class Additions:
    """What to add, and what the run may need for it.

    Attributes:
        detectors: Each one's config, by its label.
        ood: Sources by name, as mappings with absolute paths.
        root: Where the run's own data lies, if it has moved.
        network: The user's own network that the run was evaluated with, if it was.
    """

    detectors: dict[str, DetectorConfig] = field(default_factory=dict)
    ood: dict[str, dict[str, Any]] = field(default_factory=dict)
    cost: Cost | None = None
    tune: bool | None = None
    root: Path | None = None
    network: Network | None = None

    def __bool__(self) -> bool:
        return bool(self.detectors or self.ood or self.cost)

    def lacking_in(self, folder: RunFolder) -> "Additions":
        """Return those that the run does not have yet. One that would replace an earlier figure is refused."""
        results = folder.results
        for label, config in self.detectors.items():
            if record := results["detectors"].get(label):
                detector = create_detector(**config)
                is_same = detector.config == create_detector(record["name"], **record["given"]).config
                is_same &= detector.name == record["name"] and record.get("code") in (None, code_of(detector))
                require(
                    is_same and self.tune in (None, record["tuned"]),
                    f"{folder} has {label} already, with other settings or code. Give this one a `label` of its own.",
                )
        for name, source in self.ood.items():
            is_taken = f"ood_{name}" in results["data"]["sizes"]
            require(
                not is_taken or results.get("added_ood", {}).get(name) == source,
                f"{folder} has an OOD set named {name} already. Give this one another name.",
            )
        has_cost = bool(results["cost"]["train_seconds"])
        require(
            not (self.cost and has_cost) or results["cost"] == self.cost, f"{folder} has a cost already, which stays."
        )
        return replace(
            self,
            detectors={label: config for label, config in self.detectors.items() if label not in results["detectors"]},
            ood={name: source for name, source in self.ood.items() if f"ood_{name}" not in results["data"]["sizes"]},
            cost=None if has_cost else self.cost,
        )


def _config_of(record: DetectorResults) -> DetectorConfig:
    return {"name": record["name"], **record["given"], **(record["tuning"]["chosen"] if record["tuning"] else {})}


def extend_run(path: Path, additions: Additions, device: torch.device) -> str:
    """Add what a run lacks, draw its report again, and return a sentence on what was added."""
    with locked(folder := RunFolder(path)):
        lacking = additions.lacking_in(folder)
        results = Extension(folder, lacking, device, workers=min(CORES, 16)).run() if lacking else folder.results
        write_run_report(folder)  # also where a kill has left the old one
    if results.get("failed", {}).keys() & lacking.detectors.keys():
        require_no_failure(folder)
    return f"{folder}: added {', '.join(_described(lacking, results))}." if lacking else f"{folder} has all of these."


def _described(additions: Additions, results: Results) -> Iterator[str]:
    for label in additions.detectors:
        if label in results["skipped"]:
            yield f"no {label} ({results['skipped'][label]})"
        else:
            mean = results["detectors"][label]["mean"]
            yield f"{label} (mean AUROC {mean['auroc']:.2f})" if mean else label
    for name in additions.ood:
        size, copies = results["data"]["sizes"][f"ood_{name}"], results["data"]["left_out"].get(f"ood_{name}", {})
        left_out = f"; {sum(copies.values()):,} copies of other sets' images are left out" if copies else ""
        yield f"the OOD set {name} ({size:,} images{left_out})"
    if additions.cost:
        yield "the cost"


class Extension:
    """One run's extension. Its files only gain content, and `results.json` goes last, so a kill leaves the old run."""

    def __init__(self, folder: RunFolder, additions: Additions, device: torch.device, workers: int = 0) -> None:
        self.folder = folder
        self.additions = additions
        self.device = device
        self.workers = workers
        self.old = folder.results
        self.config = folder.read_config() or {}

    def run(self) -> Results:
        results = copy.deepcopy(self.old)
        if self.additions.detectors or self.additions.ood:
            self._add_figures(results)
        results["cost"] = self.additions.cost or results["cost"]
        best = results["best"] = best_of(results["detectors"], results.get("failed", {}))
        results["les"] = les(best["auroc"] if best else None, results["cost"])
        results["format"] = FORMAT
        self.folder.write_results(results)
        return results

    def _add_figures(self, results: Results) -> None:
        additions, scores = self.additions, dict(self.folder.scores)
        runs_network = any(isinstance(create_detector(**c), ImageDetector) for c in additions.detectors.values())
        kept = None if runs_network else self._kept_bank()
        extractor = self.extractor if additions.ood or kept is None else None
        with evaluating(extractor.model if extractor else torch.nn.Identity(), self.device):
            bank = self._with_sets(kept or self._extracted_bank(), additions.ood)
            scorer = Scorer(bank.train, bank.weight, bank.bias, extractor, self.device)
            if additions.ood:
                scores = self._on_new_sets(bank, scorer, results)
            scoring = self._new_detectors(bank, scorer, results)
        scored = scoring.scored if scoring else {}
        results["verdict"] = verdict_of(results["detectors"])
        if additions.ood:
            self._record_sets(bank, results)
            add_images(self.folder, bank, [f"ood_{name}" for name in additions.ood])
        if additions.ood or kept is None:
            write_bank(self.folder, bank, True if self.folder.bank_file.exists() else self.config.get("save_features"))
        write_detectors(self.folder, scored)
        self.folder.write_scores(scores | {label: one.scores for label, one in scored.items()})
        if scoring:
            prove_detectors(self.folder.with_results(results), scoring, bank, scorer)

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor(model_of(self.folder, self.additions.network).to(self.device), self.workers)

    def _kept_bank(self) -> Bank | None:
        """Return the run's own features, if it has them and they will do."""
        file = self.folder.bank_file
        if not file.exists() and self.config.get("features"):
            file = Path(self.config["features"]).expanduser()
        if not file.exists():
            return None
        bank = load_bank(file)
        if self.additions.ood and bank.has_feature_digests and self.folder.model_file.exists():
            return None  # it cannot tell whether a new set holds copies
        sets = next(iter(self.old["detectors"].values()))["sets"]  # a killed extension may have left more in it
        self._require_same_sets(bank, {key: {value} for key, value in bank.fingerprints.items()})
        is_its_own = bank.model_id == self.old["model_id"] or self.old["data"]["id"] == self.old["data"]["format1_id"]
        require(is_its_own, f"{file} does not hold the features that {self.folder} was evaluated on")
        ood, fingerprints = {name: bank.ood[name] for name in sets}, self.old["data"]["fingerprints"]
        return replace(bank, ood=ood, fingerprints=fingerprints, model_id=self.old["model_id"])

    def _extracted_bank(self) -> Bank:
        """Embed the images that the run recorded."""
        request = self.extractor.model.data_request()
        bank = extract(self.extractor, make_splits(sources_of(self.folder, self.additions.root), request))
        assert bank is not None
        bank = self._with_sets(bank, self.old.get("added_ood", {}))
        if self.folder.images_file.exists():
            bank = as_recorded(self.folder, bank)
        elif bank.folds is not None:  # a run of format 2
            train = bank.train
            bank = replace(bank, folds=format2.assign_folds(train.features.numpy(), train.labels, train.groups))
        found = {
            key: {fingerprint_of(embedded), embedded.images.fingerprint()}  # the latter is format 1's
            for key, embedded in bank.ranked_sets().items()
            if embedded.images
        }
        self._require_same_sets(bank, found)
        return replace(bank, fingerprints=self.old["data"]["fingerprints"], format1_id=self.old["data"]["format1_id"])

    def _require_same_sets(self, bank: Bank, found: dict[str, set[str]]) -> None:
        """Refuse a bank whose sets, each known by some fingerprints, are not the run's."""
        for key, fingerprint in self.old["data"]["fingerprints"].items():
            has_new_copies = bank.left_out.get(key) != self.old["data"]["left_out"].get(key)
            cause = "counted copies of other sets' images in" if has_new_copies else "was evaluated on other images as"
            require(
                fingerprint in found.get(key, ()),
                f"{self.folder} {cause} {key}. Evaluate its model into a new folder, and extend that.",
            )

    def _with_sets(self, bank: Bank, sources: dict[str, dict[str, Any]]) -> Bank:
        """Embed more OOD sets. Whatever they share with the run's other sets is left out of them."""
        if not sources:
            return bank
        require(
            bank.identified_by == BY_PIXELS, f"{self.folder} comes from features, so it has no model for new images"
        )
        new = {name: self._embedded(bank, name, source) for name, source in sources.items()}
        spent = {f"ood_val_{name}": embedded.digests for name, embedded in bank.ood_val.items()}
        spent |= aux_digests(bank.provenance.trained_outliers)
        cleaned = without_copies(Sets(train=bank.train, test=bank.test, val=bank.val, ood=new), spent)
        for (name, own), (other, earlier) in itertools.product(cleaned.ood.items(), bank.ood.items()):
            require(
                fingerprint_of(own) != fingerprint_of(earlier),
                f"data.ood.{name} has the images of the set {other}, which would then count twice in {self.folder}",
            )
        return replace(
            bank,
            ood=bank.ood | cleaned.ood,
            ood_groups=bank.ood_groups | ood_groups(sources),
            left_out=bank.left_out | {key: value for key, value in cleaned.left_out.items() if key.startswith("ood_")},
            fingerprints=bank.fingerprints | {f"ood_{k}": fingerprint_of(v) for k, v in cleaned.ood.items()},
            format1_id=None,
        )

    def _embedded(self, bank: Bank, name: str, source: dict[str, Any]) -> Embedded:
        option, model = f"data.ood.{name}", self.extractor.model
        sources = Sources(self.additions.root or Path(self.config.get("data", {}).get("root", ".")), {})
        images = sources.outliers(source, option, None)
        if images.keeps_id:  # SC-OOD's labels are in the numbering of the training source
            train = sources_of(self.folder, self.additions.root).training_source()
            numbering = Numbering(train, None, bank.num_classes, model.provenance.classes)
            images = sources.outliers(source, option, numbering)
        embedded = self.extractor.embed(replace(images, bits=model.preprocessing.bits))
        assert embedded is not None
        return embedded

    def _on_new_sets(self, bank: Bank, scorer: Scorer, results: Results) -> dict[str, Scores]:
        """Return the earlier detectors' scores, with those of the new sets. Their records gain those figures."""
        configs = {label: _config_of(record) for label, record in results["detectors"].items()}
        calibration = calibrate(bank, scorer, {} if bank.test else configs)
        found = {}
        for label, record in results["detectors"].items():
            is_saved = self.folder.detector_file(label).exists()
            detector = detector_of(self.folder, label) if is_saved else scorer.fit(configs[label])
            require_its_code(self.folder, label, detector)
            detector.to(self.device if isinstance(detector, ImageDetector) else scorer.device)
            new = self.additions.ood
            added = {name: calibration.scores(scorer, label, detector, f"ood_{name}", bank.ood[name]) for name in new}
            old = self.folder.scores[label]
            labels = {name: embedded.labels for name, embedded in bank.ood.items()}
            found[label] = replace(old, ood=old.ood | added, ood_labels=labels)
            has_oscr = all("oscr" in row for row in record["sets"].values())  # format 1 had none
            by_set = predicted_by_set(bank, calibration.predicted) if has_oscr else None
            figures = detector_metrics(found[label], bank.ood_groups, record["threshold"]["keep"], by_set)
            record.update(figures | averaged(figures["sets"] | record["sets"], bank.ood_groups))  # type: ignore[typeddict-item]
        return found

    def _new_detectors(self, bank: Bank, scorer: Scorer, results: Results) -> Scoring | None:
        if not self.additions.detectors:
            return None
        first = next(iter(self.old["detectors"].values()))
        old = next(iter(self.folder.scores.values()))
        tune = first["tuned"] if self.additions.tune is None else self.additions.tune
        try:
            options = ScoringOptions(self.additions.detectors, tune)
            scoring = score(bank, options, scorer, first["threshold"]["keep"], like=old)
        except InputError as error:
            raise InputError(f"{self.folder}: {error}") from error
        calibration = scoring.calibration
        require(
            np.array_equal(calibration.tested.labels, old.labels)
            and calibration.sets_threshold.sum() == len(old.calibration),
            f"The known images of {self.folder} are no longer as it used them. Evaluate its model into a new folder.",
        )
        results["detectors"] |= {label: one.record for label, one in scoring.scored.items()}
        tried = self.additions.detectors
        results["skipped"] = {k: v for k, v in results["skipped"].items() if k not in tried} | scoring.skipped
        results["failed"] = {k: v for k, v in results.get("failed", {}).items() if k not in tried} | scoring.failed
        return scoring

    def _record_sets(self, bank: Bank, results: Results) -> None:
        data = results["data"]
        has_old_id = data["id"] == data["format1_id"]
        data["sizes"] |= {f"ood_{name}": len(bank.ood[name]) for name in self.additions.ood}
        data["fingerprints"] = bank.fingerprints
        if data["format1_id"]:  # so that runs of all formats that gain the same sets still compare
            added = {f"ood_{name}": bank.fingerprints[f"ood_{name}"] for name in self.additions.ood}
            data["format1_id"] = data_id({"train": data["format1_id"], **added})
        data["id"] = (has_old_id and data["format1_id"]) or data_id(bank.fingerprints)
        data["left_out"] = data["left_out"] | bank.left_out
        data["ood_groups"] = bank.ood_groups
        results["added_ood"] = results.get("added_ood", {}) | self.additions.ood
