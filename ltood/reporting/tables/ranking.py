"""The tables that rank models and detectors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ltood.metrics import bootstrap
from ltood.reporting.grouping import naming
from ltood.reporting.grouping.comparison import Comparison, SeedGroup
from ltood.reporting.grouping.paper import PaperRow
from ltood.reporting.grouping.rows import MEAN, Part, Row
from ltood.reporting.tables import notices, sentences
from ltood.reporting.tables.cells import MISSING, Cell, Column, Table, from_columns, number, show, titles, with_best
from ltood.results import DataRecord, stopped_early

FPR95 = "FPR95 is the share of ID images rejected when 95% of OOD is caught"
FPR95_ID = "FPR95-ID is the share of OOD accepted when 95% of ID is kept"


def main_table(comparison: Comparison) -> Table:
    """The paper's table: models by detectors."""
    groups = comparison.groups
    columns = _model_columns(groups) + _result_columns(groups, [comparison.data["id"]] * len(groups))
    caption = [f"{comparison.data['name']}, in percent.", sentences.sizes(groups[0].first), *_explanations(groups)]
    return Table(" ".join(caption), *from_columns(columns), notices.verdicts(groups), notices.cautions(groups))


def study_table(comparisons: Sequence[Comparison]) -> Table | None:
    """The main tables of several collections of images as one, such as a data set at three imbalances."""
    if len(comparisons) < 2:
        return None
    groups = [group for comparison in comparisons for group in comparison.groups]
    data = [comparison.data for comparison in comparisons for _ in comparison.groups]
    names = dict(zip((comparison.data["id"] for comparison in comparisons), _data_names(comparisons), strict=True))
    columns = [
        *_model_columns(groups),
        (Cell("Data"), [Cell(names[one["id"]]) for one in data]),
        (Cell("Imbalance"), [Cell(_imbalance(one)) for one in data]),
        *_result_columns(groups, [one["id"] for one in data]),
    ]
    caption = ["In percent. Imbalance is the largest class over the smallest. Only rows on the same data are ranked."]
    verdicts = []
    cautions = []
    for comparison in comparisons:
        name = names[comparison.data["id"]]
        caption.append(f"{name}: {sentences.sizes(comparison.groups[0].first)}")
        verdicts += [f"{name}: {verdict}" for verdict in notices.verdicts(comparison.groups)]
        cautions += [f"{name}: {caution}" for caution in notices.cautions(comparison.groups)]
    return Table(" ".join(caption + _explanations(groups)), *from_columns(columns), verdicts, cautions)


def _imbalance(data: DataRecord) -> str:
    counts = [count for count in data["class_counts"] if count]
    return f"{round(max(counts) / min(counts), 1):g}"


def _data_names(comparisons: Sequence[Comparison]) -> list[str]:
    names: list[naming.Name] = [(comparison.data["name"],) for comparison in comparisons]
    names = naming.with_differences(names, [{"imbalance": _imbalance(one.data)} for one in comparisons])
    names = naming.with_differences(names, [{"data": one.data["id"]} for one in comparisons])
    return [naming.spell(name) for name in names]


def _model_columns(groups: Sequence[SeedGroup]) -> list[Column]:
    """Which training each row is: its name, whether it saw outliers, and the settings that the study varied."""
    columns = [
        (Cell("Model"), [Cell(group.name) for group in groups]),
        (Cell("Seeds"), [Cell(str(len(group.runs))) for group in groups]),
    ]
    exposures = [group.first.uses_outliers for group in groups]
    if any(exposures):
        columns.append((Cell("Outliers"), [Cell({True: "yes", False: "no", None: MISSING}[one]) for one in exposures]))
    by_method = defaultdict(list)
    for group in groups:
        if settings := group.first.results["settings"]:
            by_method[group.first.results["method"]].append(settings)
    varied = dict.fromkeys(key for family in by_method.values() for key in naming.telling_keys(family))
    for key, word in naming.short_keys(list(varied)).items():
        values = [(group.first.results["settings"] or {}).get(key) for group in groups]
        columns.append((Cell(word), [Cell(MISSING if value is None else naming.show_value(value)) for value in values]))
    return columns


