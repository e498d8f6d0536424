"""ltood doctor"""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ltood.callbacks.cost import device_name
from ltood.cli import train
from ltood.cli.parser import RunCLI
from ltood.data import resident
from ltood.data.images import ImageSet, digest
from ltood.data.longtail import shot_groups
from ltood.data.module import LongTailData
from ltood.errors import InputError
from ltood.evaluation.record import versions
from ltood.preprocessing import Preprocessing
from ltood.progress import progress
from ltood.reporting.tracking import Tracking, has_credentials, without_key

MOST_BARS = 20


def pixel_digests(images: ImageSet, preprocessing: Preprocessing) -> dict[bytes, int]:
    """By what the network would see, so that a copy in another lossless format is found too."""
    if resident.is_small(images, preprocessing):
        arrays = iter(resident.pixels(images, preprocessing).numpy())
    else:
        arrays = (preprocessing.crop(images.open(i)) for i in range(len(images)))
    return {digest(a.tobytes()): i for i, a in enumerate(progress(arrays, f"Hashing {images}", total=len(images)))}


def shared_images(sets: dict[str, ImageSet], preprocessing: Preprocessing) -> Iterator[str]:
    found = {name: pixel_digests(images, preprocessing) for name, images in sets.items()}
    for first, second in itertools.combinations(sets, 2):
        if both := [key for key in found[first] if key in found[second]]:
            example = " = ".join(sets[name].name(found[name][both[0]]) for name in (first, second))
            yield f"{first} and {second} share {len(both)} identical image{'s' * (len(both) > 1)}, such as {example}"


def histogram(data: LongTailData) -> Iterator[str]:
    order, groups = np.argsort(-data.counts, kind="stable"), shot_groups(data.counts)
    shown = order[np.unique(np.linspace(0, len(order) - 1, MOST_BARS).round().astype(int))]
    yield (
        ", ".join(f"{mask.sum()} {name}-shot" for name, mask in groups.items())
        + " classes"
        + (f"; {len(shown)} of them, evenly spaced by size:" if len(shown) < len(order) else ":")
    )
    for label in shown:
        bar = "#" * int(np.ceil(40 * data.counts[label] / data.counts.max()))
        yield f"  {data.classes[label] if data.classes else str(label):<20.20} {data.counts[label]:>7} {bar}"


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
    cli, problems = RunCLI("doctor", args), []
    data = cli.datamodule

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
            _check_writable(cli.output)
    with tempfile.TemporaryDirectory() as scratch:
        cli.config["output"], trainer = scratch, None
        with checking("Devices"):
            trainer = cli.make_trainer([])
            name = device_name(trainer.strategy.root_device)
            print(f"Devices: {trainer.num_devices} × {name}, {trainer.precision}; {torch.cuda.device_count()} GPUs")
        with checking("Data"):
            trainer = trainer or cli.make_trainer([], accelerator="cpu", devices=1, num_nodes=1, strategy="auto")
            train.check(cli, trainer, cli.make_evaluation())
            sets = {"train": data.train, "val": data.val, "test": data.test, "aux": cli.model.aux}
            sets |= {f"{role}.{name}": s for role in ("ood", "ood_val") for name, s in getattr(data, role).items()}
            present = {name: images for name, images in sets.items() if images}
            print("Images: " + ", ".join(f"{name} {len(images):,}" for name, images in present.items()))
            print("\n".join(histogram(data)))
            for overlap in shared_images(present, cli.model.preprocessing):
                problem("Overlap", overlap)
    print(f"{len(problems)} problem{'s' * (len(problems) != 1)} found.")
    return 1 if problems else 0


def _check_writable(output: Path) -> None:
    try:
        tempfile.TemporaryFile(
            dir=next(p for p in (output.absolute(), *output.absolute().parents) if p.exists())
        ).close()
    except OSError as error:
        raise InputError(f"cannot write to {output}: {error.strerror}") from error
