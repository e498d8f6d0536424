"""A run's folder. No other module knows the names of its files. Reading one needs no torch."""

import json
import os
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ltood import files
from ltood.data.splitting.longtail import GROUPS
from ltood.errors import InputError, require
from ltood.metrics.thresholds import Answered, Scores
from ltood.results import FORMAT, Results
from ltood.run import migrations
from ltood.settings import Settings


class RunFolder:
    """Where a run's files lie, and their content. `results.json` is written last, and marks the run as finished."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.yaml"
        self.last_checkpoint = self.path / "last.ckpt"
        self.model_file = self.path / "model.ckpt"
        self.bank_file = self.path / "bank.npz"
        self.images_file = self.path / "images.parquet"
        self.scores_file = self.path / "scores.npz"
        self.mistakes_file = self.path / "mistakes.json"
        self.suspects_file = self.path / "suspects.csv"
        self.results_file = self.path / "results.json"
        self.report_file = self.path / "report.html"
        self.lock_file = self.path / ".lock"

    def __str__(self) -> str:
        return str(self.path)

    def detector_file(self, label: str) -> Path:
        return self.path / "detectors" / f"{label}.safetensors"

    def split_file(self, name: str) -> Path:
        return self.path / "splits" / f"{name.replace('/', '_')}.txt"

    def own_files(self) -> list[Path]:
        """Return the files and folders that a run writes besides its config."""
        stored = [self.results_file, self.model_file, self.last_checkpoint, self.bank_file, self.images_file]
        stored += [self.scores_file, self.suspects_file, self.report_file]
        return [*stored, self.detector_file("").parent, self.split_file("").parent]

    @property
    def is_finished(self) -> bool:
        return self.results_file.exists()

    def read_config(self) -> Settings | None:
        """Return the resolved config, as plain values. A run of a Trainer of your own has none."""
        if not self.config_file.exists():
            return None
        try:
            config = yaml.safe_load(self.config_file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise InputError(f"{self.config_file} cannot be read: {error}") from error
        is_ours = isinstance(config, dict) and {"seed_everything", "trainer", "data", "wandb"} <= config.keys()
        require(
            is_ours and "num_nodes" in config["trainer"] and "batch_size" in config["data"],
            f"{self.config_file} was not written by ltood, and a run keeps its own config there. Move that file away.",
        )
        return migrations.upgraded_config(config)

    def write_config(self, config: Settings) -> None:
        portable = {key: value for key, value in config.items() if key != "output"}
        files.write(self.config_file, yaml.safe_dump(portable, sort_keys=False, allow_unicode=True))

    @cached_property
    def results(self) -> Results:
        """The content of `results.json`, in today's shape whichever format the file has."""
        require(self.is_finished, f"{self} is not a finished run: it has no {self.results_file.name}")
        results = _read_json(self.results_file)
        is_ours = isinstance(results, dict) and {"format", "detectors", "data", "accuracy"} <= results.keys()
        require(is_ours, f"{self.results_file} is not ltood's results file")
        require(results["format"] <= FORMAT, f"{self} has format {results['format']}, from a newer ltood; upgrade")
        if results["format"] < 3:
            migrations.from_format2(results)
        if results["format"] == 1:
            results = migrations.from_format1(results, self._read_scores(results), self.read_config())
        return results

    def write_results(self, results: Results) -> None:
        _write_json(self.results_file, results)
        vars(self).pop("results", None)

    def with_results(self, results: Results) -> "RunFolder":
        """Return this folder as it will read once it has these results, which are not on disk yet."""
        folder = RunFolder(self.path)
        folder.results = json.loads(json.dumps(results))
        return folder

    @cached_property
    def scores(self) -> dict[str, Scores]:
        """Each detector's score for every image."""
        return self._read_scores(self.results)

    def _read_scores(self, results: Results) -> dict[str, Scores]:
        groups = {group: np.array(results["data"]["shot_groups"]) == group for group in GROUPS}
        try:
            with np.load(self.scores_file, allow_pickle=False) as stored:
                parts = [stored.get(f"answered/{name}") for name in Answered._fields]
                answered = None if parts[0] is None else Answered(*parts)
                return {
                    label: Scores(
                        test=stored[f"scores/{label}/test"],
                        ood={name: stored[f"scores/{label}/ood/{name}"] for name in record["sets"]},
                        calibration=stored[f"scores/{label}/calibration"],
                        labels=stored["labels/test"],
                        ood_labels={name: stored[f"labels/ood/{name}"] for name in record["sets"]},
                        rated=stored["labels/rated"],
                        counts=np.array(results["data"]["class_counts"]),
                        groups=groups,
                        shifted=stored.get(f"scores/{label}/shifted", np.zeros(0)),
                        answered=answered,
                        stand_ins=stored.get(f"scores/{label}/stand_ins", np.zeros(0)),
                    )
                    for label, record in results["detectors"].items()
                }
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{self.scores_file} is missing or damaged ({error})") from error

    def write_scores(self, by_detector: dict[str, Scores]) -> None:
        first = next(iter(by_detector.values()))
        arrays: dict[str, Any] = {"labels/test": first.labels, "labels/rated": first.rated}
        arrays |= {f"labels/ood/{name}": labels for name, labels in first.ood_labels.items()}
        answered = first.answered._asdict() if first.answered else {}
        arrays |= {f"answered/{name}": values for name, values in answered.items() if values is not None}
        for label, scores in by_detector.items():
            arrays |= {f"scores/{label}/stand_ins": scores.stand_ins} if len(scores.stand_ins) else {}
            arrays |= {f"scores/{label}/test": scores.test, f"scores/{label}/calibration": scores.calibration}
            arrays |= {f"scores/{label}/shifted": scores.shifted} if len(scores.shifted) else {}
            arrays |= {f"scores/{label}/ood/{name}": values for name, values in scores.ood.items()}
        with files.atomic(self.scores_file) as file:
            np.savez(file, **arrays)
        vars(self).pop("scores", None)

    def read_mistakes(self) -> dict[str, Any] | None:
        """Return thumbnails of the worst mistakes and of the suspects, unless making them failed."""
        return _read_json(self.mistakes_file) if self.mistakes_file.exists() else None

    def write_mistakes(self, mistakes: dict[str, Any]) -> None:
        _write_json(self.mistakes_file, mistakes)


def _write_json(path: Path, content: object) -> None:
    files.write(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error
