"""The config of `train`, `evaluate` and `doctor`: LightningCLI's sections, and the options of a workflow."""

import inspect
import json
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

import yaml
from jsonargparse import SUPPRESS, ArgumentError
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from ltood import plugins
from ltood.api.config.explain import explained, first_cause, one_line
from ltood.api.config.files import plugins_named, resolve_configs, without_shipped
from ltood.api.config.objects import InMemory
from ltood.api.hints import alternatives, helps_of
from ltood.api.train import train
from ltood.data.module import LongTailData
from ltood.detectors import DEFAULT, parse_detectors
from ltood.errors import InputError, require
from ltood.evaluation.score import ScoringOptions
from ltood.methods.engine.learner import Learner
from ltood.reporting.outputs.tracking import Tracking
from ltood.results import FORMAT
from ltood.run.folder import RunFolder
from ltood.run.lock import source_path
from ltood.runtime.progress import note
from ltood.settings import Settings, flatten

# What an option comes to if neither a config nor the caller sets it.
_DEFAULTS = {
    "detectors": list(DEFAULT),
    "tune": False,
    "checkpoint_seconds": 120.0,
    "train_devices": 1,
    "train_device_name": "unnamed device",
}
LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "lightning.fabric.strategies.launchers.subprocess_script": logging.INFO,
}
_ADDED_OTHERWISE = ("config", "model", "data", "trainer", "seed_everything", "wandb", "verbose")


