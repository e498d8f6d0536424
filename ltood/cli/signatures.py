"""A command's options and help, made from the signature and docstring of the function that it calls."""

import argparse
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import docstring_parser

from ltood.api.hints import SEVERAL


def parser_of(function: Callable[..., object]) -> argparse.ArgumentParser:
    """Build the parser of `ltood NAME`, where NAME is the function's name.

    Parameters before the `*` become positional arguments, and the others options. An option that is not given is left
    out, so that the function's own default holds.
    """
    doc = docstring_parser.parse(inspect.getdoc(function) or "", docstring_parser.DocstringStyle.GOOGLE)
    helps = {param.arg_name.lstrip("*"): " ".join((param.description or "").split()) for param in doc.params}
    parser = argparse.ArgumentParser(
        f"ltood {function.__name__}",
        description=doc.short_description,
        epilog=doc.long_description,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            _add(parser, parameter, helps[name].replace("%", "%%"))
    return parser


def _add(parser: argparse.ArgumentParser, parameter: inspect.Parameter, help: str) -> None:
    name, default = parameter.name, parameter.default
    kinds = list(_alternatives(parameter.annotation))
    lists = [kind for kind in kinds if get_origin(kind) is Sequence]
    if parameter.kind is not parameter.KEYWORD_ONLY:
        parser.add_argument(name, nargs="+" if lists else None, help=help)
        return
    flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"] if default is False else [f"--{name}"])
    if default is False:
        parser.add_argument(*flags, action="store_true", help=help)
        return
    if default not in (parameter.empty, None, ()):
        help = f"{help} (default: {' '.join(map(str, default)) if lists else default})"
    takes_several = SEVERAL in get_args(parameter.annotation)
    is_list = bool(lists) and str not in kinds  # where text is allowed too, the function reads the list from it
    values = list(_alternatives(get_args(lists[0])[0])) if is_list else kinds
    parser.add_argument(
        *flags,
        type=_true_or_false if bool in values else int if int in values else float if float in values else str,
        choices=next((get_args(kind) for kind in values if get_origin(kind) is Literal), None),
        action=("extend" if takes_several else "append") if is_list else "store",
        nargs="+" if takes_several else None,
        required=default is parameter.empty,
        metavar="true|false" if bool in values else None,
        help=help,
    )


def _alternatives(annotation: object) -> Iterator[object]:
    """Yield each type that an annotation allows."""
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    else:
        yield annotation


def _true_or_false(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"it is true or false, not '{text}'")
    return text.lower() == "true"
