"""The LightningCLI that train, evaluate and doctor share, so that one config serves them all."""

import logging
import warnings
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger

from ltood import plugins
from ltood.api.config import format1
from ltood.api.config.explain import explained, first_cause, one_line
from ltood.api.config.files import plugins_named, resolve_configs
from ltood.api.job.trainer import as_list
from ltood.data.module import LongTailData
from ltood.detectors import DEFAULT, parse_detectors
from ltood.errors import InputError, require
from ltood.evaluation.score import Options
from ltood.methods import Method
from ltood.reporting.outputs.tracking import SafeWandbLogger, Tracking
from ltood.run.folder import RunFolder
from ltood.settings import flatten


class RunCLI(LightningCLI):
    """Parses, and builds the method and the data. The commands make the Trainer, if they need one."""

    model: Method
    datamodule: LongTailData
    began_in_format1 = False  # whether version 0.1.0 began the run in the output folder

    def __init__(self, command: str, args: list[str]) -> None:
        _quieten_lightning()
        args = resolve_configs(["--help" if arg == "--help_all" else arg for arg in args])
        self.plugin_files = plugins_named(args)
        plugins.load(self.plugin_files)
        super().__init__(
            Method,
            LongTailData,
            subclass_mode_model=True,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults={"devices": 1, "max_epochs": 200, "enable_model_summary": False, "benchmark": None},
            parser_kwargs={"prog": f"ltood {command}", "allow_abbrev": False, "exit_on_error": False},
            args=args,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": "ltood.methods.PCERM"}})
        add = parser.add_argument
        add("--output", type=str | None, help="The run's folder.")
        add("--plugin", type=list[str] | str | None, help="A Python file with detectors, methods or backbones.")
        add("--detectors", type=list[str | dict[str, Any]] | str, default=list(DEFAULT), help="Names, entries or all.")
        add("--tune", type=bool, default=False, help="Choose the detectors' open parameters on val and ood_val.")
        add("--keep", type=float, default=95.0, help="The percentage of ID images that the threshold accepts.")
        add("--save_features", type=bool | None, help="Whether to keep bank.npz; by default, if it is at most 1 GB.")
        add("--every_n_epochs", type=int | None, help="While training, evaluate on val and ood_val this often.")
        add("--checkpoint_seconds", type=float, default=120.0, help="Time between checkpoints while training.")
        add("--wandb", type=Tracking, default=Tracking())

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self._parse(parser, args)
        stored = self.folder.read_config() if self.config["output"] else None
        if stored and format1.is_format1(stored):
            self.began_in_format1 = True
            self._parse(parser, format1.with_old_recipes(args))
            format1.keep_old_defaults(self.config, stored)

    def _parse(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise explained(str(error), flatten(self.resolved(parser.parse_args([])))) from error
        self.config["plugin"] = [str(file) for file in self.plugin_files] or None  # every one that was named

    def instantiate_classes(self) -> None:
        try:
            self.config_init = self.parser.instantiate(self.config)
        except Exception as error:  # a callback's or logger's constructor may raise anything
            raise InputError(one_line(str(first_cause(error)))) from error
        self.datamodule = self.config_init["data"]
        self.model = self.config_init["model"]

    def resolved(self, config: Any = None) -> dict[str, Any]:
        """The whole config as plain values, fit to be run again from any folder."""
        values = yaml.safe_load(self.parser.dump(config or self.config, skip_unset=False, format="yaml"))
        values["data"]["root"] = str(Path(values["data"]["root"]).expanduser().resolve())
        if self.began_in_format1 and not values["plugin"]:
            del values["plugin"]  # it stays a format 1 config, so that it keeps its defaults at every resume
        return values

    @property
    def folder(self) -> RunFolder:
        require(self.config["output"], "Give --output DIR, the folder for this run")
        return RunFolder(Path(self.config["output"]).expanduser())

    @property
    def trainer_options(self) -> dict[str, Any]:
        return dict(vars(self.config_init["trainer"]))

    @property
    def options(self) -> Options:
        config = self.config
        return Options(parse_detectors(config["detectors"]), config["tune"], config["keep"], config["save_features"])

    def make_loggers(self) -> list[Logger]:
        """The config's own, and W&B unless it is turned off."""
        options, tracking = self.trainer_options, self.config_init["wandb"]
        loggers = as_list(options["logger"])
        if options["logger"] is False or options["barebones"] or tracking.chosen_mode() == "disabled":
            return loggers
        return [*loggers, SafeWandbLogger(tracking, self.folder.path)]


def _quieten_lightning() -> None:
    """Its hints do not apply to ltood's loaders. Its launcher keeps its voice: it explains a dead process."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script").setLevel(logging.INFO)
    warnings.filterwarnings("ignore", r".*(LeafSpec|exists and is not empty|find_unused_parameters|sync_dist=True)")
    warnings.filterwarnings("ignore", r".*(smaller than the logging interval|across ranks is zero|have no logger)")
    warnings.filterwarnings(
        "ignore", r".*(GPU available but not used|The `srun` command is available)", PossibleUserWarning
    )
