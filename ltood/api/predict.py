"""Classifying new images with a finished run, into a CSV file."""

import csv
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ltood import files
from ltood.api.hints import StrPath, as_paths
from ltood.errors import require

COLUMNS = ("file", "class", "score", "decision", "error", "confidence", "p_value")


class Tally(NamedTuple):
    """How many images got each decision."""

    accepted: int
    rejected: int
    unreadable: int


def predict(
    run: StrPath,
    images: StrPath | Sequence[StrPath],
    *,
    output: StrPath,
    page: StrPath | None = None,
    detector: str | None = None,
    keep: float | None = None,
    plugin: Sequence[StrPath] = (),
    network: str | None = None,
    device: str | None = None,
) -> Tally:
    """Classify new images, and accept or reject each.

    A file that cannot be read gets a row too, and makes the command's exit status 1.

    Args:
        run: A finished run's folder.
        images: Image files, or folders of them.
        output: The CSV file to write.
        page: An HTML page of the rejected images to write as well.
        detector: One that the run evaluated; by default the run's default.
        keep: The percentage of ID images to accept; by default the run's, which is 95 unless it was set.
        plugin: A Python file with detectors or backbones that the run used.
        network: The `FILE.py:NAME` that the run was evaluated with, if it was.
        device: Such as `cpu` or `cuda:1`; by default the first GPU, if there is one.

    Returns:
        How many images were accepted, rejected and unreadable.
    """
    output, page = Path(output).expanduser(), Path(page).expanduser() if page else None
    require(output.suffix.lower() == ".csv" or not output.exists(), f"{output} exists and is no CSV file, so it stays")
    require(not page or page.suffix.lower() in (".html", ".htm"), "--page must be an .html file")

    from ltood import plugins
    from ltood.reporting.outputs.terminal import print_threshold
    from ltood.reporting.outputs.text import for_csv
    from ltood.runtime.progress import note, progress
    from ltood.serving.predictor import Predictor

    plugins.load(as_paths(plugin))
    predictor = Predictor(run, detector, keep, device, network)
    print_threshold(predictor.folder, predictor.label, predictor.operating_point)
    review = None
    if page:
        from ltood.serving.review import Review

        review = Review(predictor)
    decisions = Counter[str]()
    with files.atomic(output, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for seen in progress(predictor.look_at(as_paths(images)), "Predicting", unit="image"):
            p = seen.prediction
            decision = "unreadable" if p.error else "accept" if p.accepted else "reject"
            name, label, error = (for_csv(text or "") for text in (p.file, p.label, p.error))
            writer.writerow([name, label, p.score, decision, error, p.confidence, p.p_value])
            decisions[decision] += 1
            if p.error:
                note(f"unreadable: {p.file}: {p.error}")
            if review:
                review.add(seen)
    if review and page:
        review.write(page)
    return Tally(decisions["accept"], decisions["reject"], decisions["unreadable"])
