"""The tables that rank models and detectors."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ltood.metrics import bootstrap
from ltood.reporting.grouping import naming
from ltood.reporting.grouping.comparison import Comparison, SeedGroup, imbalance
from ltood.reporting.grouping.presentation import PaperRow
from ltood.reporting.grouping.runs import MEAN, EvaluatedModel, Part
from ltood.reporting.tables import sentences
from ltood.reporting.tables.cells import MISSING, Cell, Column, Table, cell, column, ranked, show
from ltood.results import stopped_early

# The note that a table gets for a column of this title.
_DEFINITIONS = {
    "AUPR": "AUPR takes OOD as positive.",
    "FPR95": "FPR95 is the share of ID images rejected when 95% of OOD is caught.",
    "FPR95-ID": "FPR95-ID is the share of OOD accepted when 95% of ID is kept.",
    "OSCR": "OSCR is like AUROC, but an accepted ID image counts only if its class is right.",
    "AURC": "AURC is the area under the risk-coverage curve.",
    "ECE": "ECE is the expected calibration error.",
    "Full": "Full spectrum is the AUROC with the shifted images on the ID side.",
    "Imbalance": "Imbalance is the largest class over the smallest. Only rows on the same data are ranked.",
}
TUNED, QUOTED = "†", "‡"
_ESTIMATES = {
    "classes left out": "Some known classes were left out in turn to play the unknown, and the spread is the standard "
    "deviation over those turns.",
    "ood_val": "They come from val against ood_val, and the spread is the standard error.",
}


def explained(table: Table, groups: Sequence[SeedGroup]) -> Table:
    """Explain a table's metrics, signs and costs in its notes, and add the verdicts and cautions of its runs."""
    titles = {one.title.value for one in table.columns}
    text = "".join(str(one) for row in [table.header, *table.rows] for one in row)
    seeds = " or ".join(map(str, sorted({len(group.models) for group in groups})))
    signs = {
        "±": f"Figures are means over {seeds} seeds, and ± is the standard deviation.",
        TUNED: f"{TUNED} Tuned on validation data.",
        QUOTED: f"{QUOTED} As printed by Peng, Chen and Gu (arXiv 2605.17799), on their data and hardware; not ranked.",
    }
    table.notes += [note for title, note in _DEFINITIONS.items() if title in titles]
    table.notes += [note for sign, note in signs.items() if sign in text]
    table.notes += sentences.timing(groups) if "Seconds" in titles else []
    table.verdicts = sentences.once(groups, sentences.verdicts)
    table.cautions = [*sentences.once(groups, sentences.cautions), *sentences.merges(groups)]
    return table


def tuned_mark(name: str, models: Iterable[EvaluatedModel]) -> str:
    """Return the mark that follows a detector's name if its parameters were tuned for one of the models."""
    return TUNED * any(model.detectors[name].record["tuning"] for model in models if name in model.detectors)


def add_paper_row(columns: Sequence[Column], row: PaperRow, cells: Mapping[tuple[str, str], Cell]) -> None:
    """Append a row of the HPM paper. `cells` has its figures by heading and title."""
    columns[0].cells.append(Cell(row.name + QUOTED, quoted=True))
    for one in columns[1:]:
        one.cells.append(cells.get((one.heading, one.title.value), Cell(MISSING)))


def study_table(comparisons: Sequence[Comparison]) -> Table:
    """Return the HPM paper's table of models by detectors. Several collections of images get columns that name them."""
    shown = comparisons[0].shown
    groups = [group for comparison in comparisons for group in comparison.groups]
    data = [comparison.name for comparison in comparisons for _ in comparison.groups]
    columns = list(_model_columns(groups))
    sizes = {one.name: sentences.sizes(one.groups[0].first, shown.display) for one in comparisons}
    notes = [f"{name}: " * (len(comparisons) > 1) + sentence for name, sentence in sizes.items()]
    if len(comparisons) > 1:
        imbalances = [imbalance(comparison.data) for comparison in comparisons for _ in comparison.groups]
        columns[1:1] = [column("Data", data), column("Imbalance", imbalances)]
    models = [model for group in groups for model in group.models]
    titles = {name: shown.display(name) + tuned_mark(name, models) for model in models for name in model.detectors}
    by_group = [_detector_cells(group, list(titles)) for group in groups]
    columns += [column(title, cells) for title, *cells in zip(titles.values(), *by_group, strict=True)]
    columns += [column("Accuracy", ranked([group.accuracy() for group in groups], data)), *cost_columns(groups, data)]
    if any(model.default.record["sets"] for model in models):
        notes.append(f"Each detector has its mean AUROC / FPR95 over the OOD sets. {_DEFINITIONS['FPR95']}")
        notes.append("Marked: each model's two best detectors, and the two best accuracies and LES.")
    for row in shown.paper:
        cells = {("", titles.get(name, name)): Cell(show(auroc), show(fpr)) for name, (auroc, fpr) in row.cells.items()}
        add_paper_row(columns, row, cells | {("", "Accuracy"): cell(row.accuracy), ("", "LES"): cell(row.les)})
    caption = f"Models by detectors on {sentences.listed(one.name for one in comparisons)}, in percent."
    return explained(Table(caption, columns, notes, naming=min(len(comparisons), 2)), groups)


