"""`ltood.evaluate`: measure the detectors on a checkpoint, a run, a module or a feature bank."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ltood.api.hints import Detectors, LongTailData, Module, Section, StrPath, as_configs

if TYPE_CHECKING:
    from ltood.api.finished import Run


def evaluate(
    checkpoint: StrPath | Module | None = None,
    *configs: StrPath | Section,
    config: StrPath | Sequence[StrPath] | None = None,
    output: StrPath | None = None,
    features: StrPath | None = None,
    preprocessing: Section | str | None = None,
    format: str | None = None,
    backbone: str | None = None,
    network: str | Callable[..., Module] | None = None,
    network_args: Section | None = None,
    weights: str | None = None,
    head: Section | StrPath | None = None,
    stem: str | None = None,
    classes: Sequence[str | int] | None = None,
    mirror: bool | None = None,
    sha256: str | None = None,
    method: str | None = None,
    train_seconds: float | None = None,
    train_devices: int | None = None,
    train_device_name: str | None = None,
    data: Section | LongTailData | None = None,
    trainer: Section | None = None,
    plugin: StrPath | Sequence[StrPath] | None = None,
    detectors: Detectors | None = None,
    tune: bool | None = None,
    keep: float | None = None,
    save_features: bool | None = None,
    wandb: Section | None = None,
    verbose: bool = False,
) -> "Run":
    """Evaluate a checkpoint or a feature bank.

    With no data named, one of ltood's own checkpoints is evaluated on the data of its run. On the command line, a
    section's keys follow a dot, as in `--data.test photos/test`, and `--help_all` shows every option.

    Args:
        checkpoint: A file, a run's folder, a URL, or the name of a timm or Hugging Face model. In Python it may also
            be a `Run`, or a module from normalised images to logits.
        *configs: Config files, shipped configs by name, or mappings. They say which data to evaluate on.
        config: A YAML file, or a shipped one by name (cifar100_lt, suites/openood_cifar10).
        output: The run's folder.
        features: A bank.npz, in place of a checkpoint and images.
        preprocessing: auto, or such as `{mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5], size: 32}`.
        format: The checkpoint's format, where its keys leave a doubt, such as pascl, openood or timm.
        backbone: The timm model, or torchvision/NAME, that a plain state dict belongs to.
        network: FILE.py:NAME, your own module to load the weights into.
        network_args: The arguments of that module.
        weights: Which of a file's state dicts to use, such as ema.
        head: The last layer: its file, its name, or its kind.
        stem: A ResNet's stem: default, unpooled, cifar or cifar_pooled.
        classes: The names of the checkpoint's outputs, in order.
        mirror: Predict the class from each image and its mirror; by default as the checkpoint says.
        sha256: The checkpoint's checksum.
        method: What tables call the model. Checkpoints of one name count as seeds.
        train_seconds: The whole training's wall time, for LES.
        train_devices: How many devices that training used; by default 1.
        train_device_name: Which device that was.
        data: The images: `train`, `val`, `test`, `ood` and more.
        trainer: Where to work: `accelerator`, `devices` and `num_nodes`.
        plugin: A Python file with your own detectors, heads or backbones.
        detectors: Names, entries such as `{name: hpm, ridge: 1.0e-4}`, or all.
        tune: Choose the detectors' open parameters on val and ood_val.
        keep: The percentage of known images that the threshold accepts; by default 95.
        save_features: Whether to keep bank.npz; by default it is kept up to 1 GB.
        wandb: Weights & Biases: `mode` (auto, online, offline or disabled), `project` and more.
        verbose: Print every table with its explanation.

    Returns:
        The finished run.
    """
    options = {name: value for name, value in locals().items() if name not in ("configs", "config")}

    from ltood.api.job.contained import run_job
    from ltood.api.job.evaluating import EvaluationJob

    return run_job(EvaluationJob, evaluate, as_configs(configs, config), options)
