"""A table as text, ready for any view to lay out."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ltood.reporting.grouping.comparison import Spread

MISSING = "–"


@dataclass(frozen=True)
class Cell:
    """One entry of a table. In plain text it reads `value / second (remark)`."""

    value: str
    second: str = ""
    remark: str = ""
    best: bool = False

    def __str__(self) -> str:
        return self.value + (f" / {self.second}" if self.second else "") + (f" ({self.remark})" if self.remark else "")

    def remarked(self, *remarks: str) -> "Cell":
        return replace(self, remark=", ".join(filter(None, [self.remark, *remarks])))


class Column(NamedTuple):
    title: Cell
    cells: list[Cell]


@dataclass
class Table:
    """A table whose first column names the rows. Columns in which nothing is known are dropped.

    Attributes:
        caption: One sentence.
        notes: Sentences that explain the table.
        verdicts: What comes before the table, wherever it is shown on its own.
        cautions: What comes after it there.
    """

    caption: str
    columns: list[Column]
    notes: list[str] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.columns = [one for one in self.columns if any(cell.value != MISSING for cell in one.cells)]

    @property
    def header(self) -> list[Cell]:
        return [one.title for one in self.columns]

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(one.cells for one in self.columns), strict=True))

    @property
    def explanation(self) -> str:
        return " ".join([self.caption, *self.notes])

    def split(self, width: Callable[[list[Column]], float], room: float) -> list[list[Column]]:
        """Divide the columns into blocks that fit into `room`. Each block starts with the rows' names."""
        names, *others = self.columns
        blocks = [[names]]
        for other in others:
            if len(blocks[-1]) > 1 and width([*blocks[-1], other]) > room:
                blocks.append([names])
            blocks[-1].append(other)
        return blocks


def show(value: float | Spread | None, digits: int = 2) -> str:
    """Write a figure, with its deviation over seeds if it has one.

    >>> show(Spread(75.812, 0.25, 3, 3)), show(None)
    ('75.81 ± 0.25', '–')
    """
    if not isinstance(value, Spread):
        return MISSING if value is None else f"{value:.{digits}f}"
    mean = show(value.mean, digits)
    return mean if value.deviation is None else f"{mean} ± {show(value.deviation, digits)}"


def cell(value: Cell | str | float | Spread | None, digits: int = 2) -> Cell:
    """Make a cell of text or of a figure. A figure that only some seeds have says so."""
    if isinstance(value, Cell | str):
        return Cell(value) if isinstance(value, str) else value
    if isinstance(value, Spread) and value.seeds < value.all_seeds:
        return Cell(show(value, digits), remark=f"{value.seeds} of {value.all_seeds} seeds")
    return Cell(show(value, digits))


def column(
    title: str, values: Iterable[Cell | str | float | Spread | None], digits: int = 2, remark: str = ""
) -> Column:
    return Column(Cell(title, remark=remark), [cell(value, digits) for value in values])


def with_best(values: Sequence[Spread | None], contests: Sequence[Hashable] | None = None) -> list[Cell]:
    """Make cells of figures and mark the largest, separately among those with the same entry in `contests`."""
    entries = list(zip(values, contests or [None] * len(values), strict=True))
    means = defaultdict(list)
    for value, contest in entries:
        if value:
            means[contest].append(value.mean)
    return [
        replace(cell(value), best=bool(value and len(means[contest]) > 1 and value.mean == max(means[contest])))
        for value, contest in entries
    ]
