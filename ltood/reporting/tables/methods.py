"""The field's main table, of methods or detectors by OOD sets, and whether the methods really differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ltood.metrics import bootstrap
from ltood.reporting.grouping.comparison import Comparison, SeedGroup, Spread
from ltood.reporting.grouping.presentation import COLUMNS, OWN, Presentation
from ltood.reporting.grouping.runs import MEAN, EvaluatedModel, Part
from ltood.reporting.tables import ranking, sentences
from ltood.reporting.tables.cells import Cell, Column, Table, cell, column, ranked

# Each metric's title, its key among the figures, and whether less is better.
METRICS = {
    "auroc": ("AUROC", "auroc", False),
    "aupr": ("AUPR", "aupr_out", False),
    "aupr_in": ("AUPR-In", "aupr_in", False),
    "fpr95": ("FPR95", "fpr95", True),
    "fpr95_id": ("FPR95-ID", "fpr95_id", True),
    "oscr": ("OSCR", "oscr", False),
}


class Line(NamedTuple):
    """One line of a table: a group of seeds, with the detector that stands for each of them."""

    group: SeedGroup
    detectors: Mapping[EvaluatedModel, str]

    def figure(self, key: str, part: Part = MEAN) -> Spread | None:
        return self.group.over_seeds(lambda model: model.figure(self.detectors.get(model), key, part))

    def score(self, shown: Presentation) -> str | None:
        """Name the detectors, with a mark on one that was tuned."""
        names = (shown.display(name) + ranking.tuned_mark(name, [one]) for one, name in self.detectors.items())
        return ", ".join(dict.fromkeys(names)) or None


def method_lines(comparison: Comparison) -> list[Line]:
    return [Line(group, group.scored_by(comparison.shown.score or OWN)) for group in comparison.groups]


def _detection_columns(lines: Sequence[Line], shown: Presentation) -> Iterator[tuple[set[str], Column]]:
    """Yield the columns that depend on the detector, each with the names by which it can be chosen."""
    entries = [model.detectors[name] for line in lines for model, name in line.detectors.items()]
    for part in dict.fromkeys(part for entry in entries for part in entry.rows):
        name = shown.display(part.name)
        choices, heading = {
            "mean": ({"mean"}, "Mean"),
            "sets": ({"sets", part.name}, name),
            "ood_groups": ({"groups", part.name}, f"{name[:1].upper()}{name[1:]} (mean)"),
            "shots": ({"shots"}, f"{name.capitalize()}-shot"),
            "full_spectrum": (
                {"full_spectrum"},
                f"Full spectrum ({shown.display(part.name.partition('/')[2]) or 'mean'})",
            ),
        }[part.kind]
        if part.kind == "full_spectrum" and part.name.startswith("sets/"):
            continue  # table.csv has them
        for title, key, is_loss in map(METRICS.__getitem__, shown.metrics):
            cells = ranked([line.figure(key, part) for line in lines], digits=shown.digits, lowest=is_loss)
            yield choices, Column(Cell(title), cells, heading)
    estimates = [None if line.figure("auroc") else line.figure("estimate/auroc") for line in lines]
    yield {"mean"}, column("Estimated", estimates, 1, "AUROC")
    yield {"aurc"}, column("AURC", ranked([line.figure("aurc") for line in lines], digits=shown.digits, lowest=True))


def _model_columns(groups: Sequence[SeedGroup], shown: Presentation) -> Iterator[tuple[set[str], Column]]:
    """Yield the columns that do not depend on the detector, each with the name by which it can be chosen."""
    for classes in ("all", "many", "medium", "few"):
        cells = ranked([group.accuracy(classes) for group in groups], digits=shown.digits)
        yield {"accuracy"}, Column(Cell(classes.capitalize()), cells, "Accuracy")
    for name in dict.fromkeys(name for group in groups for name in group.first.shifted):
        cells = ranked([group.shifted_accuracy(name) for group in groups], digits=shown.digits)
        yield {"shifted"}, Column(Cell(shown.display(name)), cells, "Shifted accuracy")
    errors = [group.over_seeds(lambda model: model.results.get("calibration_error")) for group in groups]
    yield {"ece"}, column("ECE", ranked(errors, digits=shown.digits, lowest=True))
    for cost in ranking.cost_columns(groups, [None] * len(groups)):
        yield {"cost"}, cost._replace(heading="Cost")


def _chosen(offered: Sequence[tuple[set[str], Column]], shown: Presentation) -> Iterator[Column]:
    """Yield the wanted columns. To save room only the main ones keep their deviations, unless all are asked for."""
    wanted = shown.columns or COLUMNS[:-1]
    for place in dict.fromkeys(place for name in wanted for place, (names, _) in enumerate(offered) if name in names):
        one = offered[place][1]
        if not (shown.deviations or one.heading == "Mean" or one.title.value in ("All", "Score")):
            one = one._replace(cells=[replace(own, value=own.value.partition(" ± ")[0]) for own in one.cells])
        yield one


def _explained(caption: str, columns: list[Column], groups: Sequence[SeedGroup], shown: Presentation) -> Table:
    notes = ["The best is bold, and the second best underlined.", sentences.sizes(groups[0].first, shown.display)]
    return ranking.explained(Table(caption, columns, notes), groups)


def methods_table(comparison: Comparison) -> Table:
    """Return the methods by OOD sets, with their accuracy and cost, each with the detector that `score` chooses."""
    shown, groups, lines = comparison.shown, comparison.groups, method_lines(comparison)
    offered = [
        ({"score"}, column("Score", [line.score(shown) for line in lines])),
        ({"score"}, ranking.outliers_column(groups)),
        *_detection_columns(lines, shown),
        *_model_columns(groups, shown),
    ]
    columns = [column("Method", [group.name for group in groups]), *_chosen(offered, shown)]
    for row in shown.paper:
        auroc, fpr95 = row.cells[row.detector_for(shown.score)]
        known = {("Mean", "AUROC"): auroc, ("Mean", "FPR95"): fpr95, ("Accuracy", "All"): row.accuracy}
        cells = {key: cell(value, min(shown.digits, 2)) for key, value in known.items()}
        ranking.add_paper_row(columns, row, cells | {("Cost", "LES"): cell(row.les)})
    caption = f"OOD detection and classification on {comparison.name}, in percent."
    table = _explained(caption, columns, groups, shown)
    if shown.paper:
        table.notes.append(f"The paper's rows are for {shown.display(shown.paper[0].detector_for(shown.score))}.")
    return table


def sets_table(group: SeedGroup, shown: Presentation) -> Table | None:
    """Return one model's detectors by OOD sets, as the ENCORE paper lays them out, or None if there is no OOD set."""
    lines = [Line(group, {one: name for one in group.models if name in one.detectors}) for name in group.detectors]
    if not any(line.figure("auroc") for line in lines):
        return None
    columns = _chosen(list(_detection_columns(lines, shown)), shown)
    caption = f"The detectors of {group.name} on {shown.display(group.first.results['data']['name'])}, in percent."
    return _explained(caption, [column("Detector", [line.score(shown) for line in lines]), *columns], [group], shown)


