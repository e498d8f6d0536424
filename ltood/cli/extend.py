"""ltood extend"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import yaml

from ltood.cli import BAD_INPUT
from ltood.cli.arguments import add_model_arguments, command_parser, stated_cost
from ltood.errors import InputError, require
from ltood.run.folder import RunFolder

_OOD = "--data.ood"


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("extend", f"{_OOD}.NAME SOURCE adds an OOD set, and may be repeated.")
    parser.add_argument("runs", nargs="+", type=Path, help="finished runs' folders, or folders of them")
    parser.add_argument("--detectors", help="such as '[knn, {name: hpm, ridge: 1.0e-4, label: hpm_small}]', or all")
    parser.add_argument(_OOD, dest="ood", action="append", default=[], help="such as '{mine: photos/}'")
    parser.add_argument(
        "--data.root", dest="root", type=Path, help="where the data lies, if not where the run found it"
    )
    parser.add_argument("--tune", choices=("true", "false"), help="tune the new detectors (as the run did)")
    parser.add_argument("--train_seconds", type=float, help="the whole training's wall time, for a run with no cost")
    parser.add_argument("--train_devices", type=int, default=1, help="how many devices that training used (1)")
    parser.add_argument("--train_device_name", default="unnamed device", help="which device that was")
    add_model_arguments(parser)
    return parser


def _value(text: str, option: str) -> Any:
    """A list or mapping is YAML. Anything else is taken as it is."""
    try:
        return yaml.safe_load(text) if text.lstrip().startswith(("[", "{")) else text
    except yaml.YAMLError as error:
        raise InputError(f"{option} is not YAML: {' '.join(str(error).split())}") from error


def _take_named_sets(args: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The other arguments, and the sources of `--data.ood.NAME SOURCE`."""
    others, sources = [], {}
    remaining = iter(args)
    for arg in remaining:
        if not arg.startswith(f"{_OOD}."):
            others.append(arg)
            continue
        option, has_value, text = arg.partition("=")
        text = text if has_value else next(remaining, "")
        require(text, f"{option} needs a source")
        sources[option.removeprefix(f"{_OOD}.")] = _value(text, option)
    return others, sources


def _located(source: Any, name: str, root: Path | None) -> dict[str, Any]:
    """With a path that holds from any folder. One that is not found from here is left to the run's `data.root`."""
    source = {"path": source} if isinstance(source, str) else source
    require(isinstance(source, dict) and source.get("path"), f"data.ood.{name} must be a path, or a mapping with one")
    found = {key: (root or Path()) / os.path.expanduser(source[key]) for key in ("path", "images") if key in source}
    return source | {key: os.path.abspath(path) for key, path in found.items() if path.exists() or "*" in path.name}


def _run_folders(paths: list[Path]) -> list[RunFolder]:
    folders = []
    for path in paths:
        inner = [RunFolder(child) for child in sorted(path.iterdir())] if path.is_dir() else []
        inner = [folder for folder in inner if folder.is_finished]
        if path.is_dir() or len(paths) == 1 or not path.exists():  # `runs/*` also catches a report
            folders += inner if inner and not RunFolder(path).is_finished else [RunFolder(path)]
    return folders


def main(args: list[str]) -> int:
    args, sources = _take_named_sets(args)
    options = _parser().parse_intermixed_args(args)
    for text in options.ood:
        require(isinstance(named := _value(text, _OOD), dict), f"{_OOD} takes a mapping; or write {_OOD}.NAME SOURCE")
        sources |= named

    from ltood import plugins
    from ltood.data.images import CORES
    from ltood.detectors import parse_detectors
    from ltood.pipeline.extension import Additions, Extension
    from ltood.reporting.publish import write_run_report
    from ltood.run.lock import locked
    from ltood.runtime.devices import usable_device

    plugins.load(options.plugin)
    seconds = options.train_seconds
    additions = Additions(
        detectors=parse_detectors(_value(options.detectors, "--detectors")) if options.detectors else {},
        ood={str(name): _located(source, name, options.root) for name, source in sources.items()},
        cost=None if seconds is None else stated_cost(seconds, options.train_devices, options.train_device_name),
        tune=None if options.tune is None else options.tune == "true",
        root=options.root,
        network=options.network,
    )
    require(additions, f"Nothing to add: give --detectors, {_OOD}.NAME SOURCE or --train_seconds")
    folders, device = _run_folders(options.runs), usable_device(options.device)
    for folder in folders:  # no run is changed if the command does not suit them all
        additions.lacking_in(folder)
    status = 0
    for path in (folder.path for folder in folders):
        try:
            with locked(folder := RunFolder(path)):
                lacking = additions.lacking_in(folder)
                if not lacking:
                    print(f"{folder} has all of these already.")
                    continue
                results = Extension(folder, lacking, device, workers=min(CORES, 16)).run()
                write_run_report(folder)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            status = BAD_INPUT
            continue
        print(f"{folder}: added {', '.join(_described(lacking, results))}.")
    return status


def _described(additions: Any, results: Any) -> list[str]:
    parts = []
    for label in additions.detectors:
        if label in results["skipped"]:
            parts.append(f"no {label} ({results['skipped'][label]})")
        else:
            mean = results["detectors"][label]["mean"]
            parts.append(f"{label} (mean AUROC {mean['auroc']:.2f})" if mean else label)
    for name in additions.ood:
        size, copies = results["data"]["sizes"][f"ood_{name}"], results["data"]["left_out"].get(f"ood_{name}", {})
        left_out = f"; {sum(copies.values()):,} copies of other sets' images are left out" if copies else ""
        parts.append(f"the OOD set {name} ({size:,} images{left_out})")
    return [*parts, "the cost"] if additions.cost else parts
