"""What a source calls its classes, and when two names mean the same class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ltood.data.images import Files, ImageSet
from ltood.errors import InputError, require

_WORDNET_ID = re.compile(r"n\d{8}")
_IMAGENET_CLASSES = 1000
_MIN_AGREEMENT = 0.9  # of a list's labels with its folders; the rest may have been relabelled on purpose


def plain(name: str) -> str:
    """Return a name without what people and file systems vary.

    >>> plain(" Red_Fox") == plain("red fox")
    True
    """
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", unicodedata.normalize("NFC", name).strip().casefold())


def natural_key(name: str) -> list[int | str]:
    """Return the key by which timm sorts class folders. Importing its own takes seconds.

    >>> sorted(["type10", "Type9", "ant"], key=natural_key)
    ['ant', 'Type9', 'type10']
    """
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def as_numbers(names: Sequence[str]) -> list[int] | None:
    """Return the numbers that the names spell, if each spells a different one."""
    if not all(name.isdecimal() and len(name) < 19 for name in names):
        return None
    numbers = [int(name) for name in names]
    return numbers if len(set(numbers)) == len(numbers) else None


def is_placeholder(name: str, place: int) -> bool:
    """Return whether a name only repeats its place, as `LABEL_3` does in a model that was given no names."""
    return re.fullmatch(rf"(label|class)? ?0*{place}", plain(name)) is not None


def are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(_WORDNET_ID.fullmatch(name) for name in names)


def label_texts(texts: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return labels and sorted class names from one text an image. An empty text is no label.

    Spellings that are equally `plain` are one class, under the commonest. That does not hold for one or two letters,
    where case tells classes apart.

    >>> label_texts(["dog", "cat", "Dog", "dog", ""])
    ([1, 0, 1, 1, -1], ['cat', 'dog'])
    """
    usual: dict[str, str] = {}
    name_of = {}
    for text, _ in Counter(filter(None, texts)).most_common():
        name_of[text] = usual.setdefault(plain(text) if len(text) > 2 else text, unicodedata.normalize("NFC", text))
    classes = sorted(set(name_of.values()))
    if as_numbers(classes):
        classes.sort(key=int)
    place = {name: label for label, name in enumerate(classes)}
    return [place[name_of[text]] if text else -1 for text in texts], classes


def with_names(images: ImageSet, names: dict[int, str]) -> ImageSet:
    """Return a set whose labels are numbers, with the name that `names` gives each number."""
    numbers = as_numbers(images.classes) if images.classes else range(images.labels.max() + 1)
    if numbers is None:
        raise InputError(f"{images} names its classes itself, so `classes` cannot be used")
    unnamed = {numbers[label] for label in np.unique(images.labels) if label >= 0} - set(names)
    require(not unnamed, f"{images} has the label {min(unnamed, default=0)}, which `classes` does not name")
    classes = list(dict.fromkeys(names[number] for number in sorted(names)))
    place = {name: label for label, name in enumerate(classes)}
    places = np.array([*(place.get(names.get(number, ""), -1) for number in numbers), -1])  # the last is for -1
    return replace(images, labels=places[images.labels], classes=classes)


def folder_names(images: ImageSet) -> list[dict[int, str]]:
    """Return each way in which the images' folders name their labels, from the innermost folder outwards.

    A level of folders names the labels if each label in use has one of them to itself.
    """
    if not isinstance(images.store, Files):
        return []
    folders = (images.store.relative(row).rpartition("/")[0] for row in images.rows)
    sizes = Counter(zip(images.labels.tolist(), folders, strict=True))
    paths = {folder: unicodedata.normalize("NFC", folder).split("/") for _, folder in sizes}
    depth = min(map(len, paths.values()), default=0)
    namings: list[dict[int, str]] = []
    for level in (*range(-1, -depth - 1, -1), *range(depth)):  # classes may have sub-folders of uneven depth
        pairs: Counter[tuple[int, str]] = Counter()
        for (label, folder), size in sizes.items():
            pairs[label, paths[folder][level]] += size
        naming = dict(pair for pair, _ in reversed(pairs.most_common()))  # each label's commonest folder
        agreeing = sum(pairs[pair] for pair in naming.items())
        is_one_to_one = len(naming) == len(set(naming.values())) == len({name for _, name in pairs})
        if is_one_to_one and agreeing >= _MIN_AGREEMENT * len(images) and naming not in namings:
            namings.append(naming)
    return [naming for naming in namings if not {"", ".", ".."} & set(naming.values())]


def matches(names: Sequence[str], known: Sequence[str]) -> list[list[int]]:
    """Return the places in `known` that each of `names` may mean. The closest kind of match that finds any decides.

    >>> matches(["Red_fox", "wolf"], ["ant", "red fox"])
    [[1], []]
    """
    if list(names) == list(known):
        return [[place] for place in range(len(names))]
    own_ids = _wordnet_ids(names)
    known_ids = _wordnet_ids(known)
    if own_ids and known_ids:
        place_of = {wordnet_id: [place] for place, wordnet_id in enumerate(known_ids)}
        return [place_of.get(wordnet_id, []) for wordnet_id in own_ids]
    found: list[list[int]] = [[] for _ in names]
    for own_keys, known_keys in zip(_spellings(names, own_ids), _spellings(known, known_ids), strict=True):
        places = defaultdict(list)
        for place, keys in enumerate(known_keys):
            for key in keys:
                places[key].append(place)
        closest = [sorted({place for key in keys for place in places[key]}) for keys in own_keys]
        found = [earlier or later for earlier, later in zip(found, closest, strict=True)]
    return found


def _spellings(names: Sequence[str], ids: Sequence[str] | None) -> list[list[list[str]]]:
    """Return the texts by which each name is compared, for each kind of match from the closest to the loosest."""
    loose = [[plain(name).lstrip("0") if name.isdecimal() else plain(name)] for name in names]
    synonyms = [_synonyms(wordnet_id) for wordnet_id in ids] if ids else loose
    return [
        [[name] for name in names],
        loose,
        [[", ".join(words)] for words in synonyms],
        [words[:1] for words in synonyms],
        synonyms,
    ]


@cache
def _imagenet() -> dict[str, str]:
    """Return the words for each of ImageNet's WordNet ids, in its order."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {wordnet_id: info.label_name_to_description(wordnet_id) for wordnet_id in info.label_names()}


def _synonyms(wordnet_id: str) -> list[str]:
    return [plain(word) for word in _imagenet().get(wordnet_id, wordnet_id).split(",")]


def _wordnet_ids(names: Sequence[str]) -> Sequence[str] | None:
    """Return the names as WordNet ids, if they are such ids or are words for ImageNet's classes in its own order.

    Libraries spell some of those words differently, and two of the classes are called "crane".
    """
    if are_wordnet_ids(names):
        return names
    if len(names) != _IMAGENET_CLASSES:
        return None
    ids = list(_imagenet())
    in_place = [plain(name.split(",")[0]) in _synonyms(own) for name, own in zip(names, ids, strict=True)]
    return ids if np.mean(in_place) > 0.5 else None
