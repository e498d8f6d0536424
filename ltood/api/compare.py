"""`ltood.compare`: train a grid of methods, settings and seeds, and report on them together."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ltood.api.hints import SEVERAL, StrPath, as_paths
from ltood.errors import RunError, require

if TYPE_CHECKING:
    from ltood.api.finished import Run


def compare(
    *configs: StrPath,
    config: Sequence[StrPath] = (),
    output: StrPath,
    methods: Annotated[Sequence[str], SEVERAL] = (),
    seeds: Annotated[Sequence[int], SEVERAL] = (0,),
    vary: Sequence[str] | Mapping[str, Sequence[object]] = (),
    parallel: int | None = None,
    shard: str | None = None,
    plugin: Sequence[StrPath] = (),
    no_report: bool = False,
    dry_run: bool = False,
    **options: object,
) -> "list[Run]":
    """Train several methods over seeds, and report on them together.

    Each run is a process of its own, and finished ones are skipped. Other options go to `train`, after each method's
    overlay.

    Args:
        *configs: The data recipe, as config files or shipped configs by name.
        config: The data recipe; it may be repeated.
        output: The folder for the runs and report.html.
        methods: all, shipped methods such as pc_erm or pascl, overlay files, or a plug-in's; by default the config's.
        seeds: The seeds.
        vary: KEY=A,B: an option of train and its values, for the methods that have it; it may be repeated. In Python,
            also a mapping to lists.
        parallel: Runs at a time, each on its own GPU or cores; by default one for each GPU.
        shard: I/N: of N equal parts of the study, train only part I, from 0. It is for array jobs.
        plugin: A Python file with your own detectors, methods, heads or backbones.
        no_report: Only train, as a sweep's agents do.
        dry_run: Print each run's command and check its config, but train nothing.
        **options: Those of `train`. `arguments` takes them as the words of a command line.

    Returns:
        The finished runs.
    """
    from ltood.api.finished import Run
    from ltood.api.report import report
    from ltood.api.studies.checks import require_runnable
    from ltood.api.studies.grid import Study, shard_of
    from ltood.api.studies.runner import run_jobs
    from ltood.api.studies.slots import share_machine

    names = [*as_paths(configs), *as_paths(config)]
    require(names, "Give --config, the data recipe")
    if isinstance(vary, Mapping):
        vary = [f"{key}={','.join(map(_as_word, values))}" for key, values in vary.items()]
    folder = Path(output).expanduser()
    study = Study(names, as_paths(methods), list(seeds), as_paths(vary), as_paths(plugin), _train_arguments(options))
    jobs = shard_of(study.jobs(folder), shard) if shard else study.jobs(folder)
    if dry_run:
        print("\n".join(job.command_line for job in jobs))
        require_runnable(jobs)
        return []
    failed = run_jobs(jobs, share_machine(jobs, parallel), folder / "logs")
    finished = [job.folder.absolute() for job in jobs if job not in failed]
    if finished and not no_report and not shard:
        report(finished, output=folder / "report.html")
    if failed:
        raise RunError(f"{len(failed)} of {len(jobs)} runs failed: {', '.join(str(job.folder) for job in failed)}")
    return [Run(path) for path in finished]


def _as_word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _train_arguments(options: dict[str, object]) -> list[str]:
    words = options.pop("arguments", [])
    assert isinstance(words, list)
    if not options:  # and so torch is not imported
        return words
    from ltood.api.config.objects import as_arguments

    args, in_memory = as_arguments([], options)
    require(not in_memory.values, f"Each run is a process, which {', '.join(in_memory.values)} in memory cannot reach")
    return [*args, *words]
