"""ltood train"""

from lightning.pytorch import Callback

from ltood.api.config import format1
from ltood.api.config.parser import RunCLI
from ltood.api.job import cluster, lifecycle
from ltood.api.job.trainer import as_list, hardware, make_fabric, make_trainer, process_count
from ltood.callbacks import OODEvaluation, TrainingCost
from ltood.callbacks.checkpoint import TimedCheckpoint
from ltood.checkpoints.load import load_classifier
from ltood.errors import require
from ltood.evaluation.class_order import require_class_orders
from ltood.features.network import Network
from ltood.methods.engine.cuda_graphs import require_possible_graphs
from ltood.methods.engine.trainer_settings import require_fixed_steps, require_float32_weights
from ltood.pipeline.finish import request_of
from ltood.runtime.progress import is_first_process, note
from ltood.settings import training_settings


def evaluation_of(cli: RunCLI) -> OODEvaluation:
    options = {key: cli.config[key] for key in ("detectors", "every_n_epochs", "tune", "keep", "save_features")}
    return OODEvaluation(cli.folder.path, cli.datamodule, **options)


def require_even_batches(cli: RunCLI, devices: int) -> None:
    size = cli.datamodule.batch_size
    require(
        not cli.model.needs(0, 0).views or (size % devices == 0 and size >= 2 * devices),
        f"data.batch_size is {size} over all devices, which {devices} cannot share equally, 2 or more each",
    )


def main(args: list[str]) -> None:
    cli = RunCLI("train", args)
    config, folder, method, data = cli.resolved(), cli.folder, cli.model, cli.datamodule
    evaluation, loggers, options = evaluation_of(cli), cli.make_loggers(), cli.trainer_options
    callbacks: list[Callback] = [TrainingCost(), evaluation]
    if options["enable_checkpointing"] is not False and not options["barebones"]:
        callbacks.append(TimedCheckpoint(folder.last_checkpoint, config["checkpoint_seconds"]))
    trainer = make_trainer(options, folder.path, callbacks, loggers, has_idle_parameters=len(method.stages()) > 1)
    # The first process decides this before it starts the others, and writes the model only once they have all met.
    fabric = make_fabric(options) if folder.model_file.exists() else None
    with lifecycle.holding(folder, config, (fabric or trainer).strategy, loggers):
        if fabric:
            note(f"{folder.model_file} is trained already; evaluating it.")
            model = load_classifier(folder.model_file)
            splits = data.splits_for(request_of(model))
            evaluation.check(splits, model)
            require_class_orders(Network(model.to(fabric.strategy.root_device)), splits)
            lifecycle.begin(folder, config, loggers, model.provenance.method, splits.name)
            lifecycle.evaluate_trained(cli, fabric, model, splits, loggers)
        else:
            resumes = folder.last_checkpoint.exists()
            require_even_batches(cli, process_count(trainer))
            require_float32_weights(trainer.precision)
            require_fixed_steps(as_list(cli.trainer_options["callbacks"]))
            require_possible_graphs(method, trainer)
            method.prepare(data, bits=format1.bits_of(folder.last_checkpoint) if resumes else None)
            splits = method.splits
            evaluation.check(splits, method.classifier)
            method.config_settings = training_settings(config, process_count(trainer), trainer.precision)
            lifecycle.announce(splits)
            lifecycle.begin(folder, config, loggers, method.title, splits.name)
            note(
                f"{'Resuming' if resumes else 'Training'} {method.title} on {splits.name}: {len(splits.train):,} "
                f"images in {splits.num_classes} classes, on {hardware(trainer)}, in {trainer.precision}."
            )
            cluster.meet(trainer.strategy)
            trainer.fit(
                method, datamodule=data, ckpt_path=folder.last_checkpoint if resumes else None, weights_only=True
            )
            require(folder.is_finished or not is_first_process(), "The training ended before its first step")
        if is_first_process():
            folder.last_checkpoint.unlink(missing_ok=True)