def outliers_column(groups: Sequence[SeedGroup]) -> Column:
    """Say which rows were trained with auxiliary outliers. The column is empty if none was."""
    answers = [{True: "yes", False: "no", None: None}[group.first.uses_outliers] for group in groups]
    return column("Outliers", answers if "yes" in answers else [None] * len(groups))


def _model_columns(groups: Sequence[SeedGroup]) -> Iterator[Column]:
    """Say which training each row is: its name, whether it saw outliers, and the settings that the study varied."""
    yield column("Model", [group.name for group in groups])
    yield column("Seeds", [str(len(group.models)) for group in groups])
    yield outliers_column(groups)
    by_method = defaultdict(list)
    for group in groups:
        if settings := group.first.results["settings"]:
            by_method[group.first.results["method"]].append(settings)
    varied = dict.fromkeys(key for family in by_method.values() for key in naming.telling_keys(family))
    for key, word in naming.short_keys(list(varied)).items():
        values = [(group.first.results["settings"] or {}).get(key) for group in groups]
        yield column(word, [None if value is None else naming.show_value(value) for value in values])


def _detector_cells(group: SeedGroup, detectors: Sequence[str]) -> Iterator[Cell]:
    for name, auroc in zip(detectors, ranked([group.figure(name, "auroc") for name in detectors]), strict=True):
        if fpr := group.figure(name, "fpr95"):
            yield replace(auroc, second=show(fpr))
        elif estimate := group.figure(name, "estimate/auroc"):
            yield cell(estimate, 1).remarked("estimate")
        else:
            yield Cell("failed") if any(name in model.failed for model in group.models) else auroc


def cost_columns(groups: Sequence[SeedGroup], data: Sequence[Hashable]) -> Iterator[Column]:
    """Yield the seconds and LES, and the hardware if there are several kinds. `data` says what each row is on."""
    # Stopping early always raises LES, so a run that did takes no part in that contest.
    contests = [
        group
        if stopped_early(group.first.results["progress"])
        else (images, group.first.hardware, group.first.best_among)
        for group, images in zip(groups, data, strict=True)
    ]
    yield column("Seconds", map(sentences.seconds, groups))
    yield column("LES", ranked([group.les for group in groups], contests))
    if len({group.first.hardware for group in groups} - {None}) > 1:
        yield column("Hardware", [group.first.hardware for group in groups])


def detector_table(group: SeedGroup) -> Table | None:
    """Return one model's detectors against each OOD set and each group of classes, or None if there is no OOD set."""
    names, first = group.detectors, group.first
    if not first.default.record["sets"]:
        return None
    titles = [
        name + tuned_mark(name, group.models) + " (own)" * (name == first.results["own_detector"]) for name in names
    ]

    def aurocs(part: Part) -> list[Cell]:
        return ranked([group.figure(name, "auroc", part) for name in names])

    columns = [column("Detector", titles), column("AUROC", aurocs(MEAN))]
    for title, key in {"FPR95": "fpr95", "FPR95-ID": "fpr95_id", "OSCR": "oscr", "AURC": "aurc"}.items():
        columns.append(column(title, [group.figure(name, key) for name in names]))
    columns.append(column("Full", aurocs(Part("full_spectrum", "mean")), remark="spectrum"))
    for part, row in first.default.rows.items():
        if pattern := {"sets": "{}", "ood_groups": "{} (mean)", "shots": "{}-shot"}.get(part.kind):
            images = row.id_images if part.kind == "shots" else row.ood_images
            columns.append(column(pattern.format(part.name), aurocs(part), remark=f"n={images:,}"))
    note = "The means over the OOD sets are followed by the AUROC on each set and for groups of ID classes."
    caption = f"The detectors of {group.name} on {first.results['data']['name']}, in percent."
    return explained(Table(caption, columns, [note, sentences.sizes(first)]), [group])


