"""A table as text, ready for any view to lay out."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from ltood.reporting.grouping.comparison import Spread

MISSING = "–"


@dataclass(frozen=True)
class Cell:
    """In plain text it reads `value / second (remark)`."""

    value: str
    second: str = ""
    remark: str = ""
    best: bool = False

    @property
    def after_value(self) -> str:
        second = f" / {self.second}" if self.second else ""
        return f"{second} ({self.remark})" if self.remark else second


@dataclass(frozen=True)
class Table:
    """`verdicts` go before the table and `cautions` after it, wherever it is shown on its own."""

    caption: str
    header: list[Cell]
    rows: list[list[Cell]]
    verdicts: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


Column = tuple[Cell, list[Cell]]  # the title, and a cell for each row


def titles(*names: str) -> list[Cell]:
    return [Cell(name) for name in names]


def show(value: float | Spread | None, digits: int = 2) -> str:
    """
    >>> show(Spread(75.812, 0.25, 3, 3)), show(None)
    ('75.81 ± 0.25', '–')
    """
    if not isinstance(value, Spread):
        return MISSING if value is None else f"{value:.{digits}f}"
    mean = show(value.mean, digits)
    return mean if value.deviation is None else f"{mean} ± {show(value.deviation, digits)}"


def number(value: float | Spread | None, digits: int = 2) -> Cell:
    """A figure that only some seeds have says so."""
    if isinstance(value, Spread) and value.seeds < value.all_seeds:
        return Cell(show(value, digits), remark=f"{value.seeds} of {value.all_seeds} seeds")
    return Cell(show(value, digits))


def with_best(values: Sequence[Spread | None], contests: Sequence[Hashable] | None = None) -> list[Cell]:
    """The largest of several values is marked, separately among those with the same entry in `contests`."""
    entries = list(zip(values, contests or [None] * len(values), strict=True))
    means = defaultdict(list)
    for value, contest in entries:
        if value:
            means[contest].append(value.mean)
    return [
        replace(number(value), best=bool(value and len(means[contest]) > 1 and value.mean == max(means[contest])))
        for value, contest in entries
    ]


def from_columns(columns: Sequence[Column]) -> tuple[list[Cell], list[list[Cell]]]:
    """The header and the rows, without the columns in which nothing is known."""
    filled = [(title, cells) for title, cells in columns if any(cell.value != MISSING for cell in cells)]
    return [title for title, _ in filled], [list(row) for row in zip(*(cells for _, cells in filled), strict=True)]
