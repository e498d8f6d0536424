"""The errors that a user can act on. The commands print them without a traceback, and exit with their `status`."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, key or value is wrong; the message names it and the cause."""

    status = 2


class AlreadyFinishedError(InputError):
    """The output folder holds a finished run of this very config."""

    status = 3


class RunError(RuntimeError):
    """The work was begun and has gone wrong; the message says what was kept."""

    status = 1


def require(condition: object, message: str) -> None:
    """Raise `InputError` with `message` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def unknown(kind: str, name: object, known: Iterable[str], *, show_all: bool = True) -> InputError:
    """Return the error for a name that is not among `known`, with the nearest one."""
    known = list(known)
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    hint = f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
    choices = f" Known: {', '.join(known)}." if show_all else ""
    return InputError(f"Unknown {kind} '{name}'.{hint}{choices}")
