"""ltood evaluate"""

import math
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from ltood.cli import folder, lifecycle
from ltood.cli.parser import RunCLI
from ltood.errors import require
from ltood.evaluation.bank import load_bank
from ltood.models.checkpoints import load_classifier
from ltood.models.classifier import Classifier, Provenance
from ltood.models.weightfiles import public_url
from ltood.progress import is_first_process, note


class EvaluateCLI(RunCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        add = parser.add_argument
        add("--checkpoint", type=str | None, help="A file, a run's folder, a URL, or a pretrained timm model's name.")
        add("--format", type=str | None, help="The checkpoint's format, where its keys leave a doubt.")
        add("--backbone", type=str | None, help="The timm model, or torchvision/NAME, of a plain state dict.")
        add("--preprocessing", type=dict[str, Any] | None, help="Such as {mean: [...], std: [...], size: 32}.")
        add("--sha256", type=str | None, help="The checkpoint's checksum.")
        add("--features", type=str | None, help="A bank.npz, in place of a checkpoint and images.")
        add("--method", type=str | None, help="What tables call the model. Checkpoints of one name count as seeds.")
        add("--train_seconds", type=float | None, help="The whole training's wall time, for LES.")
        add("--train_devices", type=int, default=1, help="How many devices that training used.")
        add("--train_device_name", type=str, default="unnamed device", help="Which device that was.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """With no data named, one of ltood's own checkpoints is evaluated as its run was."""
        super().parse_arguments(parser, args)
        checkpoint = Path(self.config["checkpoint"] or "")
        run = checkpoint if checkpoint.is_dir() else checkpoint.parent
        if self.config["checkpoint"] and self.config["data.train"] is None and (run / folder.CONFIG).exists():
            saved = folder.read_config(run)
            parser.set_defaults({f"data.{key}": value for key, value in saved.get("data", {}).items()})
            parser.set_defaults({key: saved[key] for key in ("detectors", "tune", "keep") if key in saved})
            super().parse_arguments(parser, args)
            note(f"Using the data and detectors of {run / folder.CONFIG}.")


def _annotate(record: Provenance, config: dict[str, Any]) -> None:
    if config["method"]:
        record.method, record.recipe = config["method"], f"{record.recipe} as {config['method']}"
    if (seconds := config["train_seconds"]) is not None:
        require(
            0 < seconds < math.inf and config["train_devices"] > 0,
            "--train_seconds and --train_devices must be positive",
        )
        record.cost = {
            "train_seconds": seconds,
            "devices": config["train_devices"],
            "device_name": config["train_device_name"],
        }


def _announce(model: Classifier) -> None:
    assert model.architecture is not None
    a, record = model.architecture, model.provenance
    note(
        f"Loaded {record.method}: {a.backbone}{' with a CIFAR stem' * (a.stem == 'cifar')}, "
        f"{model.head.width} features, {a.num_classes} classes, {a.head.replace('_', ' ')} head; {model.preprocessing}."
    )


def main(args: list[str]) -> None:
    cli = EvaluateCLI("evaluate", args)
    config, evaluation, data = cli.resolved(), cli.make_evaluation(), cli.datamodule
    source = config["checkpoint"]
    require(bool(source) != bool(config["features"]), "Give either --checkpoint or --features")
    del config["model"]  # a training recipe is accepted for its data; the model is the checkpoint's
    if source and source.startswith(("http://", "https://")):
        config["checkpoint"] = public_url(source)
    cli.config_init["trainer.callbacks"] = None  # they are the training's
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "precision": "32-true"}
    trainer = cli.make_trainer([], **quiet)
    with lifecycle.holding(cli, trainer, config):
        if source:
            options = {key: config[key] for key in ("format", "backbone", "preprocessing", "sha256")}
            model = load_classifier(source, **options)
            _announce(model)
            _annotate(model.provenance, config)
            evaluation.check(model, data, is_first_process())
            lifecycle.begin(cli, config, model.provenance.method, data.title)
            data.trainer = trainer
            lifecycle.evaluate_model(trainer, evaluation, model)
        elif is_first_process():
            bank = load_bank(Path(config["features"]).expanduser())
            bank.data["name"] = config["data"]["name"] or bank.data["name"]
            _annotate(bank.provenance, config)
            lifecycle.begin(cli, config, bank.provenance.method, bank.data["name"])
            evaluation.evaluate_bank(bank, trainer)
