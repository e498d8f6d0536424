"""ltood predict"""

import argparse
import csv
import sys
from collections import Counter
from pathlib import Path

from ltood import files
from ltood.cli.usage import COMMANDS
from ltood.errors import require
from ltood.progress import progress


def main(args: list[str]) -> int:
    epilog = "Exit status 1 means that some files could not be read; the other rows are written all the same."
    parser = argparse.ArgumentParser(
        "ltood predict", description=COMMANDS["predict"], epilog=epilog, allow_abbrev=False
    )
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("images", nargs="+", help="image files, or folders of them")
    parser.add_argument("--output", type=Path, required=True, help="the CSV file to write")
    parser.add_argument("--detector", help="one that the run evaluated (fusion, or else hpm)")
    parser.add_argument(
        "--keep", type=float, help="percentage of ID images to accept (the run's: 95 unless it was set)"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (the first GPU, if there is one)")
    options = parser.parse_intermixed_args(args)
    output = options.output
    require(
        output.suffix.lower() == ".csv" or not output.exists(),
        f"{output} exists and is no CSV file, so it is not replaced",
    )

    from ltood.evaluation.predictor import Predictor
    from ltood.reporting.tables import threshold_table
    from ltood.reporting.terminal import print_table
    from ltood.reporting.text import for_csv

    predictor = Predictor(options.run, options.detector, options.keep, options.device)
    print_table(threshold_table({predictor.label: predictor.operating_point}, predictor.results["calibration"]))
    tally = Counter[str]()
    with files.atomic(output, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "class", "score", "decision", "error"])
        for p in (bar := progress(predictor(options.images), "Predicting", unit="image")):
            decision = "unreadable" if p.error else "accept" if p.accepted else "reject"
            writer.writerow([for_csv(p.file), for_csv(p.label or ""), p.score, decision, for_csv(p.error or "")])
            tally[decision] += 1
            if p.error:
                bar.write(f"unreadable: {p.file}: {p.error}", file=sys.stderr)
    print(f"\n{output}: {tally['accept']} accepted, {tally['reject']} rejected, {tally['unreadable']} unreadable.")
    return 1 if tally["unreadable"] else 0
