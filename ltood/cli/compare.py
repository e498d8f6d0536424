"""ltood compare"""

import argparse
import subprocess
import sys
from pathlib import Path

from ltood.cli import ALREADY_FINISHED, report
from ltood.cli.configs import find_config, shipped
from ltood.cli.usage import COMMANDS
from ltood.errors import unknown


def _overlay(method: str, known: list[str]) -> str:
    if method in known:
        return f"methods/{method}"
    if not method.endswith((".yaml", ".yml")):
        raise unknown("method", method, known)
    return str(find_config(method))


def main(args: list[str]) -> int:
    known = [name.removeprefix("methods/") for name in shipped() if name.startswith("methods/")]
    epilog = "Other options go to `ltood train`, after each method's overlay. Finished runs are skipped."
    parser = argparse.ArgumentParser(
        "ltood compare", description=COMMANDS["compare"], epilog=epilog, allow_abbrev=False
    )
    parser.add_argument("--config", action="append", required=True, help="the data recipe; may be repeated")
    parser.add_argument(
        "--methods", nargs="+", required=True, help=f"all, overlay files, or some of: {', '.join(known)}"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="(0)")
    parser.add_argument("--output", type=Path, required=True, help="the folder for the runs and report.html")
    parser.add_argument("--no_report", action="store_true", help="only train, as a sweep's agents do")
    options, rest = parser.parse_known_args(args)
    recipe = [part for name in options.config for part in ("--config", str(find_config(name)))]
    methods = [name for name in known if "/" not in name] if options.methods == ["all"] else options.methods
    overlays = {method: _overlay(method, known) for method in methods}

    finished, failed = list[str](), list[str]()
    jobs = [(method, seed) for seed in options.seeds for method in overlays]
    for i, (method, seed) in enumerate(jobs, 1):
        run = options.output / f"{method.removesuffix('.yaml').replace('/', '_').strip('._')}-seed{seed}"
        print(f"\n[{i}/{len(jobs)}] {run}", flush=True)
        # A process each: no run inherits another's warm caches, or its failure.
        train = [*recipe, "--config", overlays[method], *rest, "--seed_everything", str(seed), "--output", str(run)]
        status = subprocess.run([sys.executable, "-m", "ltood", "train", *train]).returncode
        if status == ALREADY_FINISHED:
            print("Skipped.")
        (finished if status in (0, ALREADY_FINISHED) else failed).append(str(run))
    if finished and not options.no_report:
        report.main([*finished, "--output", str(options.output / "report.html")])
    if failed:
        print(f"error: {len(failed)} of {len(jobs)} runs failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