class RunConfig(LightningCLI):
    """Parses command-line arguments, and builds the method and the data. The jobs make the Trainer, if they need one.

    Args:
        args: Configs and options, of which later ones override earlier ones.
        workflow: The function whose options these are. It has those of `train` too, so one config serves all.
        in_memory: Python objects that take the place of some options.
    """

    model: Learner
    datamodule: LongTailData

    def __init__(
        self, args: list[str], workflow: Callable[..., object] = train, in_memory: InMemory | None = None
    ) -> None:
        _quieten_lightning()
        args = resolve_configs(["--help" if arg == "--help_all" else arg for arg in args])
        self.workflow = workflow
        self.in_memory = in_memory or InMemory()
        self.plugin_files = plugins_named(args)
        plugins.load(self.plugin_files)
        super().__init__(
            Learner,
            LongTailData,
            subclass_mode_model=True,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults={"devices": 1, "max_epochs": 200, "enable_model_summary": False, "benchmark": None},
            parser_kwargs={"prog": f"ltood {workflow.__name__}", "allow_abbrev": False, "exit_on_error": False},
            args=args,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": "ltood.methods.PCERM"}})
        parameters = {**inspect.signature(train).parameters, **inspect.signature(self.workflow).parameters}
        helps = helps_of(train) | helps_of(self.workflow)
        for name, parameter in parameters.items():
            if name in helps and name not in _ADDED_OTHERWISE:
                kind = _plain_type(parameter.annotation)
                parser.add_argument(f"--{name}", type=kind, default=_DEFAULTS.get(name), help=helps[name])
        parser.add_argument("--verbose", action="store_true", help=helps["verbose"])
        parser.add_argument("--wandb", type=Tracking, default=Tracking())
        parser.add_argument("--stored_format", type=int, default=FORMAT, help=SUPPRESS)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self._parse(parser, args)
        self.config["stored_format"] = FORMAT  # whichever config it came from
        checkpoint = self.config.get("checkpoint")
        if checkpoint and self.config["data.train"] is None and "data.train" not in self.in_memory.values:
            self._use_data_of(RunFolder(checkpoint if Path(checkpoint).is_dir() else Path(checkpoint).parent), args)
        elif self.config["output"] and "checkpoint" not in self.config:
            self._continue_earlier_release(args)

    def _parse(self, parser: LightningArgumentParser, args: list[str]) -> None:
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise explained(str(error), flatten(self._dumped(parser.parse_args([])))) from error
        self.config["plugin"] = [str(file) for file in self.plugin_files] or None  # every one that was named

    def _use_data_of(self, run: RunFolder, args: list[str]) -> None:
        """Evaluate one of ltood's own checkpoints as its run was. That imports nothing."""
        if run.model_file.exists() and (stored := run.read_config()):
            self.parser.set_defaults({f"data.{key}": value for key, value in stored["data"].items()})
            self.parser.set_defaults({key: stored[key] for key in ("detectors", "tune", "keep")})
            self._parse(self.parser, args)
            note(f"Using the data and detectors of {run.config_file}.")

    def _continue_earlier_release(self, args: list[str]) -> None:
        """Put a run's stored config in place of the shipped ones, if those have changed since its release."""
        stored = self.folder.read_config()
        is_same_data = stored and source_path(stored["data"]["train"]) == source_path(self.config["data.train"])
        if stored and stored["stored_format"] < FORMAT and is_same_data:
            self._parse(self.parser, ["--config", json.dumps(stored | {"plugin": None}), *without_shipped(args)])
            note(f"An earlier release began this run, so it keeps the recipe in {self.folder.config_file}.")

    def instantiate_classes(self) -> None:
        try:
            self.config_init = self.parser.instantiate(self.config)
        except Exception as error:  # a callback's or logger's constructor may raise anything
            raise InputError(one_line(str(first_cause(error)))) from error
        self.datamodule = self.in_memory.data(self.config_init["data"])
        self.model = self.in_memory.values.get("model", self.config_init["model"])

    def _dumped(self, config: Any) -> Settings:
        return yaml.safe_load(self.parser.dump(config, skip_unset=False, format="yaml"))

    def resolved(self) -> Settings:
        """Return the whole config as plain values, fit to be run again from any folder."""
        values = self.in_memory.described_in(self._dumped(self.config))
        values["data"]["root"] = str(Path(values["data"]["root"]).expanduser().resolve())
        del values["verbose"]
        return values | {"stored_format": self.config["stored_format"]}

    def option(self, name: str) -> Any:
        """Return a top-level option, which may be an object in memory."""
        return self.in_memory.values.get(name, self.config[name])

    @property
    def folder(self) -> RunFolder:
        require(self.config["output"], "Give --output DIR, the folder for this run")
        return RunFolder(Path(self.config["output"]).expanduser())

    @property
    def trainer_options(self) -> Settings:
        return dict(vars(self.config_init["trainer"])) | self.in_memory.section("trainer")

    @property
    def scoring(self) -> ScoringOptions:
        config = self.config
        detectors = parse_detectors(config["detectors"])
        return ScoringOptions(detectors, config["tune"], config["keep"], config["save_features"])


def _plain_type(annotation: object) -> Any:
    """Return the part of an annotation that a config file can hold."""
    kinds: list[Any] = []
    for kind in alternatives(annotation):
        if get_origin(kind) is Mapping:
            kinds.append(dict[str, Any])
        elif get_origin(kind) is Sequence:
            kinds.append(list[_plain_type(get_args(kind)[0])])  # type: ignore[misc]
        elif kind in (str, int, float, bool, NoneType):
            kinds.append(kind)
    return reduce(or_, kinds)


def _quieten_lightning() -> None:
    """Turn off Lightning's hints, which do not apply to ltood's loaders. Its launcher may explain a dead process."""
    for name, level in LOG_LEVELS.items():
        logging.getLogger(name).setLevel(level)
    warnings.filterwarnings("ignore", r".*(LeafSpec|exists and is not empty|find_unused_parameters|sync_dist=True)")
    warnings.filterwarnings("ignore", r".*(smaller than the logging interval|across ranks is zero|have no logger)")
    warnings.filterwarnings("ignore", r".*this fit will run with no optimizer")
    warnings.filterwarnings(
        "ignore", r".*(GPU available but not used|The `srun` command is available)", PossibleUserWarning
    )
