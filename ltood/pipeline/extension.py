"""Adding detectors, OOD sets or a cost to a finished run."""

import copy
import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ltood.data.classes.numbering import Numbering
from ltood.data.duplicates.roles import Sets, without_copies
from ltood.data.module import LongTailData, outliers_from
from ltood.data.sources.source import Source, open_source
from ltood.detectors import Detector, ImageDetector, create_detector
from ltood.errors import InputError, require
from ltood.evaluation.crossval import CrossValidation
from ltood.evaluation.protocol import predictions
from ltood.evaluation.score import Options, Scored, predicted_by_set, score
from ltood.evaluation.scorer import Config, Scorer
from ltood.evaluation.summary import best_of, verdict_of
from ltood.features.bank import BY_PIXELS, Bank, data_id
from ltood.features.bankfile import load_bank
from ltood.features.embedded import Embedded
from ltood.features.extract import extract, fingerprint_of, trained_outliers
from ltood.features.network import Network
from ltood.metrics.by_detector import averaged, detector_metrics
from ltood.metrics.thresholds import Scores
from ltood.pipeline.finish import network_of
from ltood.provenance import Cost
from ltood.results import FORMAT, DetectorResults, Results, began_in_format1, les
from ltood.run.folder import RunFolder
from ltood.run.reopen import detector_of, model_of
from ltood.run.revisit import data_config_of, splits_of
from ltood.run.write import write_bank, write_detectors
from ltood.runtime.inference import evaluating


