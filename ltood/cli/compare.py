"""ltood compare"""

import argparse
import difflib
import sys
from collections.abc import Iterable
from pathlib import Path

from ltood.api.studies.grid import Job, Study, shipped_methods
from ltood.api.studies.runner import run_jobs
from ltood.api.studies.slots import share_machine
from ltood.cli import report
from ltood.cli.usage import COMMANDS
from ltood.errors import InputError, require


def _parser() -> argparse.ArgumentParser:
    epilog = "Other options go to `ltood train`, after each method's overlay. Finished runs are skipped."
    parser = argparse.ArgumentParser(
        "ltood compare", description=COMMANDS["compare"], epilog=epilog, allow_abbrev=False
    )
    add = parser.add_argument
    add("--config", action="append", required=True, help="the data recipe; may be repeated")
    methods = f"all, overlay files, a plug-in's methods, or some of: {', '.join(shipped_methods())}"
    add("--methods", nargs="+", default=[], help=f"{methods} (the config's own)")
    add("--seeds", nargs="+", type=int, default=[0], help="(0)")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help="an option of train and its values; repeatable")
    add("--parallel", type=int, metavar="N", help="runs at a time, each on its own GPU or cores (one a GPU, or 1)")
    add("--shard", metavar="I/N", help="of N equal parts of the study, train only part I, from 0; for array jobs")
    add("--plugin", action="append", default=[], metavar="FILE", help="your detectors, methods or backbones")
    add("--output", type=Path, required=True, help="the folder for the runs and report.html")
    add("--no_report", action="store_true", help="only train, as a sweep's agents do")
    add("--dry_run", action="store_true", help="print each run's command and train nothing")
    return parser


def _shard(jobs: list[Job], text: str) -> list[Job]:
    part, _, parts = text.partition("/")
    is_valid = part.isdecimal() and parts.isdecimal() and int(part) < int(parts)
    require(is_valid, f"--shard must be I/N with I from 0 to N - 1, such as 0/4, and not {text}")
    return jobs[int(part) :: int(parts)]


def _refuse_mistyped(own: Iterable[str], train_args: list[str]) -> None:
    """A near miss of one of compare's options would otherwise go to every run, and fail each."""
    for flag in (arg.partition("=")[0] for arg in train_args if arg.startswith("--")):
        if meant := difflib.get_close_matches(flag, [f"--{name}" for name in own], n=1, cutoff=0.85):
            raise InputError(f"Unknown option {flag}. Did you mean {meant[0]}?")


def main(args: list[str]) -> int:
    options, train_args = _parser().parse_known_args(args)
    _refuse_mistyped(vars(options), train_args)
    study = Study(options.config, options.methods, options.seeds, options.vary, options.plugin, train_args)
    jobs = study.jobs(options.output)
    if options.shard:
        jobs = _shard(jobs, options.shard)
    if options.dry_run:
        for job in jobs:
            print(job.command_line)
        return 0
    try:
        failed = run_jobs(jobs, share_machine(jobs, options.parallel), options.output / "logs")
    except KeyboardInterrupt:
        print("\nInterrupted. Repeat the command to finish what is left.", file=sys.stderr)
        raise
    finished = [str(job.folder.absolute()) for job in jobs if job not in failed]
    if finished and not options.no_report and not options.shard:
        report.main([*finished, f"--output={options.output / 'report.html'}"])
    if failed:
        folders = ", ".join(str(job.folder) for job in failed)
        print(f"error: {len(failed)} of {len(jobs)} runs failed: {folders}", file=sys.stderr)
    return 1 if failed else 0
