"""What every view says in words about one run."""

from collections.abc import Iterable

from ltood.provenance import Progress
from ltood.reporting.grouping.rows import MEAN
from ltood.reporting.grouping.runs import Run
from ltood.results import DataRecord, OperatingPoint, Results, stopped_early

_IMAGES = {
    "test": "test images",
    "val": "val images",
    "half of test": "test images",
    "part of train": "images that were held back from the training set",
    "cross-validation": "training images, each scored by a model that was fitted without it",
}


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """
    >>> counted(1, "image"), counted(1200, "class", "classes")
    ('1 image', '1,200 classes')
    """
    return f"1 {singular}" if count == 1 else f"{count:,} {plural or singular + 's'}"


def listed(items: Iterable[str]) -> str:
    """
    >>> listed("abc")
    'a, b and c'
    """
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def class_name(data: DataRecord, label: int) -> str:
    """A bare number among rates would be misread, so it is called a class."""
    name = data["classes"][label] if data["classes"] else str(label)
    return f"class {name}" if name.isdigit() else name


def stop_phrase(progress: Progress | None) -> str | None:
    if not progress or not stopped_early(progress):
        return None
    planned = f" of {progress['planned_steps']:,}" if progress["planned_steps"] else ""
    return f"stopped early at step {progress['steps']:,}{planned}"


def sizes(run: Run) -> str:
    """How many images stand behind the rates."""
    scored = run.detectors[run.default_detector]
    known = f"{scored.rows[MEAN].id_images:,} {_IMAGES[run.results['data']['tested_on']]}"
    sets = [f"{part.name} ({row.ood_images:,})" for part, row in scored.rows.items() if part.kind == "sets"]
    if not sets:
        return f"The figures are on {known}. There is no OOD set, so no AUROC was measured."
    return f"The figures are on {known}, and on the OOD {'sets' if len(sets) > 1 else 'set'} {listed(sets)}."


def copies_left_out(data: DataRecord) -> int:
    return sum(count for by_original in data["left_out"].values() for count in by_original.values())


def cautions(results: Results) -> list[str]:
    """What a reader of any figure of this evaluation has to know, the verdict aside."""
    data = results["data"]
    found = []
    if stop := stop_phrase(results["progress"]):
        found.append(f"The training {stop}, so these are not the figures of the finished recipe.")
    if data["tested_on"] != "test":
        found.append(f"There is no test set. Accuracy and every other ID figure are on {_IMAGES[data['tested_on']]}.")
    if alone := results.get("accuracy_without_mirror"):
        found.append(
            f"The class is predicted from each image and its mirror. From the image alone, as the detectors see it, "
            f"the run's accuracy is {alone['all']:.2f}."
        )
    if total := copies_left_out(data):
        parts = [
            f"{count:,} in {name} that {'repeats' if count == 1 else 'repeat'} {original}"
            for name, by_original in data["left_out"].items()
            for original, count in by_original.items()
            if count
        ]
        found.append(f"The figures leave out copies of other sets' images, {total:,} in all: {listed(parts)}.")
    return found + results["warnings"]


def calibration(results: Results) -> str:
    """Which images set the threshold, and which gave its rates."""
    on = results["calibration"]["on"]
    source = f"The threshold was set on {results['calibration']['images']:,} {_IMAGES[on]}"
    if on == "half of test":
        return f"{source}, since there is no held-out val; the ID rates are on the other half of the test set."
    if on == results["data"]["tested_on"]:
        return (
            f"{source}. The same images give the ID rates, so the overall rate equals the target by construction, "
            "and new images may be rejected more often."
        )
    return f"{source}; the ID rates are on the {_IMAGES[results['data']['tested_on']]}."


def worst_classes(data: DataRecord, point: OperatingPoint, most: int | None = None) -> str:
    """Such as `pear (40% of 10), plum (8% of 25)`."""
    worst = point["worst_classes"][:most]
    named = [f"{class_name(data, one['label'])} ({one['rejected']:.0f}% of {one['images']:,})" for one in worst]
    return ", ".join(named) or "none"


def cost(run: Run) -> str:
    spent = run.cost
    if not run.hardware:
        return "The training cost is not known, so there is no LES; --train_seconds supplies one."
    time = f"{spent['train_seconds']:,.1f} s on {run.hardware}"
    found = [f"The cost, {time}, was stated and not measured." if spent.get("stated") else f"Trained for {time}."]
    if cached := spent.get("cached_images"):
        found.append(f"The features of {counted(cached, 'training image')} came from the cache and took no time.")
    if others := spent.get("shared_with"):
        found.append(f"Up to {counted(others, 'other run')} shared the machine.")
    if spent.get("excludes"):
        found.append(f"That excludes the training of {spent['excludes']}, whose cost is not known, so there is no LES.")
    elif run.best and run.les is not None:
        found.append(f"LES is {run.les:.2f}, with {run.best['detector']}.")
    else:
        found.append("LES needs an OOD set and one of the paper's six scores.")
    return " ".join(found)


def record(results: Results) -> list[str]:
    """How the preprocessing and the detectors' parameters were chosen, and which detectors did not run."""
    found = []
    if summary := (results["evidence"] or {}).get("summary"):
        found.append(summary)
    for label, detector in results["detectors"].items():
        if tuning := detector["tuning"]:
            found.append(f"Tuned {label} on val and ood_val: {tuning['chosen'] or 'the defaults'}.")
    return found + [f"Skipped {label}: {reason}." for label, reason in results["skipped"].items()]
