"""How a detector says that it cannot apply."""

from ltood.errors import InputError


class NotApplicable(InputError):
    """The detector cannot give a right answer on this model or data; the message says why."""


def need(condition: object, reason: str) -> None:
    """Raise `NotApplicable` with `reason` unless `condition` holds."""
    if not condition:
        raise NotApplicable(reason)


def missing_output(name: str) -> NotApplicable:
    if name == "logits":
        return NotApplicable("it needs logits or a linear head (weight and bias)")
    return NotApplicable(f"it reads the network's `{name}` output, and this model or feature bank has none")