def _result_columns(groups: Sequence[SeedGroup], data_ids: Sequence[str]) -> list[Column]:
    detectors = list(dict.fromkeys(name for group in groups for name in group.detectors))
    by_group = [_detector_cells(group, detectors) for group in groups]
    # Stopping early always raises LES, so a run that did takes no part in that contest.
    les_contests = [
        group if stopped_early(group.first.results["progress"]) else (data_id, group.first.hardware)
        for group, data_id in zip(groups, data_ids, strict=True)
    ]
    return [
        *((Cell(name), [cells[place] for cells in by_group]) for place, name in enumerate(detectors)),
        (Cell("Accuracy"), with_best([group.accuracy() for group in groups], data_ids)),
        (Cell("Seconds"), [seconds_cell(group) for group in groups]),
        (Cell("LES"), with_best([group.les for group in groups], les_contests)),
        (Cell("Hardware"), _hardware_cells(groups)),
    ]


def _explanations(groups: Sequence[SeedGroup]) -> list[str]:
    found = []
    if any(group.figure(name, "auroc") for group in groups for name in group.detectors):
        found.append(f"Each detector has its mean AUROC / FPR95 over the OOD sets. {FPR95}.")
        found.append("Marked: each model's best detector, and the best accuracy and LES.")
    elif any(group.figure(name, "estimate/auroc") for group in groups for name in group.detectors):
        found.append("Each detector has an estimate of its AUROC.")
    if any(len(group.runs) > 1 for group in groups):
        found.append("± is the standard deviation over seeds.")
    return found + _timing_sentences(groups)


def _detector_cells(group: SeedGroup, detectors: Sequence[str]) -> list[Cell]:
    cells = []
    for name, cell in zip(detectors, with_best([group.figure(name, "auroc") for name in detectors]), strict=True):
        if fpr := group.figure(name, "fpr95"):
            cells.append(replace(cell, second=show(fpr)))
        elif estimate := group.figure(name, "estimate/auroc"):
            cells.append(_remarked(number(estimate, 1), "estimate"))
        else:
            cells.append(cell)
    return cells


def _remarked(cell: Cell, *remarks: str) -> Cell:
    return replace(cell, remark=", ".join(filter(None, [cell.remark, *remarks])))


def seconds_cell(group: SeedGroup) -> Cell:
    remarks = {"stated": "stated", "excludes": "without pretraining", "cached_images": "features cached"}
    cell = number(group.over_seeds(lambda run: run.cost["train_seconds"] or None), 1)
    return _remarked(cell, *(text for key, text in remarks.items() if any(run.cost.get(key) for run in group.runs)))


def _hardware_cells(groups: Sequence[SeedGroup]) -> list[Cell]:
    """Empty unless there are several kinds."""
    several = len({group.first.hardware for group in groups} - {None}) > 1
    return [Cell(group.first.hardware if several and group.first.hardware else MISSING) for group in groups]


def _timing_sentences(groups: Sequence[SeedGroup]) -> list[str]:
    runs = [run for group in groups for run in group.runs if run.hardware]
    measured = [run for run in runs if not run.cost.get("stated")]
    found = []
    if len({run.hardware for run in runs}) > 1:
        found.append("LES compares only on the same hardware.")
    elif measured:
        found.append(f"Timed on {measured[0].hardware}.")
    if stated := {str(run.hardware): None for run in runs if run not in measured}:
        found.append(f"A stated cost is the user's figure for {' or '.join(stated)}; ltood did not measure it.")
    sharing = {run.cost.get("shared_with", 0) for run in measured}
    if len(sharing) > 1:
        found.append(
            f"Between {min(sharing)} and {max(sharing)} other runs shared the machine, so costs differ for that too."
        )
    elif any(sharing):
        found.append(f"Up to {sentences.counted(max(sharing), 'other run')} shared the machine with each.")
    return found


def _detector_names(group: SeedGroup) -> list[Cell]:
    own = group.first.results["own_detector"]
    return [Cell(f"{name} (own)" if name == own else name) for name in group.detectors]


