"""ltood train"""

from lightning.pytorch import Trainer

from ltood.callbacks import OODEvaluation, TrainingCost
from ltood.callbacks.checkpoint import TimedCheckpoint
from ltood.callbacks.progress import TrainingProgress
from ltood.cli import folder, lifecycle
from ltood.cli.parser import RunCLI
from ltood.errors import require
from ltood.evaluation import storage
from ltood.models.checkpoints import load_classifier
from ltood.progress import is_first_process, note


def check(cli: RunCLI, trainer: Trainer, evaluation: OODEvaluation) -> None:
    """Build the model and read every source that the run will need."""
    method, data, devices = cli.model, cli.datamodule, trainer.num_devices * trainer.num_nodes
    require(
        data.batch_size % devices == 0 and data.batch_size >= 2 * devices,
        f"data.batch_size is {data.batch_size} over all devices, which {devices} cannot share equally, 2 or more each",
    )
    require(trainer.max_epochs != 0 and trainer.max_steps != 0, "trainer.max_epochs and max_steps cannot be 0")
    method.prepare(data)
    evaluation.check(method.classifier, data, is_first_process())
    if is_first_process():
        method.classifier.provenance.train_fingerprint = data.train.fingerprint()
        if method.aux:
            data.check(method.aux, method.preprocessing, for_training=True)


def main(args: list[str]) -> None:
    cli = RunCLI("train", args)
    config, output, data = cli.resolved(), cli.output, cli.datamodule
    evaluation, last, final = cli.make_evaluation(), output / folder.LAST, output / storage.MODEL
    callbacks = [TrainingProgress()] * (config["trainer"]["enable_progress_bar"] is not False)
    saver = [TimedCheckpoint(last, config["checkpoint_seconds"])] * (
        config["trainer"]["enable_checkpointing"] is not False
    )
    trainer = cli.make_trainer([TrainingCost(), *callbacks, evaluation, *saver])
    with lifecycle.holding(cli, trainer, config):
        check(cli, trainer, evaluation)
        record = cli.model.classifier.provenance
        lifecycle.begin(cli, config, record.method, data.title)
        if is_first_process():
            record.recipe = folder.recipe_id(config, cli.model.aux)
            folder.write_splits(output, data)
        if final.exists():
            note(f"{final} is trained already; evaluating it.")
            lifecycle.evaluate_model(trainer, evaluation, load_classifier(final))
        else:
            counts = f"{len(data.train):,} images in {data.num_classes} classes"
            note(f"{'Resuming' if last.exists() else 'Training'} {record.method} on {data.title}: {counts}.")
            trainer.fit(cli.model, datamodule=data, ckpt_path=last if last.exists() else None, weights_only=True)
        if is_first_process():
            last.unlink(missing_ok=True)
