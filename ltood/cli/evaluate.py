"""ltood evaluate"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.cli import LightningArgumentParser
from torch import Tensor

from ltood.api.config.parser import RunCLI
from ltood.api.job import lifecycle
from ltood.api.job.trainer import hardware, make_fabric
from ltood.checkpoints.load import load_classifier
from ltood.checkpoints.own import save_classifier
from ltood.cli.arguments import stated_cost
from ltood.data.loading.loaders import EvalLoader
from ltood.data.module import LongTailData
from ltood.data.preprocessing import Preprocessing
from ltood.errors import require
from ltood.evaluation.class_order import require_class_orders, sample_size
from ltood.evaluation.protocol import NOTHING_HELD_OUT
from ltood.features.bankfile import load_bank
from ltood.features.network import Network
from ltood.models.classifier import Classifier
from ltood.pipeline.finish import request_of, require_evaluable, score_and_write
from ltood.provenance import Provenance
from ltood.reporting.publish import publish
from ltood.run.folder import RunFolder
from ltood.run.write import write_bank
from ltood.runtime.downloads import public_url
from ltood.runtime.progress import is_first_process, note

_LOADING = ("format", "backbone", "preprocessing", "sha256", "weights", "network", "network_args", "head", "stem")


class EvaluateCLI(RunCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        add = parser.add_argument
        add("--checkpoint", type=str | None, help="A file, a folder, a URL, or a timm or Hugging Face model's name.")
        add("--format", type=str | None, help="The checkpoint's format, where its keys leave a doubt.")
        add("--backbone", type=str | None, help="The timm model, or torchvision/NAME, of a plain state dict.")
        add("--network", type=str | None, help="FILE.py:NAME, your own module to load the weights into.")
        add("--network_args", type=dict[str, Any] | None, help="The arguments of that module.")
        add("--weights", type=str | None, help="Which of a file's state dicts to use, such as ema.")
        add("--head", type=dict[str, Any] | str | None, help="The last layer: its file, its name, or its kind.")
        add("--stem", type=str | None, help="A ResNet's stem: default, unpooled, cifar or cifar_pooled.")
        add("--preprocessing", type=dict[str, Any] | str | None, help="auto, or such as {mean: [...], std: [...]}.")
        add("--classes", type=list[str | int] | None, help="The names of the checkpoint's outputs, in order.")
        add("--mirror", type=bool | None, help="Predict the class from two views; by default as the checkpoint says.")
        add("--sha256", type=str | None, help="The checkpoint's checksum.")
        add("--features", type=str | None, help="A bank.npz, in place of a checkpoint and images.")
        add("--method", type=str | None, help="What tables call the model. Checkpoints of one name count as seeds.")
        add("--train_seconds", type=float | None, help="The whole training's wall time, for LES.")
        add("--train_devices", type=int, default=1, help="How many devices that training used.")
        add("--train_device_name", type=str, default="unnamed device", help="Which device that was.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """With no data named, one of ltood's own checkpoints is evaluated as its run was. That imports nothing."""
        super().parse_arguments(parser, args)
        checkpoint = Path(self.config["checkpoint"] or "")
        run = RunFolder(checkpoint if checkpoint.is_dir() else checkpoint.parent)
        if self.config["checkpoint"] and self.config["data.train"] is None and (saved := run.read_config()):
            parser.set_defaults({f"data.{key}": value for key, value in saved.get("data", {}).items()})
            parser.set_defaults({key: saved[key] for key in ("detectors", "tune", "keep") if key in saved})
            super().parse_arguments(parser, args)
            note(f"Using the data and detectors of {run.config_file}.")


def _annotated(provenance: Provenance, config: dict[str, Any]) -> Provenance:
    """With what the user knows of the model."""
    if name := config["method"]:
        provenance = replace(provenance, method=name, recipe=f"{provenance.recipe} as {name}")
    if config["train_seconds"] is not None:
        cost = stated_cost(config["train_seconds"], config["train_devices"], config["train_device_name"])
        provenance = replace(provenance, cost=cost)
    return provenance


