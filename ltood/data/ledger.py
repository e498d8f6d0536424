"""What one process has found by reading images, kept so that a job's other processes need not read them again."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class Ledger:
    """The results of passes over images. Every process makes the same passes in the same order.

    The first process fills it. In a copy that another process has received, each result is taken once.
    """

    def __init__(self) -> None:
        self.passes: dict[Hashable, deque[list[Any]]] = defaultdict(deque)
        self.is_received = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, is_received=True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def through_ledger(key: Hashable, results: Iterator[T]) -> Iterator[T]:
    """Yield a pass's results. `results` is not started if the first process has made that pass."""
    ledger = _current.get()
    if ledger is None:
        yield from results
    elif ledger.is_received:
        yield from ledger.passes[key].popleft() if ledger.passes[key] else results
    else:
        ledger.passes[key].append(found := list(results))
        yield from found