@dataclass(frozen=True)
class Additions:
    """What to add, and what the run may need for it.

    Attributes:
        detectors: Each one's config, by its label.
        ood: Sources by name, as mappings with absolute paths.
        root: Where the run's own data lies, if it has moved.
        network: The `FILE.py:NAME` that the run was evaluated with, if it was.
    """

    detectors: dict[str, Config] = field(default_factory=dict)
    ood: dict[str, dict[str, Any]] = field(default_factory=dict)
    cost: Cost | None = None
    tune: bool | None = None
    root: Path | None = None
    network: str | None = None

    def __bool__(self) -> bool:
        return bool(self.detectors or self.ood or self.cost)

    def lacking_in(self, folder: RunFolder) -> "Additions":
        """Those that the run does not have yet. One that would replace an earlier figure is refused."""
        results = folder.results
        for label, config in self.detectors.items():
            if record := results["detectors"].get(label):
                require(
                    {"name": record["name"], **record["given"]} == config and self.tune in (None, record["tuned"]),
                    f"{folder} has {label} already, with other settings. Give this one a `label` of its own.",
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


def _config_of(record: DetectorResults) -> Config:
    return {"name": record["name"], **record["given"], **(record["tuning"]["chosen"] if record["tuning"] else {})}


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
        best = results["best"] = best_of(results["detectors"])
        results["les"] = les(best["auroc"] if best else None, results["cost"])
        if began_in_format1(self.old):
            results["format"], results["began_in_format"] = FORMAT, 1
        self.folder.write_results(results)
        return results

    def _add_figures(self, results: Results) -> None:
        additions, scores = self.additions, dict(self.folder.scores)
        earlier = {label: self._saved(label) for label in scores} if additions.ood else {}
        runs_network = any(isinstance(create_detector(**c), ImageDetector) for c in additions.detectors.values())
        kept = None if runs_network else self._kept_bank()
        network = self.network if additions.ood or kept is None else None
        with evaluating(network.model if network else torch.nn.Identity(), self.device):
            bank = self._with_sets(kept or self._extracted_bank(), additions.ood)
            scorer = Scorer(bank.train, bank.weight, bank.bias, network, self.device)
            if additions.ood:
                scores = self._on_new_sets(earlier, bank, scorer, results)
            scored = self._new_detectors(bank, scorer, results)
        results["verdict"] = verdict_of(results["detectors"])
        if additions.ood:
            self._record_sets(bank, results)
        if additions.ood or kept is None:
            wanted = None if began_in_format1(self.old) else self.config.get("save_features")
            write_bank(self.folder, bank, True if self.folder.bank_file.exists() else wanted)
        write_detectors(self.folder, scored, results["model_id"])
        self.folder.write_scores(scores | {label: one.scores for label, one in scored.items()})

    @cached_property
    def network(self) -> Network:
        return network_of(model_of(self.folder, self.additions.network).to(self.device), self.workers)

    def _saved(self, label: str) -> Detector | None:
        return detector_of(self.folder, label) if self.folder.detector_file(label).exists() else None

    def _kept_bank(self) -> Bank | None:
        """A bank of format 1 knows no image's identity, so it cannot tell whether a new set holds copies."""
        file = self.folder.bank_file
        if not file.exists() and self.config.get("features"):
            file = Path(self.config["features"]).expanduser()
        if not file.exists() or (self.additions.ood and self.old["format"] == 1):
            return None
        bank = load_bank(file, keep_copies=began_in_format1(self.old))
        sets = next(iter(self.old["detectors"].values()))["sets"]  # a killed extension may have left more in it
        fingerprints = self.old["data"]["fingerprints"]
        is_its_own = all(bank.fingerprints.get(key) == value for key, value in fingerprints.items())
        require(
            is_its_own and (bank.model_id == self.old["model_id"] or began_in_format1(self.old)),
            f"{file} does not hold the features that {self.folder} was evaluated on",
        )
        return replace(bank, ood={name: bank.ood[name] for name in sets}, fingerprints=fingerprints)

    def _extracted_bank(self) -> Bank:
        """From the run's own images, which must not have changed."""
        splits = splits_of(self.folder, self.network.model, self.additions.root)
        bank = extract(self.network, splits, keep_copies=began_in_format1(self.old))
        assert bank is not None
        bank = self._with_sets(bank, self.old.get("added_ood", {}))
        found, recorded = bank.ranked_sets(), self.old["data"]["fingerprints"]
        for key, fingerprint in recorded.items():
            images = found[key].images if key in found else None
            require(
                images and (fingerprint == bank.fingerprints[key] or fingerprint == images.fingerprint()),
                f"The images of {key} are no longer those that {self.folder} was evaluated on",
            )
        return replace(bank, fingerprints=recorded, format1_id=self.old["data"]["format1_id"])

    def _with_sets(self, bank: Bank, sources: dict[str, dict[str, Any]]) -> Bank:
        """Only these images are embedded. Whatever they share with the run's other sets is left out of them."""
        if not sources:
            return bank
        require(
            bank.identified_by == BY_PIXELS, f"{self.folder} comes from features, so it has no model for new images"
        )
        new = {name: self._embedded(bank, name, source) for name, source in sources.items()}
        spent = {f"ood_val_{name}": embedded.digests for name, embedded in bank.ood_val.items()} | trained_outliers(
            bank
        )
        cleaned = without_copies(Sets(train=bank.train, test=bank.test, val=bank.val, ood=new), spent)
        for (name, own), (other, earlier) in itertools.product(cleaned.ood.items(), bank.ood.items()):
            require(
                fingerprint_of(own) != fingerprint_of(earlier),
                f"data.ood.{name} has the images of the set {other}, which would then count twice in {self.folder}",
            )
        groups = {name: Source.parse(source, name).group for name, source in sources.items()}
        return replace(
            bank,
            ood=bank.ood | cleaned.ood,
            ood_groups=bank.ood_groups | {name: group for name, group in groups.items() if group},
            left_out=bank.left_out | {key: value for key, value in cleaned.left_out.items() if key.startswith("ood_")},
            fingerprints=bank.fingerprints | {f"ood_{k}": fingerprint_of(v) for k, v in cleaned.ood.items()},
            format1_id=None,
        )

    def _embedded(self, bank: Bank, name: str, source: dict[str, Any]) -> Embedded:
        option, model = f"data.ood.{name}", self.network.model
        root = self.additions.root or Path(self.config.get("data", {}).get("root", "."))
        images = open_source(source, option, root, labelled=False)
        numbering: Numbering | None = None
        if images.keeps_id:  # SC-OOD's labels are in the numbering of the training source
            train = LongTailData(**data_config_of(self.folder, self.additions.root)).training_source()
            numbering = Numbering(train, None, bank.num_classes, model.provenance.classes)
        embedded = self.network.embed(replace(outliers_from(images, option, numbering), bits=model.preprocessing.bits))
        assert embedded is not None
        return embedded

    def _on_new_sets(
        self, saved: dict[str, Detector | None], bank: Bank, scorer: Scorer, results: Results
    ) -> dict[str, Scores]:
        """The earlier detectors' scores, with those of the new sets. Their records gain those figures."""
        new = {name: bank.ood[name] for name in self.additions.ood}
        configs = {label: _config_of(record) for label, record in results["detectors"].items()}
        tested = bank.test or bank.val
        folds = None if tested else CrossValidation(bank, scorer.device).out_of_fold(configs, new)
        predicted = folds.predicted if folds else predictions(tested or bank.train)
        found = {}
        for label, record in results["detectors"].items():
            if folds:
                added = folds.outlier_scores[label]
            else:
                detector = saved[label] or scorer.fit(configs[label])
                detector.to(self.device if isinstance(detector, ImageDetector) else scorer.device)
                added = {name: scorer.score(detector, embedded) for name, embedded in new.items()}
            old = self.folder.scores[label]
            labels = {name: embedded.labels for name, embedded in bank.ood.items()}
            found[label] = replace(old, ood=old.ood | added, ood_labels=labels)
            has_oscr = all("oscr" in row for row in record["sets"].values())  # format 1 had none
            by_set = predicted_by_set(bank, predicted) if has_oscr else None
            figures = detector_metrics(found[label], bank.ood_groups, record["threshold"]["keep"], by_set)
            record.update(figures | averaged(figures["sets"] | record["sets"], bank.ood_groups))  # type: ignore[typeddict-item]
        return found

    def _new_detectors(self, bank: Bank, scorer: Scorer, results: Results) -> dict[str, Scored]:
        if not self.additions.detectors:
            return {}
        first = next(iter(self.old["detectors"].values()))
        tune = first["tuned"] if self.additions.tune is None else self.additions.tune
        try:
            scoring = score(bank, Options(self.additions.detectors, tune, first["threshold"]["keep"]), scorer)
        except InputError as error:
            raise InputError(f"{self.folder}: {error}") from error
        old_scores = next(iter(self.folder.scores.values()))
        require(
            np.array_equal(scoring.protocol.tested.labels, old_scores.labels),
            f"The test images of {self.folder} are now in another order than when it was evaluated",
        )
        results["detectors"] |= {label: one.record for label, one in scoring.scored.items()}
        results["skipped"] = {k: v for k, v in results["skipped"].items() if k not in scoring.scored} | scoring.skipped
        return scoring.scored

    def _record_sets(self, bank: Bank, results: Results) -> None:
        data = results["data"]
        data["sizes"] |= {f"ood_{name}": len(bank.ood[name]) for name in self.additions.ood}
        data["fingerprints"] = bank.fingerprints
        if data["format1_id"]:  # so that runs of both formats that gain the same sets still compare
            added = {f"ood_{name}": bank.fingerprints[f"ood_{name}"] for name in self.additions.ood}
            data["format1_id"] = data_id({"train": data["format1_id"], **added})
        data["id"] = (began_in_format1(self.old) and data["format1_id"]) or data_id(bank.fingerprints)
        data["left_out"] = data["left_out"] | bank.left_out
        data["ood_groups"] = bank.ood_groups
        results["added_ood"] = results.get("added_ood", {}) | self.additions.ood
