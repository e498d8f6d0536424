"""ltood doctor"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ltood.api.config.parser import RunCLI
from ltood.api.job.trainer import as_list, hardware, make_trainer, process_count
from ltood.cli import train
from ltood.data.duplicates.checks import identified
from ltood.data.duplicates.roles import example_of, find_copies, option_of
from ltood.data.splitting.longtail import shot_groups
from ltood.data.splitting.splits import Splits
from ltood.errors import InputError
from ltood.evaluation.summary import versions
from ltood.methods import Frozen
from ltood.methods.engine.trainer_settings import require_fixed_steps, require_float32_weights
from ltood.pipeline.finish import require_evaluable
from ltood.reporting.outputs.tracking import Tracking, has_credentials, without_key

MOST_BARS = 20


def counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def set_names(splits: Splits) -> dict[str, str]:
    return {key: option_of(role, key).removeprefix("data.") for role, key, _ in splits.items()}


def shared_images(splits: Splits) -> Iterator[str]:
    """By the same identity and rule as a run's."""
    names = set_names(splits)
    for key, copies in find_copies(splits).items():
        for rival, mask in copies.items():
            yield (
                f"{names[rival]} and {names[key]} share {counted(mask.sum(), 'identical image')}, such as "
                f"{example_of(splits, key, rival, mask)}. A run leaves the copies out of {names[key]}, or refuses that "
                "set if they are most of it."
            )


def histogram(splits: Splits) -> Iterator[str]:
    counts = splits.counts
    order = np.argsort(-counts, kind="stable")
    shown = order[np.unique(np.linspace(0, len(order) - 1, MOST_BARS).round().astype(int))]
    groups = ", ".join(f"{mask.sum()} {name}-shot" for name, mask in shot_groups(counts).items())
    yield (
        f"{groups} classes; {len(shown)} of them, evenly spaced by size:"
        if len(shown) < len(order)
        else f"{groups} classes:"
    )
    for label in shown:
        bar = "#" * int(np.ceil(40 * counts[label] / counts.max()))
        yield f"  {splits.classes[label] if splits.classes else str(label):<20.20} {counts[label]:>7} {bar}"


def wandb_status(tracking: Tracking) -> str:
    if (mode := tracking.chosen_mode()) in ("disabled", "offline"):
        return mode
    try:
        if not has_credentials():
            return "no credentials, so runs log offline; `wandb login` changes that"
        import wandb

        wandb.login(prompt=False, verify=True)
    except Exception as error:  # wandb raises many kinds
        raise InputError(f"{without_key(error)}. Runs would log offline.") from None
    return "online"


def main(args: list[str]) -> int:
    cli = RunCLI("doctor", args)
    method, data = cli.model, cli.datamodule
    problems = []

    def problem(what: str, cause: object) -> None:
        problems.append(what)
        print(f"PROBLEM  {what}: {cause}")

    @contextmanager
    def checking(what: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            problem(what, error)

    print("Versions: " + ", ".join(f"{name} {version}" for name, version in versions().items()))
    with checking("W&B"):
        print(f"W&B: {wandb_status(cli.config_init['wandb'])}")
    with checking("Output"):
        if cli.config["output"]:
            _check_writable(cli.folder.path)
    with checking("Devices"), tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(cli.trainer_options, Path(scratch), [], [], has_idle_parameters=False)
        print(f"Devices: {hardware(trainer)}, {trainer.precision}; {torch.cuda.device_count()} GPUs")
        require_float32_weights(trainer.precision)
        require_fixed_steps(as_list(cli.trainer_options["callbacks"]))
        train.require_even_batches(cli, process_count(trainer))
    with checking("Data"):
        request = method.request(data, training=True)
        assert request.preprocessing is not None
        splits = identified(data.listed(request), request.preprocessing, everything=True)
        names = set_names(splits)
        print("Images: " + ", ".join(f"{names[key]} {len(images):,}" for key, images in splits.by_key().items()))
        if splits.preprocessing and splits.preprocessing.bits:
            print(f"The 16-bit training images use {splits.preprocessing.bits} bits, so all are read at that scale.")
        print("\n".join(histogram(splits)))
        for overlap in shared_images(splits):
            problem("Overlap", overlap)
        require_evaluable(splits, cli.options, is_frozen=isinstance(method, Frozen))
        with checking("Model"):
            method.prepare_on(splits, data.batch_size, training=True)
    print(f"{counted(len(problems), 'problem')} found.")
    return 1 if problems else 0


def _check_writable(output: Path) -> None:
    nearest = next(path for path in (output.absolute(), *output.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {output}: {error.strerror}") from error
