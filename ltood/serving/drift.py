"""Whether a batch of images differs from known ones: in its scores, its rejections or its classes' shares."""

import csv
from array import array
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from ltood.data.sources.listed import read_lines
from ltood.errors import InputError, require
from ltood.files import for_csv
from ltood.metrics.thresholds import Scores

FEWEST_IMAGES = 20
LEVEL = 0.01  # of each of the three tests, so that together they raise under 5% of false alarms
# In a large batch any difference is significant, so it must also be as large as these.
LEAST_SHIFT = 0.05  # between the scores' distributions, or the share of images that would have to change their class
LEAST_REJECTED = 0.02
DRAWS = 1999


@dataclass(frozen=True)
class Answers:
    """A model's scores and classes for some images, which `name` describes."""

    name: str
    scores: np.ndarray
    classes: np.ndarray | None  # a run of an earlier format has not kept those of its held-out images
    is_held_out: bool = False


def held_out(scores: Scores) -> Answers:
    """Return the answers for the images that set a run's threshold."""
    classes = scores.answered.held_predicted if scores.answered else None
    return Answers("the held-out images", scores.calibration, classes, is_held_out=True)


class Collector:
    """Keeps the classes and scores of a stream of predictions, in 16 bytes an image."""

    def __init__(self, class_names: list[str]) -> None:
        self.places = {name: place for place, name in enumerate(class_names)}
        self.classes, self.scores = array("q"), array("d")

    def add(self, name: str, score: float) -> None:
        self.classes.append(self.places[name])
        self.scores.append(score)

    def answers(self) -> Answers:
        return Answers("the batch", np.array(self.scores), np.array(self.classes))

    def counts(self) -> dict[str, int]:
        """Return how many images were taken for each class, accepted or not."""
        counts = Counter(self.classes)
        return {name: counts[place] for name, place in self.places.items()}


class Drift(TypedDict):
    """The comparison. `changed` is None if there are too few images to tell. Rates are in percent."""

    changed: bool | None
    sentence: str
    reference: str
    reference_images: int
    scores_moved: bool
    classes_moved: bool
    rejected: float | None
    reference_rejected: float | None


def compare(batch: Answers, reference: Answers, threshold: float, class_names: list[str]) -> Drift:
    """Test a batch against a reference, and say in one sentence what has moved."""
    from scipy import stats

    sizes = len(batch.scores), len(reference.scores)
    rejected = [int((one.scores > threshold).sum()) for one in (batch, reference)]
    rates = [100 * count / size if size else None for count, size in zip(rejected, sizes, strict=True)]
    found = Drift(
        changed=None,
        sentence=f"It takes {FEWEST_IMAGES} images on each side to tell whether they differ from {reference.name}.",
        reference=reference.name,
        reference_images=sizes[1],
        scores_moved=False,
        classes_moved=False,
        rejected=rates[0],
        reference_rejected=rates[1],
    )
    if min(sizes) < FEWEST_IMAGES:
        return found
    # Held-out scores may come from heads that were fitted to fewer images, so lower ones are no news.
    one_sided = reference.is_held_out
    shift = stats.ks_2samp(batch.scores, reference.scores, "less" if one_sided else "two-sided")
    table = [[count, size - count] for count, size in zip(rejected, sizes, strict=True)]
    rejections = stats.fisher_exact(table, "greater" if one_sided else "two-sided")
    gap = rejected[0] / sizes[0] - rejected[1] / sizes[1]
    moves = []
    if (has_shifted := shift.pvalue < LEVEL and shift.statistic >= LEAST_SHIFT) or (
        rejections.pvalue < LEVEL and abs(gap) >= LEAST_REJECTED
    ):
        is_stranger = shift.statistic_sign < 0 if has_shifted else gap > 0
        found["scores_moved"] = True
        rejecting = f"{rates[0]:.0f}% rejected, against {rates[1]:.0f}%"
        moves.append(f"they look {'less' if is_stranger else 'more'} familiar ({rejecting})")
    if reference.classes is not None and batch.classes is not None:
        counts = np.stack([np.bincount(one, minlength=len(class_names)) for one in (batch.classes, reference.classes)])
        shares = counts / counts.sum(1, keepdims=True)
        if np.abs(shares[0] - shares[1]).sum() / 2 >= LEAST_SHIFT and _same_shares_p_value(counts) < LEVEL:
            most = int(np.abs(shares[0] - shares[1]).argmax())
            found["classes_moved"] = True
            moves.append(
                f"the classes' shares have moved, most of all {class_names[most]} "
                f"({shares[0, most]:.0%}, against {shares[1, most]:.0%})"
            )
    tested = "scores" if reference.classes is None else "scores and the classes' shares"
    changes = f"The images differ from {reference.name}: {', and '.join(moves)}."
    found["changed"] = bool(moves)
    found["sentence"] = changes if moves else f"No change shows: the {tested} are like those of {reference.name}."
    return found


def _same_shares_p_value(counts: np.ndarray) -> float:
    """Return the chance of so large a chi-squared between two rows of counts, by dealing the images anew."""
    counts = counts[:, counts.any(0)]
    totals, size = counts.sum(0), counts[0].sum()
    expected = totals * size / totals.sum()
    dealt = np.random.default_rng(0).multivariate_hypergeometric(totals, size, DRAWS)
    seen, chance = (((rows - expected) ** 2 / expected).sum(-1) for rows in (counts[0], dealt))
    return float(1 + np.sum(chance >= seen - 1e-9)) / (1 + DRAWS)


def read_predictions(file: Path, model: str, class_names: list[str]) -> Answers:
    """Read a table that `predict` wrote, also after a spreadsheet has saved it. `model` must have made it."""
    require(file.is_file(), f"--reference: {file} does not exist")
    lines, wanted = read_lines(file), ("class", "score", "model")
    headings = (
        (start, delimiter, cells)
        for start, line in enumerate(lines[:20])
        for delimiter in ",;\t|"
        if set(wanted) <= set(cells := [cell.strip(' "').lower() for cell in line.split(delimiter)])
    )
    if (heading := next(headings, None)) is None:
        raise InputError(f"{file} is no table of predictions with the columns class, score and model; predict it again")
    start, delimiter, cells = heading
    places = {written.strip(): place for place, name in enumerate(class_names) for written in (name, for_csv(name))}
    scores, classes = [], []
    rows = csv.DictReader((line + "\n" for line in lines[start + 1 :]), cells, restval="", delimiter=delimiter)
    try:
        for row in rows:
            name, score, made_by = (row[column].strip() for column in wanted)
            where = f"{file}, line {start + 1 + rows.line_num}"
            if score:  # an unreadable image has none
                require(made_by, f"{where} names no model, so it is no prediction. Remove that row.")
                is_same = made_by.split()[-2:] == model.split()[-2:]  # a run's folder may have been renamed
                require(is_same, f"{where} is from '{made_by}', whose scores do not compare with those of '{model}'")
                scores.append(np.asarray_chkfinite(float(score.replace(",", "."))))
                classes.append(places[name])
    except InputError:
        raise
    except (ValueError, KeyError, csv.Error) as error:
        line = start + 1 + rows.line_num
        raise InputError(f"{file}, line {line}: its score or class is none that this model gives ({error})") from error
    return Answers(file.name, np.array(scores), np.array(classes, dtype=np.int64))
