"""What every view says in words: about one model, and once for all the runs that a sentence concerns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from ltood.reporting.grouping.comparison import SeedGroup, stop_phrase
from ltood.reporting.grouping.runs import MEAN, EvaluatedModel
from ltood.reporting.tables.cells import Cell, cell, show
from ltood.results import DataRecord, OperatingPoint, Results

IMAGES = {
    "test": "test images",
    "val": "val images",
    "half of test": "test images",
    "part of train": "images that were held back from the training set",
    "cross-validation": "training images, each scored by a model that was fitted without it",
}
_NUMBER = re.compile(r"((?<![\w.])\d+(?:[.,]\d+)*)")


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """Write a count with its noun.

    >>> counted(1, "image"), counted(1200, "class", "classes")
    ('1 image', '1,200 classes')
    """
    return f"1 {singular}" if count == 1 else f"{count:,} {plural or singular + 's'}"


def listed(items: Iterable[str]) -> str:
    """Join items as in `a, b and c`."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def class_name(data: DataRecord, label: int) -> str:
    """Return a class's name. A bare number would be misread among rates, so it becomes `class 7`."""
    name = data["classes"][label] if data["classes"] else str(label)
    return f"class {name}" if name.isdigit() else name


def by_shots(rates: dict[str, float | None]) -> str:
    """List a rate for each group of classes that has it, as in `many-shot 80.1, few-shot 41.0`."""
    return ", ".join(f"{name}-shot {rate:.1f}" for name, rate in rates.items() if name != "all" and rate is not None)


def worst_classes(data: DataRecord, point: OperatingPoint, most: int | None = None) -> str:
    """List the most often rejected classes, as in `pear (40% of 10), plum (8% of 25)`."""
    worst = point["worst_classes"][:most]
    named = [f"{class_name(data, one['label'])} ({one['rejected']:.0f}% of {one['images']:,})" for one in worst]
    return ", ".join(named) or "none"


def copies_left_out(data: DataRecord) -> int:
    return sum(count for by_original in data["left_out"].values() for count in by_original.values())


def sizes(model: EvaluatedModel, display: Callable[[str], str] = str) -> str:
    """Say how many images stand behind the rates. `display` gives the name to print for a set."""
    rows = model.default.rows
    known = f"{rows[MEAN].id_images:,} {IMAGES[model.results['data']['tested_on']]}"
    sets = [f"{display(part.name)} ({row.ood_images:,})" for part, row in rows.items() if part.kind == "sets"]
    if not sets:
        return f"The figures are on {known}. There is no OOD set, so no AUROC was measured."
    return f"The figures are on {known}, and on the OOD {'sets' if len(sets) > 1 else 'set'} {listed(sets)}."


def calibration(results: Results) -> str:
    """Say which images set the threshold, and which gave its rates."""
    on = results["calibration"]["on"]
    source = f"The threshold was set on {results['calibration']['images']:,} {IMAGES[on]}"
    if on == "half of test":
        return f"{source}, since there is no held-out val; the ID rates are on the other half of the test set."
    if on == results["data"]["tested_on"]:
        return f"{source}. They also give the ID rates, so those cannot miss the target."
    return f"{source}; the ID rates are on the {IMAGES[results['data']['tested_on']]}."


def rated_images(results: Results, count: int) -> str:
    """Say in a few words which images a rejection rate is on."""
    on = results["calibration"]["on"]
    if on == results["data"]["tested_on"]:
        return f"these {counted(count, 'image')} set the threshold"
    half = ": half of test, since there is no held-out val" if on == "half of test" else ""
    return f"of {counted(count, 'image')}{half}"


def seconds(group: SeedGroup) -> Cell:
    """Return the training's time, with what a reader has to know of it."""
    remarks = {"stated": "stated", "excludes": "without pretraining", "cached_images": "features cached"}
    time = cell(group.over_seeds(lambda model: model.cost["train_seconds"] or None), 1)
    return time.remarked(*(text for key, text in remarks.items() if any(one.cost.get(key) for one in group.models)))


