"""The job of `doctor`: the checks of a training, and a description of what they found."""

from collections.abc import Iterator

import numpy as np
import torch

from ltood.api.config.objects import InMemory
from ltood.api.config.parser import RunConfig
from ltood.api.doctor import Diagnosis, doctor
from ltood.api.job.base import announcements
from ltood.api.job.contained import new_folder
from ltood.api.job.trainer import hardware
from ltood.api.job.training import TrainingJob
from ltood.data.duplicates.checks import identified
from ltood.data.duplicates.roles import example_of, find_copies, option_of, without_copies
from ltood.data.splitting.longtail import shot_groups
from ltood.data.splitting.make import list_splits
from ltood.data.splitting.splits import Splits
from ltood.errors import InputError, RunError
from ltood.evaluation.summary import versions
from ltood.reporting.outputs.tracking import Tracking, has_credentials, without_key

MOST_BARS = 20


def diagnose(args: list[str], in_memory: InMemory | None = None) -> Diagnosis:
    """Run every check of a training, even after one has failed."""
    config = RunConfig([f"--output={new_folder()}", *args], doctor, in_memory)
    found = Diagnosis()
    found.findings.append("Versions: " + ", ".join(f"{name} {version}" for name, version in versions().items()))
    found.findings.append(f"W&B: {_wandb_status(config.config_init['wandb'])}")
    job = TrainingJob(config)
    descriptions = {"Devices": _devices, "Data": _data}
    for subject, check in job.checks().items():
        try:
            check()
            found.findings.extend(descriptions[subject](job) if subject in descriptions else ())
        except (InputError, RunError) as error:
            found.problems.append(f"{subject}: {error}")
    return found


def _wandb_status(tracking: Tracking) -> str:
    if (mode := tracking.chosen_mode()) in ("disabled", "offline"):
        return mode
    try:
        if not has_credentials():
            return "no credentials, so runs log offline; `wandb login` changes that"
        import wandb

        wandb.login(prompt=False, verify=True)
    except Exception as error:  # wandb raises many kinds
        return f"{without_key(error)}. Runs would log offline."
    return "online"


def _devices(job: TrainingJob) -> Iterator[str]:
    yield f"Devices: {hardware(job.trainer)}, {job.trainer.precision}; {torch.cuda.device_count()} GPUs"


def _data(job: TrainingJob) -> Iterator[str]:
    """Describe the sets. This decodes every image, which a training does only as it goes."""
    splits, data = job.splits, job.config.datamodule
    names = {key: option_of(role, key).removeprefix("data.") for role, key, _ in splits.items()}
    yield from announcements(splits)
    yield from _histogram(splits)
    request = job.model.data_request() if job.is_trained else job.learner.training_request(data)
    listed = identified(list_splits(data.sources, request), job.model.preprocessing, everything=True)
    for key, copies in find_copies(listed).items():
        for rival, mask in copies.items():
            count = "1 identical image" if mask.sum() == 1 else f"{mask.sum():,} identical images"
            yield f"{names[rival]} and {names[key]} share {count}, such as {example_of(listed, key, rival, mask)}."
    without_copies(listed)


def _histogram(splits: Splits) -> Iterator[str]:
    counts = splits.counts
    order = np.argsort(-counts, kind="stable")
    shown = order[np.unique(np.linspace(0, len(order) - 1, MOST_BARS).round().astype(int))]
    groups = ", ".join(f"{mask.sum()} {name}-shot" for name, mask in shot_groups(counts).items())
    yield f"{groups} classes" + (f"; {len(shown)} of them, evenly spaced by size:" if len(shown) < len(order) else ":")
    for label in shown:
        bar = "#" * int(np.ceil(40 * counts[label] / counts.max()))
        yield f"  {splits.classes[label] if splits.classes else str(label):<20.20} {counts[label]:>7} {bar}"