def difference_table(comparison: Comparison) -> Table | None:
    """Return each method's gain over the baseline, with intervals, or None if there is nothing to compare."""
    lines = method_lines(comparison)
    others = [line for line in lines if line.group is not comparison.baseline]
    if not comparison.baseline or not others:
        return None
    baseline = lines[comparison.groups.index(comparison.baseline)]
    shown = comparison.shown
    columns = [
        column("Method", [line.group.name for line in others]),
        column("Score", [line.score(shown) for line in others]),
        column("Seeds", [str(len(line.group.models)) for line in others]),
        *_gain_columns("Mean AUROC", _auroc_gains(others, baseline), shown.digits),
        *_gain_columns("Accuracy", [_accuracy_gain(line.group, baseline.group) for line in others], shown.digits),
    ]
    score = f" with {score}" if (score := baseline.score(shown)) else ""
    caption = f"Each method's gain over {baseline.group.name}{score}, in points."
    notes = [
        f"The intervals cover the luck of both the seeds and the test images. Those of one figure hold all at once "
        f"with 95% confidence, allowing for {sentences.counted(len(others), 'comparison')}.",
        f"The baseline has {sentences.counted(len(baseline.group.models), 'seed')}. One seed gives no interval, and "
        "two give a wide one.",
    ]
    return ranking.explained(Table(caption, columns, notes), comparison.groups)


def _auroc_gains(others: Sequence[Line], baseline: Line) -> list[bootstrap.Gain | None]:
    aurocs = [
        [auroc for model, name in line.detectors.items() if (auroc := model.figure(name, "auroc")) is not None]
        for line in [baseline, *others]
    ]
    if not aurocs[0]:
        return [None] * len(others)
    scores = [
        {str(place): model.detectors[name].scores}
        for place, line in enumerate([baseline, *others])
        for model, name in line.detectors.items()
    ]
    draws = bootstrap.resampled_auroc(scores)
    return [
        bootstrap.Gain(own, aurocs[0], float(np.var(draws[str(place)] - draws["0"]))) if own else None
        for place, own in enumerate(aurocs[1:], 1)
    ]


def _accuracy_gain(group: SeedGroup, baseline: SeedGroup) -> bootstrap.Gain | None:
    """Compare accuracies. Runs do not store which images they got right, so this is unpaired, and on the wide side."""
    ours, theirs = (
        [found for model in one.models if (found := model.results["accuracy"]["all"]) is not None]
        for one in (group, baseline)
    )
    if not ours or not theirs:
        return None
    variance = sum(mean * (100 - mean) for mean in (np.mean(ours), np.mean(theirs)))
    return bootstrap.Gain(ours, theirs, float(variance) / group.first.default.rows[MEAN].id_images)


def _verdict(interval: tuple[float, float] | None) -> str:
    if not interval:
        return "one seed"
    low, high = interval
    return "better" if low > 0 else "worse" if high < 0 else "unclear"


def _gain_columns(heading: str, gains: Sequence[bootstrap.Gain | None], digits: int) -> Iterator[Column]:
    intervals = [gain.interval(comparisons=len(gains)) if gain else None for gain in gains]
    answers = [_verdict(ends) if gain else None for gain, ends in zip(gains, intervals, strict=True)]
    for one in (
        column("Gain", [f"{gain.mean:+.{digits}f}" if gain else None for gain in gains]),
        column("Interval", [ranking.span(*ends, digits) if ends else None for ends in intervals]),
        column("Verdict", answers),
    ):
        yield one._replace(heading=heading)
