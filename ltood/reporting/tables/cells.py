"""A table as text, ready for any view to lay out."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from ltood.reporting.grouping.comparison import Spread

MISSING = "–"


@dataclass(frozen=True)
class Cell:
    """One entry of a table. In plain text it reads `value / second (remark)`."""

    value: str
    second: str = ""
    remark: str = ""
    place: int = 0  # 1 for the best of its contest, and 2 for the second best
    quoted: bool = False  # it names a row that comes from a paper

    @property
    def best(self) -> bool:
        return self.place == 1

    def __str__(self) -> str:
        return self.value + (f" / {self.second}" if self.second else "") + (f" ({self.remark})" if self.remark else "")

    def remarked(self, *remarks: str) -> "Cell":
        return replace(self, remark=", ".join(filter(None, [self.remark, *remarks])))


class Column(NamedTuple):
    title: Cell
    cells: list[Cell]
    heading: str = ""  # stands over all the neighbours that share it

    @property
    def full_title(self) -> Cell:
        return Cell(self.heading, remark=self.title.value) if self.heading else self.title


@dataclass
class Table:
    """A table whose first columns name the rows. Columns in which nothing is known are dropped.

    Attributes:
        caption: One sentence.
        notes: Sentences that explain the table.
        verdicts: What comes before the table, wherever it is shown on its own.
        cautions: What comes after it there.
        naming: How many columns it takes to name a row.
    """

    caption: str
    columns: list[Column]
    notes: list[str] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    naming: int = 1

    def __post_init__(self) -> None:
        self.columns = [one for one in self.columns if any(cell.value != MISSING for cell in one.cells)]

    @property
    def header(self) -> list[Cell]:
        return [one.full_title for one in self.columns]

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(one.cells for one in self.columns), strict=True))

    @property
    def explanation(self) -> str:
        return " ".join([self.caption, *self.notes])

    def split(self, width: Callable[[list[Column]], float], room: float) -> list[list[Column]]:
        """Divide the columns into the fewest and evenest blocks that fit into `room`. Each starts with the rows' names.

        Columns under one heading stay together if they can.
        """
        names, others = self.columns[: self.naming], self.columns[self.naming :]
        units: list[list[Column]] = []
        for heading, run in groupby(others, lambda one: one.heading):
            together = list(run)
            units += [together] if heading and width(names + together) <= room else [[one] for one in together]

        def packed(most: float) -> list[list[Column]]:
            blocks = [names.copy()]
            for unit in units:
                if len(blocks[-1]) > len(names) and width(blocks[-1] + unit) > most:
                    blocks.append(names.copy())
                blocks[-1] += unit
            return blocks

        blocks = packed(room)
        for share in (0.95, 0.9, 0.85, 0.8, 0.7, 0.6) if len(blocks) > 1 else ():
            if len(narrower := packed(share * room)) > len(blocks):
                break
            blocks = narrower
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


def ranked(
    values: Sequence[Spread | None], contests: Sequence[Hashable] | None = None, digits: int = 2, lowest: bool = False
) -> list[Cell]:
    """Make cells of figures, and mark the best and the second best, separately within each of the `contests`.

    Figures that print alike share their place, and the last of a contest gets none.

    >>> [one.place for one in ranked([Spread(mean, None, 1, 1) for mean in (3, 1, 2, 3.001)])]
    [1, 0, 2, 1]
    """
    keys = [round(value.mean if lowest else -value.mean, digits) if value else None for value in values]
    entries = list(zip(values, keys, contests or [None] * len(values), strict=True))
    rivals: dict[Hashable, list[float]] = defaultdict(list)
    for _, key, contest in entries:
        rivals[contest] += [] if key is None else [key]
    places: dict[Hashable, int] = {
        (contest, key): place
        for contest, own in rivals.items()
        for place, key in enumerate(sorted(set(own))[: min(2, len(own) - 1)], 1)
    }
    return [replace(cell(value, digits), place=places.get((contest, key), 0)) for value, key, contest in entries]
