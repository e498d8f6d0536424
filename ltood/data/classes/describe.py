"""What ltood understood of the data, in a few lines for the user to check before the long work."""

import numpy as np

from ltood.data.duplicates.roles import option_of
from ltood.data.splitting.splits import Splits

_SHOWN_AT_EACH_END = 4


def describe(splits: Splits) -> list[str]:
    """Return the classes with their sizes, and each set's size, its origin, the columns used and what was left out."""
    counts = splits.counts
    order = np.argsort(-counts, kind="stable")
    sizes = [f"{splits.classes[label] if splits.classes else label} ({counts[label]:,})" for label in order]
    if len(sizes) > 2 * _SHOWN_AT_EACH_END + 1:
        sizes[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = ["..."]
    lines = [f"{splits.num_classes:,} classes: {', '.join(sizes)}"]
    said: set[str] = set()
    for role, key, images in splits.items():
        origin = "taken from train" if role == "val" and splits.val_from_train else f"from {images}"
        groups = 0 if images.groups is None else len(np.unique(images.groups))
        in_groups = f" in {groups:,} group{'s' * (groups > 1)}" if groups else ""
        copies = [f"left out {count:,} copies of {rival}" for rival, count in splits.left_out.get(key, {}).items()]
        facts = [f"{len(images):,} images{in_groups} {origin}", *(note for note in images.notes if note not in said)]
        said.update(images.notes)
        lines.append(f"{option_of(role, key).removeprefix('data.')}: {'; '.join([*facts, *copies])}")
    return [line.encode(errors="backslashreplace").decode() for line in lines]