def _set_mirror(model: Classifier, mirror: bool) -> None:
    """With other views it is another model, and no seed of the one that it was."""
    origin = model.provenance
    require(origin.probe is None, "--mirror does not apply to a frozen backbone, whose head is cross-validated")
    assert model.architecture is not None
    model.architecture = replace(model.architecture, mirror=mirror)
    settings = origin.settings and origin.settings | {"model.mirror": mirror}
    model.provenance = replace(origin, settings=settings, recipe=origin.recipe and f"{origin.recipe}, mirror {mirror}")


def _sampler(data: LongTailData) -> Callable[[Preprocessing], Tensor]:
    def sample(preprocessing: Preprocessing) -> Tensor:
        images = replace(data.training_source().spread(sample_size(preprocessing.size)), bits=preprocessing.bits)
        return torch.cat([batch.images for batch in EvalLoader(images, preprocessing, torch.device("cpu"))])

    return sample


def _load(config: dict[str, Any], source: str, data: LongTailData) -> Classifier:
    model = load_classifier(source, **{key: config[key] for key in _LOADING}, images=_sampler(data))
    provenance = _annotated(model.provenance, config)
    if names := config["classes"]:
        require(len(names) == model.num_classes, f"--classes has {len(names)} names, for {model.num_classes} outputs")
        provenance = replace(provenance, classes=[str(name) for name in names])
    model.provenance = provenance
    if config["mirror"] not in (None, model.mirrors):
        _set_mirror(model, config["mirror"])
    note(f"Loaded {provenance.method}: {model.summary()}")
    if provenance.evidence:
        note(provenance.evidence["summary"])
    return model


def main(args: list[str]) -> None:
    cli = EvaluateCLI("evaluate", args)
    config, folder, options, data = cli.resolved(), cli.folder, cli.options, cli.datamodule
    source = config["checkpoint"]
    require(bool(source) != bool(config["features"]), "Give either --checkpoint or --features")
    require(source or config["mirror"] is None, "--mirror needs --checkpoint: a bank has no images to mirror")
    for option in ("--model.mirror", "--model.init_args.mirror"):
        require(option not in (arg.partition("=")[0] for arg in args), f"{option} is for training; use --mirror")
    del config["model"]  # a training recipe is accepted for its data; the model is the checkpoint's
    if source and source.startswith(("http://", "https://")):
        config["checkpoint"] = public_url(source)
    fabric, loggers = make_fabric(cli.trainer_options), cli.make_loggers()
    device = fabric.strategy.root_device
    with lifecycle.holding(folder, config, fabric.strategy, loggers):
        if source:
            model = _load(config, source, data)
            splits = data.splits_for(request_of(model))
            require_evaluable(splits, options, is_frozen=model.provenance.probe is not None)
            model.preprocessing = splits.preprocessing or model.preprocessing
            require_class_orders(Network(model.to(device)), splits, is_stated=bool(config["classes"]))
            lifecycle.announce(splits)
            lifecycle.begin(folder, config, loggers, model.provenance.method, splits.name)
            if is_first_process():
                save_classifier(model, folder.model_file)
            note(f"Evaluating on {hardware(fabric)}.")
            lifecycle.evaluate_trained(cli, fabric, model, splits, loggers)
        elif is_first_process():
            bank = load_bank(Path(config["features"]).expanduser())
            require(bank.val or bank.test or bank.provenance.probe, f"{config['features']}: {NOTHING_HELD_OUT}")
            bank = replace(
                bank, name=config["data"]["name"] or bank.name, provenance=_annotated(bank.provenance, config)
            )
            lifecycle.begin(folder, config, loggers, bank.provenance.method, bank.name)
            write_bank(folder, bank, options.save_features)
            score_and_write(bank, options, folder, device)
            publish(folder, loggers, 0)
