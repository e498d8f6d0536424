"""ltood predict"""

import csv
import sys
from collections import Counter
from pathlib import Path

from ltood import files
from ltood.cli.arguments import add_model_arguments, add_threshold_arguments, command_parser
from ltood.errors import require
from ltood.runtime.progress import progress

COLUMNS = ("file", "class", "score", "decision", "error", "confidence", "p_value")


def main(args: list[str]) -> int:
    epilog = "Exit status 1 means that some files could not be read; the other rows are written all the same."
    parser = command_parser("predict", epilog)
    add_threshold_arguments(parser)
    parser.add_argument("images", nargs="+", help="image files, or folders of them")
    parser.add_argument("--output", type=Path, required=True, help="the CSV file to write")
    parser.add_argument("--page", type=Path, help="also write an HTML page of the rejected images")
    add_model_arguments(parser)
    options = parser.parse_intermixed_args(args)
    output, page = options.output, options.page
    require(output.suffix.lower() == ".csv" or not output.exists(), f"{output} exists and is no CSV file, so it stays")
    require(not page or page.suffix.lower() in (".html", ".htm"), "--page must be an .html file")

    from ltood import plugins
    from ltood.reporting.outputs.terminal import print_threshold
    from ltood.reporting.outputs.text import for_csv
    from ltood.serving.predictor import Predictor

    plugins.load(options.plugin)
    predictor = Predictor(options.run, options.detector, options.keep, options.device, options.network)
    print_threshold(predictor.folder, predictor.label, predictor.operating_point)
    review = None
    if page:
        from ltood.serving.review import Review

        review = Review(predictor)
    tally = Counter[str]()
    with files.atomic(output, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for seen in (bar := progress(predictor.look_at(options.images), "Predicting", unit="image")):
            p = seen.prediction
            decision = "unreadable" if p.error else "accept" if p.accepted else "reject"
            name, label, error = (for_csv(text or "") for text in (p.file, p.label, p.error))
            writer.writerow([name, label, p.score, decision, error, p.confidence, p.p_value])
            tally[decision] += 1
            if p.error:
                bar.write(f"unreadable: {p.file}: {p.error}", file=sys.stderr)
            if review:
                review.add(seen)
    print(f"\n{output}: {tally['accept']} accepted, {tally['reject']} rejected, {tally['unreadable']} unreadable.")
    if review:
        review.write(page)
        print(f"Rejected images: {page}")
    return 1 if tally["unreadable"] else 0
