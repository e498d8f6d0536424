"""ltood compare"""

import difflib
import inspect
import sys

from ltood.api.compare import compare
from ltood.cli.signatures import parser_of
from ltood.errors import InputError


def main(args: list[str]) -> None:
    options, train_args = parser_of(compare).parse_known_args(args)
    own = [f"--{name}" for name in inspect.signature(compare).parameters if name not in ("configs", "options")]
    for flag in (arg.partition("=")[0] for arg in train_args if arg.startswith("--")):
        if meant := difflib.get_close_matches(flag, own, n=1, cutoff=0.85):  # it would otherwise fail every run
            raise InputError(f"Unknown option {flag}. Did you mean {meant[0]}?")
    try:
        compare(**vars(options), arguments=train_args)
    except KeyboardInterrupt:
        print("\nInterrupted. Repeat the command to finish what is left.", file=sys.stderr)
        raise
