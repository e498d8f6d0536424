"""The `ltood` command. This module imports nothing heavy, so that --help answers at once."""

import atexit
import gc
import importlib
import sys
from collections.abc import Sequence

from ltood.cli import usage
from ltood.errors import InputError, unknown

BAD_INPUT, ALREADY_FINISHED, INTERRUPTED = 2, 3, 130


class AlreadyFinished(InputError):
    """The output folder holds a finished run of this very config."""


def run(command: str, args: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    try:
        if command not in usage.COMMANDS:
            raise unknown("command", command, usage.COMMANDS)
        if command in usage.HELP and {"-h", "--help"} & set(args):
            print(usage.HELP[command])
            return 0
        return importlib.import_module(f"ltood.cli.{command}").main(list(args)) or 0
    except AlreadyFinished as error:
        print(error, file=sys.stderr)
        return ALREADY_FINISHED
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except SystemExit as stop:  # a parser has printed its help or its error
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except KeyboardInterrupt:
        return INTERRUPTED


def _spare_the_imports_from_collection() -> None:
    """torch and timm make some 400,000 objects that live until the end, and each full collection walks them all.

    Python would do so many times while they load, and again at exit. Young garbage is collected as often as before.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)
    atexit.register(gc.freeze)


def main(command: str | None = None) -> None:
    _spare_the_imports_from_collection()
    args = sys.argv[1:]
    if command is None:
        if not args or args[0] in ("-h", "--help"):
            print(usage.overview())
            return
        command, *args = args
    sys.exit(run(command, args))
