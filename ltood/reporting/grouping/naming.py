"""Names that say what tells things apart, such as `pc_erm (tau 0.5)`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Name = tuple[str, ...]  # the plain name, then the details that go in brackets
Settings = Mapping[str, object]

MOST_DETAILS = 3


def spell(name: Name) -> str:
    """Write a name with its details in brackets.

    >>> spell(("pc_erm", "tau 0.5", "max_epochs 30"))
    'pc_erm (tau 0.5, max_epochs 30)'
    """
    plain, *rest = name
    return f"{plain} ({', '.join(rest)})" if rest else plain


def show_value(value: object) -> str:
    """Write a setting's value as one would type it.

    >>> show_value([1.0, 0.25, True, None])
    '[1, 0.25, true, null]'
    """
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show_value, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {show_value(value[key])}" for key in sorted(value)) + "}"
    is_digest = isinstance(value, str) and re.fullmatch("[0-9a-f]{16,}", value)
    return str(value)[:8] if is_digest else str(value)


def _distinct(settings: Sequence[Settings], keys: Sequence[str]) -> int:
    return len({tuple(show_value(one.get(key)) for key in keys) for one in settings})


def short_keys(keys: Sequence[str]) -> dict[str, str]:
    """Shorten each dotted key to its last word, unless another key ends in it too.

    >>> list(short_keys(["model.tau", "model.optimizer.name", "data.name"]).values())
    ['tau', 'model.optimizer.name', 'data.name']
    """
    last = {key: key.rpartition(".")[2] for key in keys}
    uses = Counter(last.values())
    return {key: word if uses[word] == 1 else key for key, word in last.items()}


def telling_keys(settings: Sequence[Settings]) -> list[str]:
    """Return the keys whose values differ, or of many such keys only those that tell the settings apart."""
    keys = [key for key in dict.fromkeys(key for one in settings for key in one) if _distinct(settings, [key]) > 1]
    if len(keys) <= MOST_DETAILS:
        return keys
    chosen: list[str] = []
    while _distinct(settings, chosen) < _distinct(settings, keys):
        chosen.append(max(keys, key=lambda key: _distinct(settings, [*chosen, key])))
    return [key for key in keys if key in chosen]


def details(settings: Settings, keys: Sequence[str]) -> Name:
    """Write those of the settings that `keys` names, as in `("tau 0.5", "lr 1")`."""
    words = {key: word for key, word in short_keys(keys).items() if settings.get(key) is not None}
    return tuple(f"{word} {show_value(settings[key])}".strip() for key, word in words.items())


def numbered(name: str, things: Iterable[T]) -> dict[str, T]:
    """Call the things `name`, `name2`, `name3` and so on."""
    return {f"{name}{place if place > 1 else ''}": thing for place, thing in enumerate(things, 1)}


def with_differences(names: Sequence[Name], settings: Sequence[Settings | None]) -> list[Name]:
    """Add to equal names the settings in which they differ. One whose settings are None stays as it is.

    >>> with_differences([("a",), ("a",), ("b",)], [{"tau": 0.5, "lr": 1}, {"tau": 1, "lr": 1}, {"tau": 2}])
    [('a', 'tau 0.5'), ('a', 'tau 1'), ('b',)]
    """
    namesakes: dict[Name, dict[int, Settings]] = defaultdict(dict)
    for place, (name, own) in enumerate(zip(names, settings, strict=True)):
        if own is not None:
            namesakes[name][place] = own
    longer = list(names)
    for by_place in namesakes.values():
        keys = telling_keys(list(by_place.values()))
        for place, own in by_place.items():
            longer[place] += details(own, keys)
    return longer


def folder_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest ending of each path that no other has.

    >>> folder_names([Path("/runs/a/seed0"), Path("/runs/b/seed0"), Path("/runs/c")])
    ['a/seed0', 'b/seed0', 'c']
    """
    longest = max(len(path.parts) for path in paths)
    endings = Counter(path.parts[-length:] for path in paths for length in range(1, len(path.parts) + 1))
    names = []
    for path in paths:
        length = next((n for n in range(1, longest) if endings[path.parts[-n:]] == 1), longest)
        names.append(Path(*path.parts[-length:]).as_posix())
    return names
