"""ImageNet-LT and ltood's ImageNet-100-LT, from an ordinary ILSVRC 2012 folder."""

import os
from pathlib import Path

import numpy as np

from ltood.data.images import ImageSet
from ltood.data.sources.folders import walk
from ltood.data.sources.listed import Finder, read_lines
from ltood.data.sources.lists import parse_list
from ltood.data.sources.settings import Source
from ltood.data.splitting.longtail import long_tail_counts
from ltood.errors import InputError, require
from ltood.runtime.progress import note, progress

# Labels are ranks of the WordNet ids. The four ranges of ImageNet-100-LT share no class.
RANGES = {"ood": (100, 300), "ood_val": (300, 320), "aux": (500, 1000)}
LARGEST = 1280
SMALLEST = 5
VAL_PER_CLASS = 20
AUX_PER_CLASS = 100


def read_split(name: str, split: str, root: Path) -> ImageSet:
    require((root / "train").is_dir(), f"{root} is not an ILSVRC folder: it has no train/. Set data.root.")
    wnids = sorted(entry.name for entry in (root / "train").iterdir() if entry.is_dir() and entry.name[0] == "n")
    require(len(wnids) == 1000, f"{root / 'train'} has {len(wnids)} class folders, and ILSVRC has 1000")
    low, high = RANGES.get(split, (0, 100 if name == "imagenet100_lt" else 1000))
    if split == "aux":
        pairs = [(p, c) for c in range(low, high) for p in _files(root, "train", wnids[c])[:AUX_PER_CLASS]]
    elif split not in ("train", "val"):
        pairs = _validation_images(root, wnids, range(low, high))
    elif _find_list(root, "train"):
        pairs = _listed(root, split, range(low, high))
    else:
        pairs = _seeded(root, wnids[:high], split)
    require(pairs, f"{root} holds no images for {name}:{split}")
    paths, labels = zip(*pairs, strict=True)
    return ImageSet.whole(Finder(Source(name, root=root)).open(f"{name}:{split}", paths).store, labels, wnids[:high])


def _find_list(root: Path, split: str) -> Path | None:
    places = (folder / f"ImageNet_LT_{split}.txt" for folder in (root, root / "ImageNet_LT"))
    return next((place for place in places if place.exists()), None)


def _listed(root: Path, split: str, labels: range) -> list[tuple[str, int]]:
    file = _find_list(root, split)
    if file is None:
        raise InputError(f"ImageNet_LT_{split}.txt is not in {root} or in its ImageNet_LT/")
    paths, listed_labels, _ = parse_list(read_lines(file), Finder(Source(str(file.absolute()), root=root)))
    return [(path, label) for path, label in zip(paths, listed_labels, strict=True) if label in labels]


def _files(root: Path, part: str, wnid: str) -> list[str]:
    return [os.path.relpath(path, root) for path in walk(root / part / wnid)]


def _validation_images(root: Path, wnids: list[str], labels: range) -> list[tuple[str, int]]:
    if (root / "val" / wnids[0]).is_dir():
        return [(path, c) for c in labels for path in _files(root, "val", wnids[c])]
    require(
        _find_list(root, "test"),
        f"{root / 'val'} has no class folders, and there is no ImageNet_LT_test.txt to label its images",
    )
    return _listed(root, "test", labels)


def _seeded(root: Path, wnids: list[str], split: str) -> list[tuple[str, int]]:
    """Draw the same split whatever the run's seed. RandomState's streams are frozen across NumPy versions."""
    if split == "train":
        note(f"No ImageNet_LT_train.txt in {root}: using ltood's seeded split, not the ImageNet-LT lists.")
    sizes = np.random.RandomState(0).permutation(long_tail_counts(LARGEST, len(wnids), LARGEST / SMALLEST))
    pairs = []
    for label, wnid in enumerate(progress(wnids, f"Listing {root / 'train'}", unit="class")):
        files = _files(root, "train", wnid)
        order = np.random.RandomState(label + 1).permutation(len(files))
        held = min(VAL_PER_CLASS, len(files) // 2)
        chosen = order[:held] if split == "val" else order[held : held + sizes[label]]
        pairs += [(files[i], label) for i in sorted(chosen)]
    return pairs
