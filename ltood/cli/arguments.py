"""Options that several commands share. This module imports nothing heavy, so that --help answers at once."""

import argparse
import math
from pathlib import Path

from ltood.cli.usage import COMMANDS
from ltood.errors import require
from ltood.provenance import Cost


def command_parser(command: str, epilog: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"ltood {command}", description=COMMANDS[command], epilog=epilog, allow_abbrev=False)


def add_model_arguments(parser: argparse.ArgumentParser, device: bool = True) -> None:
    """What it takes to open a finished run's model and detectors."""
    parser.add_argument(
        "--plugin", action="append", default=[], help="a file with detectors or backbones that the run used"
    )
    parser.add_argument("--network", help="the FILE.py:NAME that the run was evaluated with, if it was")
    if device:
        parser.add_argument("--device", help="such as cpu or cuda:1 (the first GPU, if there is one)")


def add_threshold_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("--detector", help="one that the run evaluated (the run's default)")
    parser.add_argument(
        "--keep", type=float, help="percentage of ID images to accept (the run's: 95 unless it was set)"
    )


def stated_cost(seconds: float, devices: int, device_name: str) -> Cost:
    require(0 < seconds < math.inf and devices > 0, "--train_seconds and --train_devices must be positive")
    return {"train_seconds": seconds, "devices": devices, "device_name": device_name, "stated": True}
