"""Types that the workflows' signatures share. This module imports nothing heavy, so that --help answers at once."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Union, get_args, get_origin

import docstring_parser

if TYPE_CHECKING:
    from torch.nn import Module

    from ltood.data.module import LongTailData
    from ltood.methods.engine.learner import Learner
else:
    Module = LongTailData = Learner = object

StrPath = str | os.PathLike[str]
Section = Mapping[str, object]  # a part of a config, or a whole one
Detectors = str | Sequence[str | Section]

# Marks a list whose values follow one flag on the command line, as in `--seeds 0 1 2`. Other lists repeat their flag.
SEVERAL = "several"


def as_paths(given: StrPath | Sequence[StrPath]) -> list[str]:
    """Return one path, or several, as a list of paths with `~` expanded."""
    return [os.path.expanduser(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]


def as_configs(
    configs: Sequence[StrPath | Section], config: StrPath | Sequence[StrPath] | None
) -> list[StrPath | Section]:
    """Return a workflow's positional configs, followed by those of its keyword `config`."""
    return [*configs, *as_paths(config or ())]


def alternatives(annotation: object) -> Iterator[object]:
    """Yield each type that an annotation allows."""
    if get_origin(annotation) is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from alternatives(member)
    else:
        yield annotation


def helps_of(function: Callable[..., object]) -> dict[str, str]:
    """Return the text of each entry under `Args` in a function's docstring, as argparse takes it."""
    params = docstring_parser.parse(inspect.getdoc(function) or "", docstring_parser.DocstringStyle.GOOGLE).params
    return {param.arg_name: " ".join((param.description or "").split()).replace("%", "%%") for param in params}
