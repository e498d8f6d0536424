"""The LightningCLI that train, evaluate and doctor share, so that one config serves them all."""

import logging
import re
import warnings
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from ltood.callbacks import OODEvaluation
from ltood.callbacks.checkpoint import AtomicCheckpointIO
from ltood.cli import cluster
from ltood.cli.configs import resolve_configs
from ltood.data.module import LongTailData
from ltood.detectors import DEFAULT
from ltood.errors import InputError, require, unknown
from ltood.methods import Method
from ltood.reporting.tracking import SafeWandbLogger, Tracking
from ltood.settings import flatten


class RunCLI(LightningCLI):
    """Parses, and builds the method and the data. `make_trainer` waits until the command knows its callbacks."""

    model: Method
    datamodule: LongTailData

    def __init__(self, command: str, args: list[str]) -> None:
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", r".*(LeafSpec|exists and is not empty|find_unused_parameters)")
        self.command = command
        super().__init__(
            Method,
            LongTailData,
            subclass_mode_model=True,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults={"devices": 1, "max_epochs": 200, "enable_model_summary": False, "benchmark": None},
            parser_kwargs={"prog": f"ltood {command}", "allow_abbrev": False, "exit_on_error": False},
            args=resolve_configs(["--help" if arg == "--help_all" else arg for arg in args]),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": "ltood.methods.PCERM"}})
        add = parser.add_argument
        add("--output", type=str | None, help="The run's folder.")
        add("--detectors", type=list[str | dict[str, Any]] | str, default=list(DEFAULT), help="Names, entries or all.")
        add("--tune", type=bool, default=False, help="Choose the detectors' open parameters on val and ood_val.")
        add("--keep", type=float, default=95.0, help="The percentage of ID images that the threshold accepts.")
        add("--save_features", type=bool, default=False, help="Also write bank.npz.")
        add("--every_n_epochs", type=int | None, help="While training, evaluate on val and ood_val this often.")
        add("--checkpoint_seconds", type=float, default=120.0, help="Time between checkpoints while training.")
        add("--wandb", type=Tracking, default=Tracking())

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise self._explained(str(error)) from error

    def _explained(self, message: str) -> InputError:
        match = re.search(r"""(?:arguments: --|[Oo]ption '|[Kk]ey '|accept option ')([\w.]+)""", message)
        if match and re.search("nrecognized|not accept|not expected|not accepted", message):
            keys = list(flatten(self.resolved(self.parser.parse_args([]))))
            keys = [key.replace("init_args.", "") for key in keys]
            key = match[1].replace("init_args.", "")
            # A nested parser reports only the last part of the key.
            pool = (
                keys if "arguments: --" in message else [k.split(".", k.count(".") - key.count("."))[-1] for k in keys]
            )
            sections = [k.split(".")[0] for k in keys]
            return InputError(f"{unknown('key', key, pool + sections, show_all=False)} ({_one_line(message)})")
        return InputError(_one_line(message))

    def instantiate_classes(self) -> None:
        try:
            self.config_init = self.parser.instantiate(self.config)
        except (ValueError, TypeError) as error:
            raise InputError(_one_line(str(error))) from error
        self.datamodule, self.model = self.config_init["data"], self.config_init["model"]

    def resolved(self, config: Any = None) -> dict[str, Any]:
        """The whole config as plain values, fit to be run again from any folder."""
        values = yaml.safe_load(self.parser.dump(config or self.config, skip_unset=False, format="yaml"))
        values["data"]["root"] = str(Path(values["data"]["root"]).expanduser().resolve())
        return values

    @property
    def output(self) -> Path:
        require(self.config["output"], "Give --output DIR, the folder for this run")
        return Path(self.config["output"]).expanduser()

    def make_evaluation(self) -> OODEvaluation:
        options = {key: self.config[key] for key in ("detectors", "tune", "keep", "save_features")}
        every = None if self.command == "evaluate" else self.config["every_n_epochs"]
        return OODEvaluation(self.output, self.datamodule, every_n_epochs=every, **options)

    def make_trainer(self, callbacks: list[Any], **overrides: Any) -> Trainer:
        options, tracking = self.config_init["trainer"], self.config_init["wandb"]
        own = options["logger"]
        loggers = [] if own in (None, True, False) else own if isinstance(own, list) else [own]
        self.wandb = None
        if own is not False and tracking.chosen_mode() != "disabled":
            self.wandb = SafeWandbLogger(tracking, self.output)
            loggers = [*loggers, self.wandb]
        plugins = options["plugins"] or []
        settings = {
            **cluster.device_settings(vars(options) | overrides),
            "logger": loggers or False,
            "plugins": [*(plugins if isinstance(plugins, list) else [plugins]), AtomicCheckpointIO()],
            "default_root_dir": self.output,
            "use_distributed_sampler": False,
            "enable_autolog_hparams": False,
            "log_every_n_steps": 1,  # nothing is logged by the step; this only silences a warning
        }
        try:
            trainer = self._instantiate_trainer({**vars(options), **settings, **overrides}, callbacks)
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            raise InputError(f"trainer: {_one_line(str(error))}") from error
        cluster.adapt(trainer, unused_parameters=len(self.model.stages()) > 1)
        return trainer


def _one_line(message: str) -> str:
    line = " ".join(message.split())
    return line if len(line) < 500 else f"{line[:300]} ... {line[-180:]}"
