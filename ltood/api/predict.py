"""Classifying new images with a finished run, into a CSV file."""

import csv
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ltood import files
from ltood.api.hints import StrPath, as_paths
from ltood.errors import require

COLUMNS = ("file", "class", "score", "decision", "error", "confidence", "p_value")
FIRST_COLUMNS = COLUMNS[:5]  # every release has written these
PAGE_TITLE = b"<title>ltood: rejected images</title>"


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
        images: Image files, folders of them, or any source that `train` takes.
        output: The CSV file to write. An existing file is replaced only if it holds earlier predictions.
        page: An HTML page of the rejected images to write as well. It too replaces only its own kind.
        detector: One that the run evaluated; by default the run's default.
        keep: The percentage of ID images to accept; by default the run's, which is 95 unless it was set.
        plugin: A Python file with detectors or backbones that the run used.
        network: The `FILE.py:NAME` that the run was evaluated with, if it was.
        device: Such as `cpu` or `cuda:1`; by default the first GPU, if there is one.

    Returns:
        How many images were accepted, rejected and unreadable.
    """
    output, page = Path(output).expanduser(), Path(page).expanduser() if page else None
    files.require_replaceable(output, "an earlier table of predictions", _holds_predictions)
    given = [images] if isinstance(images, Mapping) else as_paths(images)
    paths = [Path(one.get("path", "") if isinstance(one, Mapping) else one) for one in given]
    is_input = output.exists() and any(path.exists() and path.samefile(output) for path in paths)
    require(not is_input, f"{output} lists the images to predict, so it stays. Choose another name.")
    if page:
        require(page.suffix.lower() in (".html", ".htm"), "--page must be an .html file")
        require(page.resolve() != output.resolve(), "--page and --output must be two files")
        files.require_replaceable(page, "an earlier page of rejected images", _holds_page)

    from ltood import plugins
    from ltood.reporting.outputs.terminal import print_threshold
    from ltood.reporting.outputs.text import for_csv
    from ltood.runtime.progress import note, progress
    from ltood.serving.predictor import Predictor

    plugins.load(as_paths(plugin))
    predictor = Predictor(run, detector, keep, device, network)
    _refuse_source(output, predictor.folder.read_config() or {})
    print_threshold(predictor.folder, predictor.label, predictor.operating_point)
    review = None
    if page:
        from ltood.serving.review import Review

        review = Review(predictor)
    decisions = Counter[str]()
    with files.atomic(output, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for seen in progress(predictor.look_at(given), "Predicting", unit="image"):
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


def _holds_predictions(path: Path) -> bool:
    """Return whether a file has the header that `predict` writes. One with a column of the user's own has not."""
    with open(path, "rb") as file:
        return file.readline(1000).rstrip() in [",".join(names).encode() for names in (COLUMNS, FIRST_COLUMNS)]


def _holds_page(path: Path) -> bool:
    with open(path, "rb") as file:
        return PAGE_TITLE in file.read(2000)


def _refuse_source(output: Path, config: Mapping[str, object]) -> None:
    """Refuse an output that the run's data was read from. Corrected predictions are a valid table of labels."""
    from ltood.settings import flatten

    data = config.get("data")
    if output.exists() and isinstance(data, dict):
        for key, value in flatten(data).items():
            source = Path(os.path.expanduser(data.get("root") or ""), os.path.expanduser(str(value)))
            is_source = os.path.isfile(source) and source.samefile(output)
            require(not is_source, f"{output} is the run's data.{key}, so it stays. Choose another name.")
