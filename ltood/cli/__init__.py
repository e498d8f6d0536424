"""The `ltood` command. This module imports nothing heavy, so that --help answers at once."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

import ltood
from ltood.cli import commands
from ltood.errors import AlreadyFinishedError, InputError, RunError, unknown

COMMANDS = ("train", "evaluate", "extend", "compare", "predict", "export", "report", "dashboard", "doctor")
INTERRUPTED = 130


def run(command: str, args: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        return getattr(commands, command)(list(args)) or 0
    except (InputError, RunError) as error:
        print(error if isinstance(error, AlreadyFinishedError) else f"error: {error}", file=sys.stderr)
        return error.status
    except SystemExit as stop:  # a parser has printed its help or its error
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `ltood report | head`; Python's manual recommends this ending
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def overview() -> str:
    """Return the list of commands, each with the first line of its function's docstring."""
    lines = "".join(f"  {name:<11}{getattr(ltood, name).__doc__.splitlines()[0]}\n" for name in COMMANDS)
    return f"usage: ltood [--version] COMMAND [--help]\n\nOOD detection on long-tailed images.\n\n{lines}"


def _spare_the_imports_from_collection() -> None:
    """Make full garbage collections rare.

    torch and timm make some 400,000 objects that live until the end. Python would walk them all many times while they
    load, and again at exit. Young garbage is collected as often as before.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)
    atexit.register(gc.freeze)


def main(command: str | None = None) -> None:
    _spare_the_imports_from_collection()
    args = sys.argv[1:]
    if command is None:
        if not args or args[0] in ("-h", "--help"):
            print(overview())
            return
        if args[0] == "--version":
            print(f"ltood {ltood.__version__}")
            return
        command, *args = args
    sys.exit(run(command, args))
