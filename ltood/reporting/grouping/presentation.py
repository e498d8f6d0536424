"""What the user chose to see: each row's detector, the columns, the order, the names and the paper's rows."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import NamedTuple

from ltood.errors import unknown
from ltood.results import PAPER_SIX

OWN, DEFAULT = "own", "default"
# What `columns` may name, besides an OOD set or a group of them. The last is shown only if it is asked for.
COLUMNS = ("score", "sets", "groups", "mean", "full_spectrum", "accuracy", "shifted", "ece", "aurc", "cost", "shots")


class PaperRow(NamedTuple):
    """A row of the HPM paper (Peng, Chen and Gu, arXiv 2605.17799). Its figures are never mixed with ours."""

    name: str
    cells: dict[str, tuple[float, ...]]  # by detector, its AUROC and FPR95
    accuracy: float
    les: float

    @property
    def auroc(self) -> float:
        return max(auroc for auroc, _ in self.cells.values())

    def detector_for(self, score: str | None) -> str:
        """Return `score` if the paper gives it, and else the paper's own."""
        return score if score in self.cells else "hpm"

    @property
    def hours(self) -> float:
        """The cost that its LES implies, read as percent over hours. The paper gives no times."""
        return self.auroc / 10**self.les


def paper_rows(table: str) -> list[PaperRow]:
    rows = []
    for row in csv.DictReader(files(__package__).joinpath("paper.csv").read_text().splitlines()):
        if row["table"] == table:
            name = row["method"] + (" + OE" if row["oe"] == "yes" else "")
            cells = {key: tuple(map(float, row[key].split("/"))) for key in PAPER_SIX if row[key]}
            rows.append(PaperRow(name, cells, float(row["accuracy"]), float(row["les"])))
    return rows


@dataclass(frozen=True)
class Presentation:
    """The options of `ltood report` that shape its tables and charts. See `ltood.api.report.report`."""

    score: str | None = None
    columns: Sequence[str] = ()
    metrics: Sequence[str] = ("auroc", "aupr", "fpr95")
    order: Sequence[str] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    digits: int = 2
    deviations: bool = False
    baseline: str | None = None
    paper: Sequence[PaperRow] = ()

    def display(self, name: str) -> str:
        """Return the name to print. A new name for a method or a detector keeps the details that follow it.

        >>> Presentation(names={"pc_erm": "PC-ERM"}).display("pc_erm (tau 0.5)")
        'PC-ERM (tau 0.5)'
        """
        plain, bracket, details = name.partition(" (")
        return self.names.get(name) or self.names.get(plain, plain) + bracket + details

    @property
    def auroc_phrase(self) -> str:
        """Whose AUROC the cost charts and curves show."""
        phrases = {None: "the best of the paper's six scores", OWN: "each method's own score"}
        return (phrases | {DEFAULT: "each run's default detector"}).get(self.score) or self.display(str(self.score))


def require_known(kind: str, given: Iterable[str | None], known: Sequence[str]) -> None:
    """Refuse any of the given names that is not known."""
    for name in given:
        if name is not None and name not in known:
            raise unknown(kind, name, dict.fromkeys(known))
