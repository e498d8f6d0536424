"""How long the short commands take, against Python importing torch and timm.

    python benchmarks/startup.py RUN IMAGE

Each time is the median of the rounds, in which the three commands take turns.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASE = "import torch, timm"


def seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a finished run's folder")
    parser.add_argument("image", help="one image file")
    parser.add_argument("--rounds", type=int, default=3, help="(%(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        commands = {
            BASE: ["-c", BASE],
            "predict": ["-m", "ltood", "predict", options.run, options.image, f"--output={Path(scratch, 'a.csv')}"],
            "report": ["-m", "ltood", "report", options.run, f"--output={Path(scratch, 'a.html')}"],
        }
        rounds = [{name: seconds(command) for name, command in commands.items()} for _ in range(options.rounds)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in commands}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, {median / medians[BASE]:.2f} times the import")


if __name__ == "__main__":
    main()