def detector_table(group: SeedGroup) -> Table | None:
    """One model's detectors against each OOD set and each group of classes. None without an OOD set."""
    if not any(group.figure(name, "auroc") for name in group.detectors):
        return None
    parts: dict[Part, Row] = {}
    for run in group.runs:
        for scored in run.detectors.values():
            parts |= scored.rows
    columns = [(Cell("Detector"), _detector_names(group))]
    columns.append((Cell("AUROC"), with_best([group.figure(name, "auroc") for name in group.detectors])))
    for title, key in {"FPR95": "fpr95", "FPR95-ID": "fpr95_id", "OSCR": "oscr"}.items():
        columns.append((Cell(title), [number(group.figure(name, key)) for name in group.detectors]))
    for kind, pattern in {"ood_groups": "{} (mean)", "sets": "{}", "shots": "{}-shot"}.items():
        for part, row in parts.items():
            if part.kind == kind and part != Part("shots", "medium"):
                images = row.id_images if kind == "shots" else row.ood_images
                cells = with_best([group.figure(name, "auroc", part) for name in group.detectors])
                columns.append((Cell(pattern.format(part.name), remark=f"n={images:,}"), cells))
    caption = (
        f"{group.name}, in percent. The means over the OOD sets are followed by the AUROC on each set and for groups "
        f"of ID classes, with the number of images. {sentences.sizes(group.first)} {FPR95}; {FPR95_ID}."
    )
    if any(group.figure(name, "oscr") for name in group.detectors):
        caption += " OSCR is like AUROC, but an accepted ID image counts only if its class is right."
    return Table(caption, *from_columns(columns), notices.verdicts([group]), notices.cautions([group]))


_ESTIMATES = {
    "classes left out": "Some known classes were left out in turn to play the unknown, and the spread is the standard "
    "deviation over those turns.",
    "ood_val": "They come from val against ood_val, and the spread is the standard error.",
}


def estimate_table(group: SeedGroup) -> Table | None:
    """None where nothing was estimated."""
    estimates = [scored.record["estimate"] for run in group.runs for scored in run.detectors.values()]
    ways = dict.fromkeys(_ESTIMATES[estimate["on"]] for estimate in estimates if estimate)
    if not ways:
        return None
    rows = []
    for name in group.detectors:
        figures = [group.figure(name, f"estimate/{key}") for key in ("auroc", "spread", "far_auroc")]
        if figures[0]:
            remark = "default" if name == group.first.default_detector else ""
            rows.append([Cell(name, remark=remark), *(number(figure, 1) for figure in figures)])
    caption = (
        f"These are estimates in percent, made with no test image. {' '.join(ways)} "
        "Far OOD is made-up images that resemble no class. 50 is guessing, and 100 is perfect."
    )
    return Table(caption, titles("Detector", "Estimated AUROC", "Spread", "Estimated far OOD"), rows)


def interval_table(group: SeedGroup) -> Table | None:
    """For the detectors that every seed has. None without an OOD set."""
    aurocs = {name: group.figure(name, "auroc") for name in group.detectors}
    means = {name: auroc.mean for name, auroc in aurocs.items() if auroc and auroc.seeds == auroc.all_seeds}
    if not means:
        return None
    draws = bootstrap.resampled_auroc([{name: run.detectors[name].scores for name in means} for run in group.runs])
    ranked = sorted(means, key=lambda name: -means[name])
    best = ranked[0]
    rows = []
    for name in ranked:
        gap = means[best] - means[name]
        low, high = bootstrap.interval(draws[best] - draws[name], gap)
        behind = [show(gap), _span(low, high), "yes" if low > 0 else "unclear"]
        own = [name, show(means[name]), _span(*bootstrap.interval(draws[name], means[name]))]
        rows.append(titles(*own, *([MISSING] * len(behind) if name == best else behind)))
    sizes = group.first.detectors[best].rows[MEAN]
    caption = (
        f"Behind is the gap to {best}. The 95% intervals come from {bootstrap.DRAWS} paired resamples of "
        f"{sizes.id_images:,} ID and {sentences.counted(sizes.ood_images, 'OOD image')}. They show the luck of the "
        "test sets, not of training, and are not corrected for the number of comparisons."
    )
    if len(means) < len(aurocs):
        caption += " Detectors that only some seeds have are not compared here."
    return Table(caption, titles("Detector", "AUROC", "Interval", "Behind", "Interval", "Differs"), rows)


def _span(low: float, high: float) -> str:
    return f"{low:.2f} to {high:.2f}"


def paper_table(paper: Sequence[PaperRow]) -> Table:
    rows = []
    for row in paper:
        detectors = [Cell(auroc, fpr) for auroc, fpr in (cell.split("/") for cell in row.cells.values())]
        rows.append([Cell(row.name), *detectors, number(row.accuracy), number(row.les)])
    caption = (
        "AUROC / FPR95 as printed by Peng, Chen and Gu (arXiv 2605.17799), not measured here. Their OOD sets, hardware "
        "and FPR95 convention are not stated, so these rows give context and no ranking."
    )
    return Table(caption, titles("Model", *paper[0].cells, "Accuracy", "LES"), rows)