def headlines(group: SeedGroup) -> Iterator[tuple[str, Cell]]:
    """Yield the main figures, each after its title. Those of the threshold are the first seed's."""
    model = group.first
    default = model.default_detector
    overall = model.default.rows[MEAN]
    if accuracy := group.accuracy():
        means = {name: found.mean if (found := group.accuracy(name)) else None for name in model.results["accuracy"]}
        yield "Accuracy (%)", cell(accuracy).remarked(by_shots(means))
    for name in model.shifted:
        yield f"Accuracy on {name} (%)", cell(group.shifted_accuracy(name)).remarked("shifted images")
    if error := group.over_seeds(lambda one: one.results.get("calibration_error")):
        yield "Calibration error (%)", cell(error).remarked("ECE; 0 is perfect")
    if auroc := group.figure(default, "auroc"):
        yield f"AUROC of {default}", cell(auroc).remarked("50 is guessing, 100 is perfect")
    elif estimate := group.figure(default, "estimate/auroc"):
        yield f"Estimated AUROC of {default}", cell(estimate, 1).remarked("there is no OOD set; 50 is guessing")
    seed = f"in {model.name}" if len(group.models) > 1 else ""
    if "id_rejected" in overall.figures:
        rated = rated_images(model.results, int(model.default.scores.rated.sum()))
        yield "Known images rejected (%)", cell(overall.figures["id_rejected"], 1).remarked(rated, seed)
    if "accepted_error" in overall.figures:
        yield "Wrong among the accepted (%)", cell(overall.figures["accepted_error"], 1).remarked(seed)
    if "ood_recall" not in overall.figures and "estimate/ood_recall" in overall.figures:
        yield "Unknown images caught (%)", cell(overall.figures["estimate/ood_recall"], 0).remarked("an estimate", seed)
    if "ood_recall" in overall.figures:
        remark = f"mean over the sets, {counted(overall.ood_images, 'image')}"
        yield "Unknown images caught (%)", cell(overall.figures["ood_recall"], 1).remarked(remark, seed)
    if model.hardware:
        yield "Training (seconds)", seconds(group).remarked(f"LES {show(group.les)}" if group.les else "")


def cost(group: SeedGroup) -> str:
    """Say where the training's cost comes from, and give its LES or the reason why it has none."""
    model, spent = group.first, group.first.cost
    if not model.hardware:
        return "The training cost is not known, so there is no LES; --train_seconds supplies one."
    found = list(timing([group]))
    if cached := spent.get("cached_images"):
        found.append(f"The features of {counted(cached, 'training image')} came from the cache and took no time.")
    if spent.get("excludes"):
        found.append(f"That excludes the training of {spent['excludes']}, whose cost is not known, so there is no LES.")
    elif model.best and model.les is not None:
        found.append(f"LES is {model.les:.2f}, with {model.best['detector']}.")
    else:
        found.append("LES needs an OOD set and one of the paper's six scores, of which none may have failed.")
    return " ".join(found)


def timing(groups: Sequence[SeedGroup]) -> Iterator[str]:
    """Say where the costs of a table come from, and whether they compare."""
    timed = [model for group in groups for model in group.models if model.hardware]
    measured = [model for model in timed if not model.cost.get("stated")]
    if len({model.hardware for model in timed}) > 1:
        yield "Costs compare only on the same hardware."
    elif measured:
        yield f"Timed on {measured[0].hardware}."
    if stated := {str(model.hardware): None for model in timed if model not in measured}:
        yield f"A stated cost is the user's figure for {' or '.join(stated)}; ltood did not measure it."
    if len({model.best_among for model in timed if model.les}) > 1:
        yield "LES takes the best of six scores, of which these runs have different ones, so it does not compare."
    sharing = {model.cost.get("shared_with", 0) for model in measured}
    if len(sharing) > 1:
        yield f"Between {min(sharing)} and {max(sharing)} other runs shared the machine, so costs differ for that too."
    elif any(sharing):
        yield f"Up to {counted(max(sharing), 'other run')} shared the machine with each."


def verdicts(results: Results) -> Iterator[str]:
    """Yield what comes before any figure: that no detector works, or that one crashed."""
    if results["verdict"]:
        yield results["verdict"]
    for label, cause in results.get("failed", {}).items():
        yield f"The detector {label} failed, and has no figures: {cause.rstrip('.')}."


