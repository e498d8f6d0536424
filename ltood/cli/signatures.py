"""A command's options and help, made from the signature and docstring of the function that it calls."""

import argparse
import inspect
from collections.abc import Callable, Sequence
from typing import Literal, get_args, get_origin

from ltood.api.hints import SEVERAL, alternatives, helps_of


def parser_of(function: Callable[..., object]) -> argparse.ArgumentParser:
    """Build the parser of `ltood NAME`, where NAME is the function's name.

    Parameters that come before the `*` and have no default become positional arguments, and the others options. An
    option that is not given is left out, so that the function's own default holds.
    """
    summary, _, details = (inspect.getdoc(function) or "").partition("\n\nArgs:")[0].partition("\n\n")
    helps = helps_of(function)
    parser = argparse.ArgumentParser(
        f"ltood {function.__name__}",
        description=summary,
        epilog=details,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            _add(parser, parameter, helps[name])
    return parser


def show_help_if_asked(function: Callable[..., object], args: list[str]) -> None:
    """Print a command's help and exit, if that is asked for. A config's own parser would first import torch."""
    if {"-h", "--help"} & set(args):
        parser_of(function).parse_args(["--help"])


def _add(parser: argparse.ArgumentParser, parameter: inspect.Parameter, help: str) -> None:
    name, default = parameter.name, parameter.default
    kinds = list(alternatives(parameter.annotation))
    lists = [kind for kind in kinds if get_origin(kind) is Sequence]
    if parameter.kind is not parameter.KEYWORD_ONLY and default is parameter.empty:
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
    values = list(alternatives(get_args(lists[0])[0])) if is_list else kinds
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


def _true_or_false(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"it is true or false, not '{text}'")
    return text.lower() == "true"
