"""`ltood.train`: train a model, and evaluate the detectors on it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ltood.api.hints import Detectors, Learner, LongTailData, Section, StrPath, as_configs

if TYPE_CHECKING:
    from ltood.api.finished import Run


def train(
    *configs: StrPath | Section,
    config: StrPath | Sequence[StrPath] | None = None,
    output: StrPath | None = None,
    data: Section | LongTailData | None = None,
    model: str | Section | type[Learner] | Learner | None = None,
    trainer: Section | None = None,
    seed_everything: int | None = None,
    plugin: StrPath | Sequence[StrPath] | None = None,
    detectors: Detectors | None = None,
    tune: bool | None = None,
    keep: float | None = None,
    save_features: bool | None = None,
    every_n_epochs: int | None = None,
    checkpoint_seconds: float | None = None,
    wandb: Section | None = None,
    verbose: bool = False,
) -> "Run":
    """Train a model, then evaluate the detectors on it.

    The same call again continues an unfinished run. Later configs and options override earlier ones, and an option
    that is not given keeps the configs' value. On the command line, a section's keys follow a dot, as in
    `--trainer.max_epochs 50`; `--print_config` shows the resolved config, and `--help_all` every option.

    Args:
        *configs: Config files, shipped configs by name, or mappings.
        config: A YAML file, or a shipped one by name (demo, frozen, cifar100_lt, methods/pascl).
        output: The run's folder.
        data: The images: `train`, `val`, `test`, `ood`, `batch_size` and more.
        model: The method, or its options, such as `backbone`, `pretrained` or `optimizer.lr`.
        trainer: Lightning's options, such as `max_epochs` or `devices`.
        seed_everything: The seed; by default 0.
        plugin: A Python file with your own detectors, methods, heads or backbones.
        detectors: Names, entries such as `{name: hpm, ridge: 1.0e-4}`, or all.
        tune: Choose the detectors' open parameters on val and ood_val.
        keep: The percentage of known images that the threshold accepts; by default 95.
        save_features: Whether to keep bank.npz; by default it is kept up to 1 GB.
        every_n_epochs: While training, evaluate on val and ood_val this often.
        checkpoint_seconds: The time between checkpoints; by default 120.
        wandb: Weights & Biases: `mode` (auto, online, offline or disabled), `project` and more.
        verbose: Print every table with its explanation.

    Returns:
        The finished run.
    """
    options = {name: value for name, value in locals().items() if name not in ("configs", "config")}

    from ltood.api.job.contained import run_job
    from ltood.api.job.training import TrainingJob

    return run_job(TrainingJob, train, as_configs(configs, config), options)
