"""What train and evaluate do around their work."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ltood.callbacks import OODEvaluation
from ltood.cli import cluster, folder
from ltood.cli.parser import RunCLI
from ltood.models.classifier import Classifier
from ltood.progress import is_first_process


@contextmanager
def holding(cli: RunCLI, trainer: Trainer, config: dict[str, Any]) -> Iterator[None]:
    """The first process holds the run's folder and ends its W&B run."""
    with cluster.job(trainer), folder.claimed(cli.output, config) if is_first_process() else nullcontext():
        status = 1
        try:
            yield
            status = 0
        finally:
            if cli.wandb:
                cli.wandb.finish(status)


def begin(cli: RunCLI, config: dict[str, Any], method: str, dataset: str) -> None:
    """Once the inputs have passed their checks, so that a mended command is not taken for a changed one."""
    if is_first_process():
        folder.write_config(cli.output, config)
        if cli.wandb:
            cli.wandb.start(config | {"method": method, "dataset": dataset})


class _Frozen(LightningModule):
    """Lets Lightning start the processes and place the model, for a run with nothing left to train."""

    def __init__(self, classifier: Classifier, evaluation: OODEvaluation) -> None:
        super().__init__()
        self.classifier, self.evaluation = classifier, evaluation

    def test_step(self, batch: Any) -> None:
        pass

    def on_test_end(self) -> None:
        self.evaluation.evaluate(self.trainer, self.classifier)


def evaluate_model(trainer: Trainer, evaluation: OODEvaluation, classifier: Classifier) -> None:
    trainer.test(_Frozen(classifier, evaluation), dataloaders=range(1), verbose=False)
