"""Classifying new images with a finished run, into a CSV file."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ltood import files
from ltood.api.hints import StrPath, as_paths
from ltood.errors import require

if TYPE_CHECKING:
    from ltood.serving.drift import Drift

COLUMNS = ("file", "class", "score", "decision", "error", "confidence", "p_value", "model")
PAGE_TITLE = b"<title>ltood: rejected images</title>"


class Tally(NamedTuple):
    """How many images got each decision, and how they compare with the reference."""

    accepted: int
    rejected: int
    unreadable: int
    drift: "Drift"


def predict(
    run: StrPath,
    images: StrPath | Sequence[StrPath],
    *,
    output: StrPath,
    page: StrPath | None = None,
    detector: str | None = None,
    keep: float | None = None,
    max_error: float | None = None,
    reference: StrPath | None = None,
    summary: StrPath | None = None,
    plugin: Sequence[StrPath] = (),
    network: str | None = None,
    device: str | None = None,
) -> Tally:
    """Classify new images, and accept or reject each.

    A file that cannot be read gets a row too, and makes the command's exit status 1. After a kill, the same
    command goes on where it stopped.

    Args:
        run: A finished run's folder.
        images: Image files, folders of them, or any source that `train` takes.
        output: The CSV file to write. An existing file is replaced only if it holds earlier predictions.
        page: An HTML page of the rejected images to write as well. It too replaces only its own kind.
        detector: One that the run evaluated; by default the run's default.
        keep: The percentage of ID images to accept; by default the run's, which is 95 unless it was set.
        max_error: Accept fewer, so that at most this percentage of the accepted known images is wrongly classified.
        reference: An earlier table of this model's predictions to compare with, in place of the held-out images.
        summary: A JSON file to write as well, with the counts and that comparison.
        plugin: A Python file with detectors or backbones that the run used.
        network: The `FILE.py:NAME` that the run was evaluated with, if it was.
        device: Such as `cpu` or `cuda:1`; by default the first GPU, if there is one.

    Returns:
        How many images were accepted, rejected and unreadable, and whether they have changed.
    """
    output = Path(output).expanduser()
    page, reference, summary = (Path(path).expanduser() if path else None for path in (page, reference, summary))
    given = [images] if isinstance(images, Mapping) else as_paths(images)
    inputs = [Path(one.get("path", "") if isinstance(one, Mapping) else one) for one in given]
    _require_free(output, page, summary, [*inputs, *filter(None, [reference])])

    from ltood import plugins
    from ltood.reporting.outputs.terminal import print_threshold
    from ltood.runtime.progress import note, progress
    from ltood.serving import drift
    from ltood.serving.journal import Journal
    from ltood.serving.predictor import Predictor

    plugins.load(as_paths(plugin))
    predictor = Predictor(run, detector, keep, device, network, max_error)
    _refuse_source(output, predictor.folder.read_config() or {})
    point, classes = predictor.operating_point, predictor.classes
    known = drift.held_out(predictor.folder.scores[predictor.label])
    known = drift.read_predictions(reference, predictor.name, classes) if reference else known
    print_threshold(predictor.folder, predictor.label, point)
    review = None
    if page:
        from ltood.serving.review import Review

        review = Review(predictor)
    journal = Journal(output, json.dumps([predictor.name, predictor.results["detectors"][predictor.label]]))
    if journal.earlier:
        note(f"Going on from an unfinished run of this command, which has answered {len(journal.earlier):,} images.")
    decisions, batch = Counter[str](), drift.Collector(classes)
    with files.csv_writer(output, COLUMNS) as write_row:
        for seen in progress(predictor.look_at(given, journal), "Predicting", unit="image"):
            p = seen.prediction
            decision = "unreadable" if p.error else "accept" if p.accepted else "reject"
            write_row(p.file, p.label, p.score, decision, p.error, p.confidence, p.p_value, predictor.name)
            decisions[decision] += 1
            if p.error:
                note(f"unreadable: {p.file}: {p.error}")
            else:
                batch.add(p.label, p.score)
            if review:
                review.add(seen)
    if review and page:
        review.write(page)
    found = drift.compare(batch.answers(), known, point["value"], classes)
    if unreadable := decisions["unreadable"]:
        found["sentence"] = (
            f"{found['sentence'].removesuffix('.')}; that leaves out {unreadable:,} that cannot be read."
        )
    tally = Tally(decisions["accept"], decisions["reject"], decisions["unreadable"], found)
    if summary:
        about = {"model": predictor.name, "threshold": point, "classes": batch.counts()}
        files.write(summary, json.dumps(tally._asdict() | about, indent=1) + "\n")
    journal.remove()
    return tally


def _require_free(output: Path, page: Path | None, summary: Path | None, inputs: list[Path]) -> None:
    """Refuse outputs that would replace an input, one another, or a file of another kind."""
    files.require_replaceable(output, "an earlier table of predictions", _holds_predictions)
    is_input = output.exists() and any(path.exists() and path.samefile(output) for path in inputs)
    require(not is_input, f"{output} is an input of this command, so it stays. Choose another name.")
    if page:
        require(page.suffix.lower() in (".html", ".htm"), "--page must be an .html file")
        require(page.resolve() != output.resolve(), "--page and --output must be two files")
        files.require_replaceable(page, "an earlier page of rejected images", _holds_page)
    if summary:
        require(summary.suffix.lower() == ".json", "--summary must be a .json file")
        require(summary.resolve() != output.resolve(), "--summary and --output must be two files")
        files.require_replaceable(summary, "an earlier summary", _holds_summary)


def _holds_predictions(path: Path) -> bool:
    """Return whether a file has a header that some release's `predict` wrote, and so no column of the user's own."""
    with open(path, "rb") as file:
        return file.readline(1000).rstrip() in [",".join(COLUMNS[:count]).encode() for count in (5, 7, 8)]


def _holds_summary(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(2000)
    return start.startswith(b'{\n "accepted": ') and b'"drift": {' in start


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
