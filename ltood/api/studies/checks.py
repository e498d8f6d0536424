"""What a study learns by parsing its runs' configs as `train` does. That needs torch, so it is done only if need be."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ltood.errors import InputError, require
from ltood.settings import training_settings

if TYPE_CHECKING:
    from ltood.api.config.parser import RunConfig
    from ltood.api.studies.grid import Job


class Variant(NamedTuple):
    """One entry of --methods."""

    varied: list[str]  # the keys of --vary that it has
    differing: list[str]  # the settings that tell its runs from the study's others of the same method


def _parsed(args: Sequence[str]) -> "RunConfig":
    from ltood.api.config.parser import RunConfig
    from ltood.api.job.contained import contained

    with contained():
        return RunConfig(list(args))


def variants_of(commands: list[list[str]], keys: list[str], has_own_overlays: bool) -> list[Variant]:
    """Return a `Variant` for each method's arguments, and refuse a key of --vary that no method has."""
    names = {key: key.replace(".init_args.", ".") for key in keys}
    options = {key: name.split(".")[1] for key, name in names.items() if name.startswith("model.")}
    if not (options or has_own_overlays) or {"model", "model.class_path"} & {*keys}:
        return [Variant(keys, list(names.values()))] * len(commands)
    configs = [_parsed(command) for command in commands]
    settings = [training_settings(one.resolved(), None, None, one.model.usual_options()) for one in configs]
    variants = []
    for config in configs:
        varied = [key for key in keys if key not in options or options[key] in config.config["model.init_args"]]
        alike = [one for one, other in zip(settings, configs, strict=True) if other.model.title == config.model.title]
        differing = [key for one in alike for key in one if any(other.get(key) != one[key] for other in alike)]
        variants.append(Variant(varied, list(dict.fromkeys([*map(names.__getitem__, varied), *differing]))))
    for key in options:
        require(any(key in variant.varied for variant in variants), f"--vary: none of these methods has {key}")
    return variants


def require_runnable(jobs: "Sequence[Job]") -> None:
    """Refuse, all at once, the runs that `train` would refuse without reading an image or looking for a device."""
    verdicts: dict[tuple[str, ...], str | None] = {}
    faults = []
    for job in jobs:
        key = job.args if job.folder.exists() else job.args[:-2]  # in new folders, one seed stands for all
        if key not in verdicts:
            verdicts[key] = _fault(job)
        if verdicts[key]:
            faults.append(f"  {job.folder}: {verdicts[key]}")
    require(not faults, "\n".join([f"{len(faults)} of {len(jobs)} runs would fail:", *faults]))


def _fault(job: "Job") -> str | None:
    from ltood.methods import Method
    from ltood.models.backbones import is_known
    from ltood.run.lock import require_same_run

    try:
        config = _parsed(job.args)
        model = config.model
        require(config.scoring.detectors, "There are no detectors")
        require(is_known(model.backbone), f"Unknown backbone '{model.backbone}'")
        require_same_run(config.folder, config.resolved(), model.usual_options())
        if isinstance(model, Method):
            model.stages()
            model.require_outliers(config.datamodule)
    except InputError as error:
        return str(error)
    return None
