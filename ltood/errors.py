"""The error that a user can act on. The commands print it without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, key or value is wrong; the message names it and the cause."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def unknown(kind: str, name: object, known: Iterable[str], *, show_all: bool = True) -> InputError:
    """The error for a name that is not among `known`, with the nearest one."""
    known = list(known)
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    hint = f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
    choices = f" Known: {', '.join(known)}." if show_all else ""
    return InputError(f"Unknown {kind} '{name}'.{hint}{choices}")
