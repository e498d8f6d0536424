"""`ltood.extend`: add detectors, OOD sets or a cost to finished runs."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ltood.api.hints import Detectors, Module, Section, StrPath, as_paths
from ltood.errors import InputError, RunError, require, unknown

if TYPE_CHECKING:
    from ltood.api.finished import Run


def extend(
    runs: StrPath | Sequence[StrPath],
    *,
    detectors: Detectors | None = None,
    data: Section | None = None,
    tune: bool | None = None,
    train_seconds: float | None = None,
    train_devices: int = 1,
    train_device_name: str = "unnamed device",
    plugin: Sequence[StrPath] = (),
    network: str | Callable[..., Module] | None = None,
    device: str | None = None,
) -> "list[Run]":
    """Add detectors, OOD sets or a cost to finished runs.

    Every earlier figure stays as it is. On the command line, `--data.ood.NAME SOURCE` adds an OOD set.

    Args:
        runs: Finished runs' folders, or folders of them.
        detectors: Such as `[knn, {name: hpm, ridge: 1.0e-4, label: hpm_small}]`, or all.
        data: `ood`, new sets by name; and `root`, where the data lies if not where the run found it.
        tune: Tune the new detectors; by default as the run did.
        train_seconds: The whole training's wall time, for a run with no cost.
        train_devices: How many devices that training used.
        train_device_name: Which device that was.
        plugin: A Python file with detectors, heads or backbones.
        network: The FILE.py:NAME that the run was evaluated with, if it was.
        device: Such as cpu or cuda:1; by default the first GPU, if there is one.

    Returns:
        The runs.
    """
    from ltood import plugins
    from ltood.api.finished import Run
    from ltood.detectors import parse_detectors
    from ltood.pipeline.extension import Additions, extend_run
    from ltood.provenance import stated_cost
    from ltood.reporting.grouping.runs import find_folders
    from ltood.runtime.devices import usable_device

    plugins.load(as_paths(plugin))
    section: dict[str, Any] = dict(data or {})
    for key in section.keys() - {"ood", "root"}:
        raise unknown("key of data", key, ["ood", "root"])
    root = Path(section["root"]).expanduser() if section.get("root") else None
    require(isinstance(section.get("ood", {}), Mapping), "data.ood takes a mapping; or write --data.ood.NAME SOURCE")
    additions = Additions(
        detectors=parse_detectors(detectors) if detectors else {},
        ood={str(name): _located(source, name, root) for name, source in section.get("ood", {}).items()},
        cost=None if train_seconds is None else stated_cost(train_seconds, train_devices, train_device_name),
        tune=tune,
        root=root,
        network=network,
    )
    require(additions, "Nothing to add: give --detectors, --data.ood.NAME SOURCE or --train_seconds")
    folders, place = find_folders([Path(run) for run in as_paths(runs)]), usable_device(device)
    for folder in folders:  # no run is changed if the call does not suit them all
        additions.lacking_in(folder)
    errors: list[InputError | RunError] = []
    for folder in folders:
        try:
            print(extend_run(folder.path, additions, place))
        except (InputError, RunError) as error:
            errors.append(error)
    if errors:
        raise type(errors[0])("\n".join(map(str, errors)))
    return [Run(folder.path) for folder in folders]


def _located(source: object, name: str, root: Path | None) -> dict[str, Any]:
    """Return a source whose path holds from any folder. One that is not found is left to the run's `data.root`."""
    source = {"path": os.fspath(source)} if isinstance(source, str | os.PathLike) else source
    if not (isinstance(source, dict) and source.get("path")):
        raise InputError(f"data.ood.{name} must be a path, or a mapping with one")

    def located(given: StrPath | list[StrPath]) -> object:
        if isinstance(given, list):
            return [located(one) for one in given]
        path = (root or Path()) / os.path.expanduser(given)
        return os.path.abspath(path) if path.exists() or "*" in path.name else given

    return source | {key: located(source[key]) for key in ("path", "images") if key in source}
