"""What got better or worse from one run to another, class by class, on the images that both were tested on."""

from typing import NamedTuple

import numpy as np

from ltood.reporting.tables import sentences
from ltood.reporting.tables.cells import Cell, Table, column
from ltood.run.folder import RunFolder

LEVEL = 0.05
SHARED = 0.8  # of the smaller set of tested images; with less in common, the reader is told


class Changes(NamedTuple):
    """Some sentences, and the table if the runs share any tested image."""

    title: str
    sentences: list[str]
    table: Table | None = None


class _Tested(NamedTuple):
    """One run's tested images: their identities, the names of their classes and of the answers, and the decisions."""

    identities: np.ndarray
    classes: np.ndarray
    answers: np.ndarray
    rejected: np.ndarray

    def take(self, rows: np.ndarray) -> "_Tested":
        return _Tested(*(values[rows] for values in self))


def _tested(folder: RunFolder) -> _Tested | None:
    results = folder.results
    label, data = results["default_detector"], results["data"]
    scores = folder.scores[label]
    if scores.answered is None or scores.answered.test_predicted is None:
        return None
    names = np.array([sentences.class_name(data, place) for place in range(len(data["class_counts"]))])
    rejected = scores.test > results["detectors"][label]["threshold"]["value"]
    return _Tested(
        scores.answered.test_identities, names[scores.labels], names[scores.answered.test_predicted], rejected
    )


def between(old: RunFolder, new: RunFolder) -> Changes:
    """Compare two runs image by image. Classes go by their names, and only those that both have are compared."""
    title = f"From {old} to {new}"
    before, after = _tested(old), _tested(new)
    if before is None or after is None:
        lacking = old if before is None else new
        return Changes(
            title, [f"{lacking} has not kept each image's answer. Evaluate it again to compare the classes."]
        )
    old_sizes, new_sizes = _class_sizes(old), _class_sizes(new)
    _, old_rows, new_rows = np.intersect1d(before.identities, after.identities, return_indices=True)
    is_comparable = np.isin(after.classes[new_rows], list(old_sizes))
    found = [
        f"Only {run} has {sentences.listed(sorted(own.keys() - other.keys()))}, so that is not compared."
        for run, own, other in ((old, old_sizes, new_sizes), (new, new_sizes, old_sizes))
        if own.keys() - other.keys()
    ]
    if len(new_rows) < SHARED * min(tested := (len(before.identities), len(after.identities))) or not len(new_rows):
        shared = (
            f"The runs were tested on {tested[0]:,} and {tested[1]:,} images, of which they share {len(new_rows):,}"
        )
        found.insert(0, f"{shared}. Give both the same data.test to compare them.")
    elif old.results["data"]["tested_on"] != new.results["data"]["tested_on"]:
        found.insert(0, "Only one of the runs has a test set. Give both the same data.test to compare them.")
    if not is_comparable.any():
        return Changes(title, found)
    before, after = before.take(old_rows[is_comparable]), after.take(new_rows[is_comparable])
    was_right, is_right = before.answers == after.classes, after.answers == after.classes
    fixed, broken = int((is_right & ~was_right).sum()), int((was_right & ~is_right).sum())
    found += [
        f"On {sentences.counted(len(was_right), 'image')} that both were tested on, the right answers went from "
        f"{was_right.mean():.1%} to {is_right.mean():.1%}: {fixed:,} became right and {broken:,} became wrong, "
        f"{'which is more than chance' if _is_clear(fixed, broken) else 'which may be chance'}.",
        f"The rejected ones went from {before.rejected.mean():.1%} to {after.rejected.mean():.1%}.",
    ]
    if relabelled := int(np.sum(before.classes != after.classes)):
        found.append(f"The label of {relabelled:,} of them has changed, and both runs are judged by the new one.")
    names, index = np.unique(after.classes, return_inverse=True)
    sizes, gains, losses = (np.bincount(index, mask) for mask in (None, is_right & ~was_right, was_right & ~is_right))
    order = np.argsort((gains - losses) / sizes, kind="stable")

    def rates(*masks: np.ndarray) -> list[str]:
        old_rates, new_rates = (100 * np.bincount(index, mask) / sizes for mask in masks)
        return [f"{old_rates[place]:.0f} → {new_rates[place]:.0f}" for place in order]

    def verdict(gain: float, loss: float) -> Cell:
        word = "same" if gain == loss else "better" if gain > loss else "worse"
        return Cell(f"clearly {word}" if _is_clear(int(gain), int(loss)) else word)

    columns = [
        column("Class", names[order].tolist()),
        column("Change", map(verdict, gains[order], losses[order])),
        column("Right", rates(was_right, is_right)),
        column("Rejected", rates(before.rejected, after.rejected)),
        column("Tested", [f"{size:,}" for size in sizes[order]]),
        column("Trained on", [f"{old_sizes[name]:,} → {new_sizes[name]:,}" for name in names[order]]),
    ]
    note = "A change is clear if chance gives one so large in under 5% of cases, by McNemar's test of that class alone."
    return Changes(
        title, found, Table("Each class before and after, in percent, the worst change first.", columns, [note])
    )


def _class_sizes(folder: RunFolder) -> dict[str, int]:
    data = folder.results["data"]
    return {sentences.class_name(data, label): count for label, count in enumerate(data["class_counts"])}


def _is_clear(gains: int, losses: int) -> bool:
    from scipy.special import bdtr

    return gains != losses and 2 * bdtr(min(gains, losses), gains + losses, 0.5) < LEVEL