def cautions(results: Results) -> Iterator[str]:
    """Yield what else a reader of any of these figures has to know."""
    data = results["data"]
    if stop := stop_phrase(results["progress"]):
        yield f"The training {stop}, so these are not the figures of the finished recipe."
    if data["tested_on"] != "test":
        yield f"There is no test set, so the ID figures are on {IMAGES[data['tested_on']]}."
    if alone := results.get("accuracy_without_mirror"):
        yield f"Each image's mirror helps to classify it. Without that, the run's accuracy is {alone['all']:.2f}."
    if total := copies_left_out(data):
        parts = [
            f"{count:,} in {name} that {'repeats' if count == 1 else 'repeat'} {original}"
            for name, by_original in data["left_out"].items()
            for original, count in by_original.items()
            if count
        ]
        yield f"The figures leave out copies of other sets' images, {total:,} in all: {listed(parts)}."
    yield from results["warnings"]


def choices(results: Results) -> Iterator[str]:
    """Say how the preprocessing and the detectors' parameters were chosen."""
    if summary := (results["evidence"] or {}).get("summary"):
        yield summary
    for label, detector in results["detectors"].items():
        if tuning := detector["tuning"]:
            yield f"Tuned {label} on val and ood_val: {tuning['chosen'] or 'the defaults'}."


def skipped(results: Results) -> Iterator[str]:
    """Say which detectors do not apply to the model, with each reason once."""
    for reason in dict.fromkeys(results["skipped"].values()):
        yield f"Skipped {listed(label for label, own in results['skipped'].items() if own == reason)}: {reason}."


def merges(groups: Sequence[SeedGroup]) -> Iterator[str]:
    """Name the folders that count as one run, with any method or cost of theirs that the tables do not show."""
    for model in (model for group in groups for model in group.models if len(model.folders) > 1):
        found = [f"{listed(model.folders)} hold the same weights, and count as one run."]
        for name, folder in model.folders.items():
            if folder.results["method"] != model.results["method"]:
                found.append(f"{name} calls the method {folder.results['method']}.")
            if (time := folder.results["cost"]["train_seconds"]) and time != model.cost["train_seconds"]:
                found.append(f"{name} gives another cost, {time:,.1f} s, which is not used.")
        yield " ".join(found)


def once(groups: Sequence[SeedGroup], say: Callable[[Results], Iterable[str]]) -> list[str]:
    """Return each sentence once, after the names of the rows or folders that it concerns, unless it concerns all."""
    by_row: dict[str, set[str]] = defaultdict(set)
    concerned: dict[str, set[str]] = defaultdict(set)
    for group in groups:
        for name, folder in (pair for model in group.models for pair in model.folders.items()):
            by_row[group.name].add(name)
            for sentence in say(folder.results):
                concerned[sentence].add(name)
    found = []
    for sentence, folders in concerned.items():
        names = [name for row, own in by_row.items() for name in ([row] if own <= folders else sorted(own & folders))]
        is_general = all(own <= folders for own in by_row.values())
        found.append(sentence if is_general else f"{', '.join(names)}: {sentence}")
    return found


def in_brief(groups: Sequence[SeedGroup], say: Callable[[Results], Iterable[str]]) -> list[str]:
    """Return sentences as `once` does, but join those of several runs that differ only in their numbers."""
    folders = [folder for group in groups for model in group.models for folder in model.folders.values()]
    alike = defaultdict(list)
    for sentence in (sentence for folder in folders for sentence in say(folder.results)):
        alike[_NUMBER.sub("0", sentence)].append(_NUMBER.split(sentence))
    joined = {key: "".join(map(_span, zip(*parts, strict=True))) for key, parts in alike.items()}
    return once(groups, lambda results: (joined[_NUMBER.sub("0", sentence)] for sentence in say(results)))


def _span(parts: Sequence[str]) -> str:
    if len(set(parts)) == 1:
        return parts[0]
    ordered = sorted(parts, key=lambda number: (len(number.partition(".")[0]), number))
    return f"{ordered[0]} to {ordered[-1]}"