def estimate_table(group: SeedGroup) -> Table | None:
    """Return the detectors' estimated AUROCs, or None where nothing was estimated."""
    estimates = [entry.record["estimate"] for model in group.models for entry in model.detectors.values()]
    ways = dict.fromkeys(_ESTIMATES[estimate["on"]] for estimate in estimates if estimate)
    if not ways:
        return None
    names = [name for name in group.detectors if group.figure(name, "estimate/auroc")]
    default = group.first.default_detector
    columns = [column("Detector", [Cell(name, remark="default" if name == default else "") for name in names])]
    for title, key in {"Estimated AUROC": "auroc", "Spread": "spread", "Estimated far OOD": "far_auroc"}.items():
        columns.append(column(title, [group.figure(name, f"estimate/{key}") for name in names], 1))
    notes = [*ways, "Far OOD is made-up images that resemble no class. 50 is guessing, and 100 is perfect."]
    return explained(
        Table(f"Estimates for {group.name}, in percent, made with no test image.", columns, notes), [group]
    )


def interval_table(group: SeedGroup) -> Table | None:
    """Compare the detectors that every seed has with the best of them. Return None if there is no OOD set."""
    aurocs = {name: group.figure(name, "auroc") for name in group.detectors}
    means = {name: auroc.mean for name, auroc in aurocs.items() if auroc and auroc.seeds == auroc.all_seeds}
    if not means:
        return None
    draws = bootstrap.resampled_auroc([{name: one.detectors[name].scores for name in means} for one in group.models])
    best, *others = names = sorted(means, key=lambda name: -means[name])
    gaps = [bootstrap.interval(draws[best] - draws[name], means[best] - means[name]) for name in others]
    columns = [
        column("Detector", names),
        column("AUROC", [means[name] for name in names]),
        column("Interval", [span(*bootstrap.interval(draws[name], means[name])) for name in names]),
        column("Behind", [None, *(means[best] - means[name] for name in others)]),
        column("Interval", [None, *(span(*gap) for gap in gaps)]),
        column("Differs", [None, *("yes" if low > 0 else "unclear" for low, _ in gaps)]),
    ]
    sizes = group.first.detectors[best].rows[MEAN]
    notes = [
        f"The 95% intervals come from {bootstrap.DRAWS} paired resamples of {sizes.id_images:,} ID and "
        f"{sentences.counted(sizes.ood_images, 'OOD image')}. They show the luck of the test sets, not of training, "
        "and are not corrected for the number of comparisons."
    ]
    if len(means) < len(aurocs):
        notes.append("Detectors that only some seeds have are not compared here.")
    return Table(f"Each detector's gap to {best}.", columns, notes)


def span(low: float, high: float, digits: int = 2) -> str:
    return f"{show(low, digits)} to {show(high, digits)}"


def spectra_of(model: EvaluatedModel) -> dict[str, dict[str, Any]]:
    """Return the record of each Mahalanobis variant's covariance."""
    spectra = (model.results["geometry"] or {}).get("spectra", {})
    return {name: spectra[name] for name in ("mahalanobis", "rp_md", "hc_md", "hpm") if spectra.get(name)}


def spectrum_table(comparison: Comparison) -> Table | None:
    """Return the table of the HPM paper's figure 4, from each model's first seed, or None if no run has it."""
    found = [(group, *pair) for group in comparison.groups for pair in spectra_of(group.first).items()]
    if not found:
        return None
    columns = [
        column("Model", [group.name for group, _, _ in found]),
        column("Variant", [comparison.shown.display(name) for _, name, _ in found]),
    ]
    for heading, title, key in (
        ("Without the ridge", "Rank", "rank"),
        ("Without the ridge", "Eff. rank", "effective_rank"),
        ("Without the ridge", "Condition", "log10_condition_without_ridge"),
        ("Without the ridge", "In span", "log10_condition_in_span"),
        ("With the ridge", "Eff. rank", "effective_rank_with_ridge"),
        ("With the ridge", "Condition", "log10_condition"),
    ):
        values = ["∞" if spectrum.get(key, 0) is None else spectrum.get(key) for _, _, spectrum in found]
        columns.append(column(title, values, 1)._replace(heading=heading))
    note = (
        "Eff. rank is exp(entropy of the normalised eigenvalues). Condition is log10 of the largest eigenvalue "
        "over the smallest, and In span leaves out those that are zero. Per-class variants give medians over classes."
    )
    caption = "Rank and condition number of the Mahalanobis variants' covariances."
    return explained(Table(caption, columns, [note], naming=2), comparison.groups)
